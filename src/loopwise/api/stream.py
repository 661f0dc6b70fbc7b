"""`Stream`: the one interface to all three kinds of streamed model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from loopwise.api.feeds import Input
from loopwise.api.recipe import Recipe
from loopwise.runtime.memory import Array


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

    def __copy__(self) -> Self:
        return self.fork()

    def _twin(self) -> Self:
        """A copy that shares everything."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
