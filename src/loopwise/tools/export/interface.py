"""What an exported model looks like from outside: its tensors, its errors and its memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from loopwise.codegen.driver import Driver
from loopwise.codegen.exported import held_offsets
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

_Timing: TypeAlias = tuple[int | None, int, int]  # The last fields of an `ExportedTensor`.


class ExportedTensor(NamedTuple):
    """Dense and row-major, so that it is an array [outer][frames][inner]."""

    name: str
    word: str  # What stands for it in C identifiers.
    dtype: DType
    shape: tuple[int, ...]
    axis: int | None  # Of time, in a stream.
    rate: int  # Its frames for each chunk of the program,
    backlog: int  # and those that it gives once, to catch up.

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def frame_bytes(self) -> int:
        return self.outer * self.inner * self.dtype.itemsize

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
    slack: int  # Kernels may read, and ignore, so many bytes beyond either end of their data.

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
    checks: Sequence[str]  # What each positive status means.

    @property
    def chunk(self) -> int:
        """The input frames of a push."""
        assert self.chunks is not None
        return self.chunks.chunk * self.chunks.runs.usual

    @property
    def works_in_place(self) -> bool:
        """Whether each output frame lies where an input frame does that has been read by then."""
        assert self.chunks is not None
        timed = [each for each in (*self.inputs, *self.outputs) if each.axis is not None]
        layouts = {(each.outer, each.frame_bytes, each.rate, each.backlog) for each in timed}
        if len(layouts) > 1 or any((each.rate, each.backlog) != (1, 0) for each in timed):
            return False
        return timed[0].outer == 1 or not any(y.delay for y in self.chunks.outputs.values())

    @property
    def messages(self) -> list[str]:
        """For each status from the least on, and then one for all others."""
        lengths = self.chunks and self.chunks.lengths
        own = {
            "cpu": f"This processor cannot run code that was exported for {self.target.name}.",
            "memory": f"The memory is too small, or has not been set up by {self.prefix}_init.",
            "argument": "A pointer is null, an output overlaps another array, or there are too "
            "many frames.",
            "length": f"The stream is exact only for {lengths}, in input frames.",
            "order": "A stream is pushed, then ended once, then drained, then reset. It must also "
            "be reset after it has refused a part of a block.",
        }
        texts = [own[name] for name in sorted(STATUSES, key=STATUSES.__getitem__)]
        return [*texts, "Success.", *self.checks, "There is no such status."]


def describe(
    prefix: str, generator: ModuleGenerator, chunks: ChunkModel | None, seed: int
) -> Interface:
    program, target, driver = generator.program, generator.module.target, generator.driver
    fed = [buffer for buffer in program.inputs if buffer.origin != KEY]
    taken: Mapping[str, _Timing] = {}
    given: Mapping[str, _Timing] = {}
    if chunks:
        taken = {name: (axis, chunks.chunk, 0) for name, axis in chunks.inputs.items()}
        given = {name: (y.axis, y.frames, y.backlog) for name, y in chunks.outputs.items()}
    inputs, outputs = _tensors(fed, taken, driver), _tensors(program.outputs, given, driver)
    slack = SLACK * target.vector_bytes // ALIGNMENT
    state, workspace = (driver.facts.state_bytes, held_offsets(driver)[-1]) if driver else (0, 0)
    sizes = max(_CONTROL_BYTES, slack), state, program.most(program.arena_bytes), workspace + slack
    offsets = accumulate(size + -size % ALIGNMENT for size in sizes)
    key = seed if len(fed) < len(program.inputs) else None
    layout = Layout._make([*offsets, slack])
    return Interface(prefix, target, inputs, outputs, layout, chunks, key, generator.messages)


def _tensors(
    buffers: Sequence[Buffer], timings: Mapping[str, _Timing], driver: Driver | None
) -> tuple[ExportedTensor, ...]:
    def describe(buffer: Buffer, word: str) -> ExportedTensor:
        shape = driver.for_chunks(buffer, driver.runs.usual) if driver else buffer.shape
        timing = timings.get(buffer.origin, (None, 0, 0))
        return ExportedTensor(buffer.origin, word, buffer.dtype, dims.static(shape) or (), *timing)

    return tuple(map(describe, buffers, identifiers(buffer.origin for buffer in buffers)))
