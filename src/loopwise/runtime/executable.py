"""Compiled code with its weights and signature, and its binding to the shapes of one run."""

import ctypes
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loopwise.errors import FeedError
from loopwise.runtime.arenas import LEAST_LENT, arenas_of
from loopwise.runtime.bridge import Argument, native_call
from loopwise.runtime.machine import Library
from loopwise.runtime.memory import Array, aligned_bytes
from loopwise.runtime.outputs import LargeOutputs, Targets, large_outputs, recycler_of
from loopwise.runtime.pool import PARALLEL, parallel_address
from loopwise.runtime.state import StreamFacts
from loopwise.runtime.support import adopt_support_objects, support_object
from loopwise.runtime.system import system
from loopwise.runtime.weights import PackedWeights

# Each entry takes one array of 64-bit words, and returns 0 on success. `codegen/driver.py`
# describes those of a stream.
RUN = "loopwise_run"  # Arena, weights, inputs, outputs, sizes. Else a message's number.
MEASURE = "loopwise_measure"  # A table, sizes. Gives the arena's bytes, then the outputs' shapes.
FLUSH, MEASURE_FLUSH = "loopwise_flush", "loopwise_measure_flush"

LONG_RUN = 200_000  # Cycles from which other Python threads gain more than the switch costs.
LARGEST_SIZE = 2**31  # At run time. A larger one, such as a Slice's "to the end", is compiled in.

Sizes = Mapping[str, tuple[int, ...]]  # By input: its shape, or its `element_sizes`.


