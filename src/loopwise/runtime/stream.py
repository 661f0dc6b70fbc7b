"""`Stream`: the one interface to all three kinds of streamed model.

A signal's handler may raise between any two steps of a push, even while that push cleans up. So a
push that raises only notes where the stream was, with no call that a second signal could cut short.
The next use of the stream takes it back there, and that may be begun any number of times.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, Self

from loopwise.errors import OptionError
from loopwise.limits import run_in_memory
from loopwise.runtime.batch import Mark, StreamBatch
from loopwise.runtime.executable import Executable
from loopwise.runtime.feeds import Feeds, Input
from loopwise.runtime.lockstep import Lockstep
from loopwise.runtime.memory import Array
from loopwise.runtime.native_stream import NativeStream

NO_CALLS = (0,)


def decline(_: object) -> None:
    """Stands in for a native call while there is none."""


def _no_state(call: str) -> OptionError:
    return OptionError(
        f"`{call}` needs a stream that was made with `state`. What this one remembers is the "
        "compiler's choice, and has no names.\n"
        "  To come back to a point, `fork` or pickle it there."
    )


class Stream(ABC):
    """Joined along time, all that `push` and `flush` return equals the offline result.

    A stream belongs to one thread at a time. `fork` makes one for another.
    """

    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]

    _start: Any  # The moment before the first push.
    _moment: Any  # All that the stream keeps in Python. A push that changes any of it replaces it.
    _calls: Sequence[int] = NO_CALLS  # Its first element counts the native calls that advanced it.
    _quick: Callable[[object], Any]  # The native call, while a usual push needs nothing more.
    _owed: Mark | None = None  # Where the stream must return to before it is used again.

    @property
    def chunk(self) -> int:
        """The input frames that the stream collects before it computes."""
        return self._timing()[0]

    @property
    def latency(self) -> int:
        """The input frames by which the output trails after a whole chunk, in the steady state."""
        return self._timing()[1]

    def _timing(self) -> tuple[int, int]:
        """The chunk and the latency. A step gives its own results at once."""
        return 1, 0

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Take any number of frames, and give the frames of each output that are now ready.

        A push that raises, even for Ctrl-C, leaves the stream as it was.
        """
        before = self._owed or (self._moment, self._calls[0])  # `_mark`, less the cost of a call.
        try:
            results = self._quick(feeds)
            if type(results) is dict:
                return results
            if results is not None:  # It failed. The checked way will fail too, and say why.
                self._return_to(before)
            return self._push_checked(feeds)
        except BaseException as error:
            self._quick, self._owed = decline, before
            if isinstance(error, MemoryError):
                raise run_in_memory.error() from None
            raise

    @run_in_memory
    def flush(self) -> dict[str, Array]:
        """End the input, give the remaining frames, and start afresh.

        A flush that raises leaves the stream as it was.
        """
        before = self._mark()
        try:
            results = self._remaining()
            self.reset()
            return results
        except BaseException:
            self._quick, self._owed = decline, before
            raise

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Forget all input. A stream with `state` may start from these arrays, by input name.

        Names that are left out start as usual, and so do all after the next `flush` or `reset`.
        """
        self._return_to((self._start if state is None else self._start_from(state), 0))
        self._now()

    def state(self) -> dict[str, Array]:
        """Copies of the state inputs that the next step will read. It needs `state`."""
        raise _no_state("state()")

    def _start_from(self, state: Mapping[str, Any]) -> Any:
        """The moment before the first push, with that state."""
        raise _no_state("reset(state)")

    @abstractmethod
    def fork(self) -> Self:
        """An independent copy that shares code and weights."""

    def batch(self) -> StreamBatch[Self]:
        """An empty batch, in which many streams of this model advance with one call."""
        return StreamBatch(self)

    @abstractmethod
    def _push_checked(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Any push that `_quick` declines. It may make one native call, and adopt one moment."""

    @abstractmethod
    def _remaining(self) -> dict[str, Array]:
        """The frames that the end of the input brings out."""

    @abstractmethod
    def _native(self, moment: Any) -> NativeStream | None:
        """The one that holds the state at that moment."""

    def _adopt(self, moment: Any) -> None:
        native = self._native(moment)
        self._moment, self._calls = moment, native.calls if native else NO_CALLS
        self._quick = native.call if native and not self._owed else decline

    def _now(self) -> Any:
        """The present moment. Call it before any use of the state."""
        if self._owed:
            moment, calls = self._owed
            if native := self._native(moment):
                native.rewind(calls)
            self._adopt(moment)
            self._owed = None
        return self._moment

    def _mark(self) -> Mark:
        """The present position. It can be returned to until a second push begins."""
        return self._owed or (self._moment, self._calls[0])

    def _return_to(self, mark: Mark) -> None:
        self._quick, self._owed = decline, mark

    # What a batch needs of a stream that has started.

    def _share_arena(self, arenas: MutableMapping[Executable, Array]) -> None:
        """Streams that never run at the same time need only one, which then stays in the cache."""
        if native := self._native(moment := self._now()):
            native.use_arena(arenas.setdefault(native.executable, native.arena))
            self._adopt(moment)

    @abstractmethod
    def _progress(self) -> tuple[Hashable, int]:
        """The signature of its feeds, and the frames so far. Steps need not be counted past one."""

    @abstractmethod
    def _lockstep(self) -> Lockstep:
        """For streams of the same signature."""

    @abstractmethod
    def _export_state(self) -> tuple[list[Array], Feeds | None]:
        """Copies of its states, and of any feeds that it holds for the next chunk or the end."""

    @abstractmethod
    def _import_state(self, states: Sequence[Array]) -> None:
        """Go on from these, with no frames waiting."""

    def __copy__(self) -> Self:
        return self.fork()

    def _twin(self) -> Self:
        """A copy that shares everything."""
        self._now()
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
