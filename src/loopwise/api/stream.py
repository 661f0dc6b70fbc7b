"""`Stream`: the one interface to all three kinds of streamed model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from loopwise.api.feeds import Input
from loopwise.api.recipe import Recipe
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.api.batch import StreamBatch
    from loopwise.api.lockstep import Lockstep


def decline(_: object) -> None:
    """Stands in for a native call while there is none."""


class Stream(ABC):
    """Joined along time, all that `push` and `flush` return equals the offline result.

    A stream belongs to one thread at a time. `fork` makes one for another.
    """

    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]
    _recipe: Recipe

    @abstractmethod
    def push(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Take any number of frames, and give the frames of each output that are now ready.

        A push that raises leaves the stream as it was.
        """

    @abstractmethod
    def flush(self) -> dict[str, Array]:
        """End the input, give the remaining frames, and start afresh."""

    @abstractmethod
    def reset(self) -> None:
        """Forget all input."""

    @abstractmethod
    def fork(self) -> Self:
        """An independent copy that shares code and weights."""

    def batch(self) -> StreamBatch:
        """An empty batch, in which many streams of this model advance with one call."""
        from loopwise.api.batch import StreamBatch

        return StreamBatch(self)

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
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
