"""What an exported model looks like from C: its tensors, its errors and its block of memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from loopwise.codegen.program import ModuleGenerator
from loopwise.graph import DType, dims
from loopwise.kernel.tensors import Buffer
from loopwise.recurrence.draws import KEY
from loopwise.runtime.memory import SLACK
from loopwise.runtime.state import WRONG_LENGTH
from loopwise.streaming import ChunkModel
from loopwise.targets.target import ALIGNMENT, Target
from loopwise.tools.export.text import identifiers

# The errors of the interface itself. Those of a model's checks on its data are positive.
STATUSES = {"cpu": -1, "memory": -2, "argument": -3, "length": WRONG_LENGTH, "order": -5}
_CONTROL_BYTES = 32  # Of %Control in common.ll.


class ExportedTensor(NamedTuple):
    """Dense and row-major, so that it is an array [outer][frames][inner]."""

    name: str
    word: str  # What stands for it in C identifiers.
    dtype: DType
    shape: tuple[int, ...]
    axis: int | None  # Of time, in a stream.

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def outer(self) -> int:
        return math.prod(self.shape[: self.axis or 0])

    @property
    def frames(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def inner(self) -> int:
        return self.elements if self.axis is None else math.prod(self.shape[self.axis + 1 :])


class Layout(NamedTuple):
    """Offsets from the first aligned byte of the caller's memory, where the control words lie."""

    state: int
    arena: int
    workspace: int
    end: int

    @property
    def memory_bytes(self) -> int:
        return self.end + ALIGNMENT


@dataclass(frozen=True, slots=True)
class Interface:
    prefix: str
    target: Target
    inputs: tuple[ExportedTensor, ...]
    outputs: tuple[ExportedTensor, ...]
    layout: Layout
    chunks: ChunkModel | None  # Set for a stream.
    seed: int | None  # Set for a model that takes a key for random draws.


def describe(
    prefix: str, generator: ModuleGenerator, chunks: ChunkModel | None, seed: int
) -> Interface:
    program, target, driver = generator.program, generator.module.target, generator.driver
    fed = [buffer for buffer in program.inputs if buffer.origin != KEY]
    inputs = _tensors(fed, chunks.inputs if chunks else {})
    axes = {name: output.axis for name, output in chunks.outputs.items()} if chunks else {}
    outputs = _tensors(program.outputs, axes)
    state_bytes, table_bytes = (driver.facts.state_bytes, driver.table_bytes) if driver else (0, 0)
    sizes = _CONTROL_BYTES, state_bytes, program.most(program.arena_bytes), table_bytes
    layout = Layout(*accumulate(size + -size % ALIGNMENT + SLACK for size in sizes))
    has_key = len(fed) < len(program.inputs)
    return Interface(prefix, target, inputs, outputs, layout, chunks, seed if has_key else None)


def _tensors(buffers: Sequence[Buffer], axes: Mapping[str, int]) -> tuple[ExportedTensor, ...]:
    words = identifiers(buffer.origin for buffer in buffers)
    return tuple(
        ExportedTensor(b.origin, word, b.dtype, dims.static(b.shape) or (), axes.get(b.origin))
        for b, word in zip(buffers, words, strict=True)
    )
