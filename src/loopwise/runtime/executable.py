"""Compiled code with its weights and signature, and its binding to the shapes of one run."""

import ctypes
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loopwise.errors import FeedError
from loopwise.runtime.bridge import Argument, native_call
from loopwise.runtime.journal import Journal
from loopwise.runtime.machine import Library
from loopwise.runtime.memory import Array, aligned_bytes
from loopwise.runtime.pool import PARALLEL, parallel_address
from loopwise.runtime.state import StatePlace
from loopwise.runtime.support import adopt_support_objects, support_object

# Both take one array of 64-bit words, and return 0 on success.
RUN = "loopwise_run"  # Arena, weights, state, inputs, outputs, sizes. Else a message's number.
MEASURE = "loopwise_measure"  # A table, sizes. Gives the arena's bytes, then the outputs' shapes.

_BLOCKS = 3  # The words before the inputs.
_LONG_RUN = 200_000  # Cycles from which other Python threads gain more than the switch costs.
_LARGEST_SIZE = 2**62 - 1  # The sum of two still fits a word.

Sizes = Mapping[str, tuple[int, ...]]  # By input: its shape, or its `element_sizes`.


class Slot(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # In an input, `~k` stands for run-time size `k`.
    elements: tuple[int, ...] = ()  # Of an input whose integers are sizes: its `element_sizes`.


def element_sizes(integers: Array) -> tuple[int, ...]:
    """Two sizes for each integer, the first less the second, since no size is negative."""
    signed = (sign * int(number) for number in integers.flat for sign in (1, -1))
    return tuple(min(max(number, 0), _LARGEST_SIZE) for number in signed)


class Binding(NamedTuple):
    """`call(feeds)` gives the outputs; a status on failure; None if busy or given other shapes."""

    call: Callable[[object], dict[str, Array] | int | None]
    messages: tuple[str, ...]
    arena_bytes: int


class Stepper:
    """A `Binding.call` that keeps its state inside. One that fails leaves the state as it was.

    A step reads one side of the state and writes the other, so the state before it survives it.
    """

    def __init__(
        self,
        call: Callable[[object], dict[str, Array] | int | None],
        words: Array,
        swaps: Sequence[tuple[int, int]],
        sides: tuple[dict[str, Array], dict[str, Array]],
    ) -> None:
        self.call, self._words, self._sides = call, words, sides
        self.steps = words[-1:].data  # Its one element counts them.
        self._places = np.array(swaps, np.intp).reshape(-1, 2)
        self._addresses = words[self._places], words[self._places[:, ::-1]]

    def state(self) -> dict[str, Array]:
        """The very arrays that the next call reads."""
        return self._sides[self.steps[0] % 2]

    def advance(self, state: Mapping[str, Array]) -> None:
        """Take one step, whose result is `state`."""
        steps = self.steps[0] + 1
        for name, array in self._sides[steps % 2].items():
            array[...] = state[name]
        self.seek(steps)

    def seek(self, steps: int) -> None:
        """Go on from after so many steps, which may be one fewer than were taken."""
        self._words[self._places], self.steps[0] = self._addresses[steps % 2], steps


class _Run(NamedTuple):
    inputs: list[Argument]
    outputs: list[Argument]
    sizes: list[int]
    arena_bytes: int


@dataclass(frozen=True, eq=False)
class Executable:
    code: bytes
    weights: Array
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    messages: tuple[str, ...]
    state_bytes: int
    work: int  # Estimated cycles of one run.
    uses_threads: bool
    fixed: Mapping[str, Array] = field(default_factory=dict)  # Feeds whose values are compiled in.
    states: tuple[StatePlace, ...] = ()  # Of a stream: where each lies in its block of state.

    @cached_property
    def _library(self) -> Library:
        imports = {PARALLEL: parallel_address()} if self.uses_threads else {}
        return Library(self.code, (RUN, MEASURE), imports)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """For the cache of this machine only."""
        own = {name: item for name, item in vars(self).items() if name != "_library"}
        needed = ("bridge", "pool") if self.uses_threads else ("bridge",)
        return own, {name: support_object(name) for name in needed}

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, bytes]]) -> None:
        vars(self).update(state[0])
        adopt_support_objects(state[1])

    def fits(self, shapes: Sizes, elements: Sizes) -> bool:
        """Whether this code can run on inputs of these sizes, `fixed` ones aside."""
        return self._measure(shapes, elements) is not None

    def bind(
        self, feeds: Mapping[str, Array], state: Array | None = None, journal: Journal | None = None
    ) -> Binding | None:
        """A binding with an arena of its own, or None if this code does not fit `feeds`."""
        run = self._run_on(feeds)
        if run is None:
            return None
        return Binding(self._call(run, state, journal=journal)[0], self.messages, run.arena_bytes)

    def bind_steps(
        self, feeds: Mapping[str, Array], pairs: Mapping[str, str], settings: Mapping[str, Array]
    ) -> Stepper | None:
        """For calls in which output `pairs[name]` of each is the input `name` of the next.

        `feeds` holds the first state. Each call must also be fed exactly `settings`.
        """
        is_plain = len(set(pairs.values())) == len(pairs) and self.fixed.keys().isdisjoint(pairs)
        if not is_plain or (run := self._run_on(feeds)) is None:
            return None
        inputs, outputs = ([each.name for each in side] for side in (self.inputs, self.outputs))
        swaps, sides = [], (dict[str, Array](), dict[str, Array]())
        for name, feeder in pairs.items():
            old, new, first = inputs.index(name), outputs.index(feeder), feeds[name]
            if (run.outputs[new].dtype, run.outputs[new].shape) != (first.dtype, first.shape):
                return None
            for side, arguments, at in ((sides[0], run.inputs, old), (sides[1], run.outputs, new)):
                side[name] = aligned_bytes(first.nbytes).view(first.dtype).reshape(first.shape)
                arguments[at] = arguments[at]._replace(block=side[name])
            sides[0][name][...] = first
            swaps.append((_BLOCKS + old, _BLOCKS + len(inputs) + new))
        run.inputs.extend(_exactly(settings))
        return Stepper(*self._call(run, None, swaps), swaps, sides)

    def _call(
        self,
        run: _Run,
        state: Array | None,
        swaps: Sequence[tuple[int, int]] = (),
        journal: Journal | None = None,
    ) -> tuple[Callable[[object], Any], Array]:
        state = aligned_bytes(0) if state is None else state
        return native_call(
            self._library.addresses[RUN],
            (aligned_bytes(run.arena_bytes), self.weights, state),
            run.inputs,
            run.outputs,
            run.sizes,
            releases_gil=bool(run.sizes) or self.work > _LONG_RUN,
            owner=self._library,
            swaps=swaps,
            journal=journal,
        )

    def _run_on(self, feeds: Mapping[str, Array]) -> _Run | None:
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

    def _measure(self, shapes: Sizes, elements: Sizes) -> _Run | None:
        sizes = self._sizes(shapes, elements)
        if sizes is None:
            return None
        table = np.zeros(1 + sum(len(slot.shape) for slot in self.outputs), np.int64)
        words = np.array([table.ctypes.data, *sizes], np.uint64)
        measure = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(
            self._library.addresses[MEASURE]
        )
        if measure(words.ctypes.data):
            return None
        arena_bytes, *dims = table.tolist()
        rest = iter(dims)
        outputs = [
            Argument(s.name, s.dtype, tuple(next(rest) for _ in s.shape)) for s in self.outputs
        ]
        inputs = [Argument(slot.name, slot.dtype, shapes[slot.name]) for slot in self.inputs]
        return _Run(inputs, outputs, sizes, arena_bytes)

    def _sizes(self, shapes: Sizes, elements: Sizes) -> list[int] | None:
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
        return [sizes[index] for index in range(len(sizes))]


def _exactly(values: Mapping[str, Array]) -> list[Argument]:
    return [Argument(name, array.dtype, array.shape, array) for name, array in values.items()]


def require_memory(nbytes: int) -> None:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if not 0 <= nbytes <= installed:
        raise FeedError(
            f"A run on these shapes needs {nbytes % 2**64 / 2**30:,.1f} GiB of memory, and this "
            f"machine has {installed / 2**30:,.1f} GiB.\n  Feed a shorter input or a smaller batch."
        )
