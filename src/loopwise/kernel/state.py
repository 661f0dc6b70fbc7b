"""What a stream keeps from one chunk to the next.

A run only writes where the next run will read, and nothing slides until every check has passed.
So a run that fails leaves the state as it was.
"""

from loopwise.graph.dims import Dim, Symbol, bounds, minimum
from loopwise.graph.types import DType
from loopwise.kernel.builder import Builder, Item, copies, view
from loopwise.kernel.program import Loop
from loopwise.kernel.protocol import RunLengths
from loopwise.kernel.tensors import Buffer, Load, Role, Tensor
from loopwise.kernel.views import replaced


class Carry:
    """A value that each chunk replaces. Its two slots swap roles, so advancing copies nothing."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], chunks: Symbol, origin: str) -> None:
        self.slots = Buffer(dtype, (2, *shape), Role.STATE, origin)
        self.chunks, self.slot = chunks, chunks % 2
        self.now = view(shape, lambda at: self.slots[self.slot, *at])

    def replace(self, build: Builder, value: Tensor, chunks: Dim = 1) -> None:
        """Give the value that the run after so many chunks will read."""
        slot = 1 - self.slot if chunks == 1 else (self.chunks + chunks) % 2
        build.write(self.slots, value, slot, final=chunks == 1)


class GrowingPast(Tensor):
    """All frames of a value so far. A chunk only adds to them, so none is ever copied."""

    __slots__ = ("axis", "buffer")

    def __init__(self, dtype: DType, shape: tuple[int, ...], axis: int, origin: str) -> None:
        super().__init__(dtype, shape, origin)
        self.axis, self.buffer = axis, Buffer(dtype, shape, Role.STATE, origin)

    def append(self, build: Builder, new: Tensor, position: Dim) -> Tensor:
        """The whole buffer, once `new` lies in it from `position` on."""

        def place(at: tuple[Dim, ...]) -> Load:
            return Load(self.buffer, replaced(at, self.axis, at[self.axis] + position))

        build.items += copies(new, place, build.origin)
        return self.buffer


class Past(Tensor):
    """The latest frames of a value, in a buffer with room for several chunks after them.

    The window moves along the buffer, and is copied back to the front when it reaches the end.
    That happens rarely enough for the copy to cost less than writing the new frames.
    """

    __slots__ = ("axis", "buffer", "chunks", "count", "frames", "period", "runs", "step")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        axis: int,
        chunks: Symbol,
        runs: RunLengths,
        origin: str,
    ) -> None:
        super().__init__(dtype, shape, origin)
        self.axis, self.frames, self.chunks, self.runs = axis, shape[axis], chunks, runs
        self.count: Dim = 1  # The chunks in a run of the path that is being lowered.
        self.buffer: Buffer | None = None
        self.step, self.period = 0, 1

    def append(self, build: Builder, new: Tensor) -> Tensor:
        """The past, and then `new`."""
        size, usual = new.shape[self.axis], self.runs.usual
        if self.buffer is None:
            self.step = _least(size) // _least(self.count)
            self.period = max(-(-self.frames // (self.step * usual)), 1) * usual
            room = self.frames + (self.period + self.runs.most - 1) * self.step
            shape = replaced(self.shape, self.axis, room)
            self.buffer = Buffer(self.dtype, shape, Role.STATE, self.origin)
        start = self.chunks % self.period * self.step
        build.items += copies(new, lambda at: self._at(at, start + self.frames), build.origin)
        return self._window(start, self.frames + size)

    def replace(self, build: Builder, past: Tensor, chunks: Dim = 1) -> None:
        """Give the run after so many chunks another past altogether. Nothing slides after that."""
        start = (self.chunks + chunks) % self.period * self.step
        build.items += copies(past, lambda at: self._at(at, start), build.origin, final=False)

    def slide(self, build: Builder) -> None:
        """Copy the window back by whole periods if that is due. Call it after all that reads it."""
        if self.buffer is None:
            return
        end: Dim = self.chunks % self.period + self.count
        is_due = end // self.period
        if self.count == 1:
            end = self.period
        else:
            is_due = minimum(is_due, 1)
        latest, start = self._window(end * self.step, self.frames), end % self.period * self.step
        moves = copies(latest, lambda at: self._at(at, start), build.origin, final=False)
        loop: Loop[Item] = Loop(Symbol("slide", is_due), [*moves])
        build.items += loop.body if is_due == 1 else [loop]

    def _at(self, position: tuple[Dim, ...], start: Dim) -> Load:
        assert self.buffer is not None
        return Load(self.buffer, replaced(position, self.axis, position[self.axis] + start))

    def _window(self, start: Dim, frames: Dim) -> Tensor:
        return view(replaced(self.shape, self.axis, frames), lambda at: self._at(at, start))


def _least(dim: Dim) -> int:
    return int(bounds(dim)[0])
