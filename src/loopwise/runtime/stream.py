"""`Stream`: the one interface to all three kinds of streamed model.

A signal's handler may raise between any two steps of a push, even while that push cleans up. So a
push that raises only notes where the stream was, with no call that a second signal could cut short.
The next use of the stream takes it back there, and that may be begun any number of times.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from loopwise.jit.recipe import Recipe
from loopwise.runtime.feeds import Input
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.runtime.batch import StreamBatch
    from loopwise.runtime.lockstep import Lockstep

# A stream's position: what it keeps in Python, and the count of its native calls.
Mark: TypeAlias = tuple[Any, int]
NO_CALLS = (0,)


def decline(_: object) -> None:
    """Stands in for a native call while there is none."""


class Stream(ABC):
    """Joined along time, all that `push` and `flush` return equals the offline result.

    A stream belongs to one thread at a time. `fork` makes one for another.
    """

    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]
    _recipe: Recipe

    _start: Any  # The moment before the first push.
    _moment: Any  # All that the stream keeps in Python. A push that changes any of it replaces it.
    _calls: Sequence[int] = NO_CALLS  # Its first element counts the native calls that advanced it.
    _steady: Callable[[object], Any]  # The native call, while a usual push needs nothing more.
    _owed: Mark | None = None  # Where the stream must return to before it is used again.

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Take any number of frames, and give the frames of each output that are now ready.

        A push that raises, even for Ctrl-C, leaves the stream as it was.
        """
        before = self._owed or (self._moment, self._calls[0])  # `_mark`, less the cost of a call.
        try:
            results: dict[str, Array] = self._steady(feeds)
            return results if type(results) is dict else self._push_checked(feeds)
        except BaseException:
            self._steady, self._owed = decline, before
            raise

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
            self._steady, self._owed = decline, before
            raise

    def reset(self) -> None:
        """Forget all input."""
        self._return_to((self._start, 0))
        self._settle()

    @abstractmethod
    def fork(self) -> Self:
        """An independent copy that shares code and weights."""

    def batch(self) -> StreamBatch:
        """An empty batch, in which many streams of this model advance with one call."""
        from loopwise.runtime.batch import StreamBatch

        return StreamBatch(self)

    @abstractmethod
    def _push_checked(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Any push that `_steady` declines. It must leave what `_rewind` needs."""

    @abstractmethod
    def _remaining(self) -> dict[str, Array]:
        """The frames that the end of the input brings out."""

    @abstractmethod
    def _rewind(self, moment: Any, calls: int) -> None:
        """Undo as much of the latest push or flush as has been done, if any."""

    def _mark(self) -> Mark:
        """The present position. It can be returned to until a second push begins."""
        return self._owed or (self._moment, self._calls[0])

    def _return_to(self, mark: Mark) -> None:
        self._steady, self._owed = decline, mark

    def _settle(self) -> None:
        """Call before any use of the state."""
        if self._owed:
            self._rewind(*self._owed)
            self._owed = None

    # What a batch needs of a stream that has started.

    @abstractmethod
    def _progress(self) -> tuple[Hashable, int]:
        """The signature of its feeds, and the frames so far. Steps need not be counted past one."""

    @abstractmethod
    def _lockstep(self) -> Lockstep:
        """For streams of the same signature."""

    @abstractmethod
    def _lend(self) -> tuple[list[Array], dict[str, Array] | None]:
        """Copies of its states, and of any feeds that it holds for the next chunk or the end."""

    @abstractmethod
    def _take_back(self, states: Sequence[Array]) -> None:
        """Go on from these, with no frames waiting."""

    def __copy__(self) -> Self:
        return self.fork()

    def _twin(self) -> Self:
        """A copy that shares everything."""
        self._settle()
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