class Slot(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # In an input, `~k` stands for run-time size `k`.
    elements: tuple[int, ...] = ()  # Of an input whose integers are sizes: its `element_sizes`.


def element_sizes(integers: Array) -> tuple[int, ...]:
    """Two sizes for each integer, the first less the second, since no size is negative."""
    return tuple(max(sign * int(number), 0) for number in integers.flat for sign in (1, -1))


class Binding(NamedTuple):
    """`call(feeds)` gives the outputs; a status on failure; None if busy or given other shapes."""

    call: Callable[[object], dict[str, Array] | int | None]
    messages: tuple[str, ...]
    arena_bytes: int
    # As `call`, but some outputs may be written straight to the arrays that are given for them.
    call_into: Callable[[object, Targets], dict[str, Array] | int | None] | None = None


class _Measured(NamedTuple):
    inputs: list[Argument]
    outputs: list[Argument]
    sizes: list[int]
    arena_bytes: int


@dataclass(frozen=True, eq=False)
class Executable:
    code: tuple[bytes, ...]  # Object files.
    weights: PackedWeights
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    messages: tuple[str, ...]
    work: int  # Estimated cycles of one run.
    uses_threads: bool
    fixed: Mapping[str, Array] = field(default_factory=dict)  # Feeds whose values are compiled in.
    stream: StreamFacts | None = None
    shareable: Mapping[str, str] = field(default_factory=dict)  # As in `Program`.

    @cached_property
    def library(self) -> Library:
        entries = (RUN, MEASURE, FLUSH, MEASURE_FLUSH) if self.stream else (RUN, MEASURE)
        imports = {PARALLEL: parallel_address()} if self.uses_threads else {}
        return Library(self.code, entries, imports)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """For the cache of this machine only."""
        own = {
            name: item for name, item in vars(self).items() if name not in ("library", "measure")
        }
        needed = ("bridge", "pool") if self.uses_threads else ("bridge",)
        return own, {name: support_object(name) for name in needed}

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, bytes]]) -> None:
        vars(self).update(state[0])
        adopt_support_objects(state[1])

    def fits(self, shapes: Sizes, elements: Sizes) -> bool:
        """Whether this code can run on inputs of these sizes, `fixed` ones aside."""
        return self._measure(shapes, elements) is not None

    def bind(self, feeds: Mapping[str, Array]) -> Binding | None:
        """A binding whose first call has an arena, or None if this code does not fit `feeds`."""
        if (run := self._run_on(feeds)) is None:
            return None
        borrows = bool(run.sizes) and run.arena_bytes >= LEAST_LENT
        large, unset = {each.name for each in large_outputs(run.outputs)}, np.empty(0)
        outputs = [x._replace(block=unset) if x.name in large else x for x in run.outputs]
        native = native_call(
            self.library.addresses[RUN],
            (aligned_bytes(0 if borrows else run.arena_bytes), self.weights.block),
            run.inputs,
            outputs,
            run.sizes,
            long_frames=-1 if run.sizes or self.work > LONG_RUN else 0,
            owner=(self.library, self.weights),
        )
        call = arenas_of(self).lending(native, run.arena_bytes) if borrows else native.call
        if not large:
            return Binding(call, self.messages, run.arena_bytes)
        words = native.words[2 + len(self.inputs) :]
        placing = LargeOutputs(call, words, run.inputs, outputs, self.shareable, recycler_of(self))
        return Binding(placing.call, self.messages, run.arena_bytes, placing.call)

    def _run_on(self, feeds: Mapping[str, Array]) -> _Measured | None:
        for name, array in self.fixed.items():
            given = feeds.get(name)
            if given is None or given.shape != array.shape or given.tobytes() != array.tobytes():
                return None
        names = {slot.name for slot in self.inputs if slot.elements}
        sizing = {name: array.copy() for name, array in feeds.items() if name in names}
        shapes = {name: array.shape for name, array in feeds.items() if name not in self.fixed}
        run = self._measure(shapes, {name: element_sizes(x) for name, x in sizing.items()})
        if run is None:
            return None
        results = sum(math.prod(each.shape) * each.dtype.itemsize for each in run.outputs)
        require_memory(run.arena_bytes + results)
        # A binding holds for one set of sizes, so each call must be fed these very integers.
        inputs = [each._replace(block=sizing.get(each.name)) for each in run.inputs]
        return run._replace(inputs=inputs + _exactly({**self.fixed, **sizing}))

    def _measure(self, shapes: Sizes, elements: Sizes) -> _Measured | None:
        sizes = self.sizes(shapes, elements)
        if sizes is None:
            return None
        table = np.zeros(1 + sum(len(slot.shape) for slot in self.outputs), np.int64)
        words = np.array([table.ctypes.data, *sizes], np.uint64)
        if self.measure(words.ctypes.data):
            return None
        arena_bytes, *dims = table.tolist()
        rest = iter(dims)
        outputs = [
            Argument(s.name, s.dtype, tuple(next(rest) for _ in s.shape)) for s in self.outputs
        ]
        inputs = [Argument(slot.name, slot.dtype, shapes[slot.name]) for slot in self.inputs]
        return _Measured(inputs, outputs, sizes, arena_bytes)

    @cached_property
    def measure(self) -> Callable[[int], int]:
        """The entry `MEASURE`, given the address of its words."""
        return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self.library.addresses[MEASURE])

    @property
    def size_count(self) -> int:
        return len(
            {size for slot in self.inputs for size in slot.shape + slot.elements if size < 0}
        )

    def sizes(self, shapes: Sizes, elements: Sizes) -> list[int] | None:
        """The run-time sizes, if the inputs have all that is fixed."""
        if shapes.keys() != {slot.name for slot in self.inputs}:
            return None
        sizes: dict[int, int] = {}
        for slot in self.inputs:
            given = shapes[slot.name] + elements.get(slot.name, ())
            if len(given) != len(slot.shape + slot.elements):
                return None
            for size, wanted in zip(given, slot.shape + slot.elements, strict=True):
                if size != (wanted if wanted >= 0 else sizes.setdefault(~wanted, size)):
                    return None
        is_small = max(sizes.values(), default=0) <= LARGEST_SIZE
        return [sizes[index] for index in range(len(sizes))] if is_small else None


def _exactly(values: Mapping[str, Array]) -> list[Argument]:
    return [Argument(name, array.dtype, array.shape, array) for name, array in values.items()]


def require_memory(nbytes: int) -> None:
    installed = system.installed_memory()
    if nbytes > installed:
        raise FeedError(
            f"A run on these shapes needs {nbytes / 2**30:,.1f} GiB of memory, and this "
            f"machine has {installed / 2**30:,.1f} GiB.\n  Feed a shorter input or a smaller batch."
        )
