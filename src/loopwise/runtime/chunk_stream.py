"""A stream over an offline or a fixed-window model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from loopwise.errors import FeedError, OptionError
from loopwise.runtime.executable import Executable
from loopwise.runtime.feeds import Feeds, Input, checked_feeds
from loopwise.runtime.lockstep import Lockstep
from loopwise.runtime.memory import Array
from loopwise.runtime.native_stream import NativeStream
from loopwise.runtime.stream import Stream

# For each input that is fed: its name, and its shape with None for time.
Signature: TypeAlias = tuple[tuple[str, tuple[int | None, ...]], ...]


class Started(NamedTuple):
    """A stream between its first push and its end."""

    native: NativeStream
    signature: Signature
    # For one that a pickle resumed: gives the analysis that its state belongs to.
    analysis: Callable[[], dict[str, Any]] | None = None


class Provisional(NamedTuple):
    """What is known of a stream before its first push."""

    blank: Feeds  # No frames of each output.
    timing: tuple[int, int] | None  # Its chunk and latency, unless they need the open sizes.

    @staticmethod
    def of(executable: Executable) -> "Provisional":
        assert executable.stream is not None
        timing = executable.stream.chunk, executable.stream.latency
        return Provisional(_no_frames(executable), timing)


class ChunkCode(Protocol):
    """Where a stream and its forks get their code."""

    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]
    axes: dict[str, int]  # Of time, in each input that has it.
    constants: Mapping[str, Any]

    def compiled(self, signature: Signature, /) -> Executable: ...

    def batched(self, signature: Signature, /) -> Executable | None: ...

    def provisional(self) -> Provisional:
        """While some input sizes are open."""

    def reduced(self, started: Started | None) -> tuple[Any, ...]:
        """What `__reduce__` gives."""


class ChunkStream(Stream):
    _start = None

    def __init__(self, code: ChunkCode, started: Started | None = None) -> None:
        self._code, self.inputs, self.output_names = code, code.inputs, code.output_names
        self._adopt(started)
        required = {each.name: each.shape or () for each in self.inputs if not each.is_optional}
        signature = self._signature(required)
        is_open = any(isinstance(size, str) for _, shape in signature for size in shape)
        if started or not is_open:
            executable = started.native.executable if started else code.compiled(signature)
            self._provisional = Provisional.of(executable)
        else:
            self._provisional = code.provisional()

    def _timing(self) -> tuple[int, int]:
        native = self._native(self._now())
        if timing := (Provisional.of(native.executable) if native else self._provisional).timing:
            return timing
        raise OptionError(
            "The chunk and the latency of this stream depend on sizes that are still open.\n"
            "  Give them in `shapes`, or push some frames first, even none."
        )

    def _native(self, moment: Started | None) -> NativeStream | None:
        return moment.native if moment else None

    def _signature(self, shapes: Mapping[str, tuple[Any, ...]]) -> Signature:
        axes = self._code.axes
        return tuple(
            (name, tuple(None if at == axes.get(name) else n for at, n in enumerate(shape)))
            for name, shape in shapes.items()
        )

    def _push_checked(self, given: Mapping[str, Any]) -> Feeds:
        started: Started | None = self._now()
        outcome, feeds = None, given
        if started and type(given) is dict and all(type(x) is np.ndarray for x in given.values()):
            # Slices of a longer signal need only a copy.
            outcome = started.native.call({n: np.asarray(x, order="C") for n, x in given.items()})
        if started is None or outcome is None:
            feeds = checked_feeds(given, self.inputs, self._code.constants)
            started = self._started_for(feeds, started)
            outcome = started.native.call(feeds)
        results = started.native.results_of(outcome, feeds)
        self._adopt(started)
        return results

    def _started_for(self, feeds: Feeds, started: Started | None) -> Started:
        counts = {name: feeds[name].shape[axis] for name, axis in self._code.axes.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f'{count} for "{name}"' for name, count in counts.items())
            raise FeedError(f"A push needs equally many frames of each input, but has {listed}.")
        signature = self._signature({name: array.shape for name, array in feeds.items()})
        started = started or Started(NativeStream(self._code.compiled(signature)), signature)
        for name, shape in set(signature).symmetric_difference(started.signature):
            sizes = ", ".join(
                "time" if n is None else str(n) for n in dict(started.signature).get(name, shape)
            )
            raise FeedError(
                f'The feed for "{name}" is not like that of the first push ([{sizes}]).\n'
                "  Shapes stay fixed until `flush` or `reset`."
            )
        return started

    def _remaining(self) -> Feeds:
        native = self._native(self._now())
        blank = self._provisional.blank
        return native.flush() if native else {name: y.copy() for name, y in blank.items()}

    def fork(self) -> Self:
        twin, started = self._twin(), self._now()
        twin._adopt(started and started._replace(native=started.native.fork()))
        return twin

    def _progress(self) -> tuple[Signature, int]:
        return self._now().signature, self._now().native.length

    def _lockstep(self) -> Lockstep:
        started: Started = self._now()
        own, facts = started.native.executable, started.native.facts
        states = [(place.dtype, place.shape) for place in facts.states]
        return Lockstep(
            self._code.batched(started.signature) if Lockstep.may_pay(states, own) else None,
            [Input(x.name, x.dtype, x.shape) for x in own.inputs],
            facts.input_axes,
            facts.output_axes,
            _no_frames(own),
            states,
            may_fail=bool(own.messages),
            chunk=facts.chunk,
            lead=facts.lead,
            warmup=facts.warmup,
            longest=facts.longest,
            keeps_feeds=len(facts.input_axes) < len(own.inputs),
        )

    def _export_state(self) -> tuple[list[Array], Feeds | None]:
        native: NativeStream = self._now().native
        has_timeless = len(native.facts.input_axes) < len(native.executable.inputs)
        return native.states(), native.staged() if native.waiting or has_timeless else None

    def _import_state(self, states: Sequence[Array]) -> None:
        self._now().native.resume(int(states[0]), states)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._code.reduced(self._now())


def _no_frames(executable: Executable) -> Feeds:
    assert executable.stream is not None
    axes = executable.stream.output_axes
    return {y.name: np.empty(y.shape, y.dtype).take([], axes[y.name]) for y in executable.outputs}
