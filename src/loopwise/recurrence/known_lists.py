"""Lists whose structure is known, and the tensor operators that stand for reading them.

Each method gives None, and adds nothing that stays, where the list must remain a list.
"""

from dataclasses import dataclass
from typing import TypeAlias

from loopwise.graph import Node, Value, dims
from loopwise.graph.types import INT64
from loopwise.kernel import views
from loopwise.ops.emitter import END, Emitter, integers
from loopwise.ops.operands import rank_of, shape_of

_MOST_ITEMS = 1024  # Of a list that is spelled out tensor by tensor.
# The opsets from which these hold.
_SPLIT_TAKES_OPERAND = 13
_RESHAPE_ALLOWS_ZERO = 14


@dataclass(frozen=True, slots=True)
class Items:
    """A list of the given tensors."""

    tensors: tuple[Value, ...]

    def over(self, tensors: tuple[Value, ...]) -> "Items":
        return Items(tensors)

    def spelled_out(self, emit: Emitter) -> "Items | None":
        return self

    def length(self, emit: Emitter) -> Value:
        return integers(len(self.tensors))

    def at(self, emit: Emitter, position: Value) -> Value | None:
        if position.array is not None:
            index = fixed_position(position, len(self.tensors), len(self.tensors) - 1)
            return None if index is None else self.tensors[index]
        shapes = {tensor.shape for tensor in self.tensors}
        stack = len(shapes) == 1 and None not in shapes and self.joined(emit, 0, is_new_axis=True)
        return Frames(stack, 0, keeps_axis=False).at(emit, position) if stack else None

    def joined(self, emit: Emitter, axis: int, *, is_new_axis: bool) -> Value | None:
        parts = [emit.unsqueeze(each, axis) if is_new_axis else each for each in self.tensors]
        return emit.concat(parts, axis) if parts else None


@dataclass(frozen=True, slots=True)
class Frames:
    """The list of the single frames of one tensor, however many they are."""

    whole: Value
    axis: int
    keeps_axis: bool

    @property
    def tensors(self) -> tuple[Value, ...]:
        return (self.whole,)

    def over(self, tensors: tuple[Value, ...]) -> "Frames":
        return Frames(tensors[0], self.axis, self.keeps_axis)

    def spelled_out(self, emit: Emitter) -> Items | None:
        count = _size(self.whole, self.axis)
        if count is None or count > _MOST_ITEMS:
            return None
        return Items(tuple(self.at(emit, integers(index)) for index in range(count)))

    def length(self, emit: Emitter) -> Value:
        return emit("Gather", emit("Shape", self.whole), self.axis)

    def at(self, emit: Emitter, position: Value) -> Value:
        frame = emit("Gather", self.whole, emit.reshape(position, ()), axis=self.axis)
        return emit.unsqueeze(frame, self.axis) if self.keeps_axis else frame

    def joined(self, emit: Emitter, axis: int, *, is_new_axis: bool) -> Value | None:
        if self.whole.shape is None:
            return None
        own = self.axis % rank_of(self.whole)
        stack = emit.unsqueeze(self.whole, own + 1) if self.keeps_axis else self.whole
        rank = rank_of(stack) - (not is_new_axis)
        if not -rank <= axis < rank:
            return None
        axis %= rank
        if self.keeps_axis and not is_new_axis and axis == own:
            return self.whole
        moved = emit.move_axis(stack, own, axis)
        if is_new_axis:
            return moved
        shape = emit("Shape", moved)
        tail = emit.cut(shape, axis + 2, END)
        sizes = dims.static(views.replaced(shape_of(stack), own))
        if (sizes is not None and all(sizes)) or emit.context.opset < _RESHAPE_ALLOWS_ZERO:
            return emit("Reshape", moved, emit.concat([integers([0] * axis + [-1]), tail]))
        # Frames may be empty, and 0 and -1 would then be misread.
        merged = emit("Mul", *(emit.cut(shape, at, at + 1) for at in (axis, axis + 1)))
        parts = [emit.cut(shape, 0, axis), merged, tail]
        return emit("Reshape", moved, emit.concat(parts), allowzero=1)


KnownList: TypeAlias = Items | Frames


def fixed_position(position: Value, length: int, last: int) -> int | None:
    """A constant position from `-length` to `last`, counted from the front."""
    if position.array is None or position.array.size != 1:
        return None
    index = int(position.array.item())
    return index + length * (index < 0) if -length <= index <= last else None


def pieces_of(emit: Emitter, split: Node) -> KnownList | None:
    """The list that a SplitToSequence gives."""
    whole, sizes, axis = split.input(0), split.optional(1), split.get("axis")
    if whole.shape is not None and not -rank_of(whole) <= axis < rank_of(whole):
        return None
    if sizes is not None and sizes.rank == 0 and sizes.array is not None and sizes.array != 1:
        total, step = _size(whole, axis), int(sizes.array)
        if total is None or step < 1 or total > step * _MOST_ITEMS:
            return None
        sizes = integers([min(step, total - start) for start in range(0, total, step)])
    elif sizes is None or (sizes.rank == 0 and sizes.array is not None):
        # PyTorch writes `unbind` with a size of 1 and counts on `keepdims`, as ONNX Runtime does.
        return Frames(whole, axis, bool(split.get("keepdims")))
    if sizes.rank != 1 or sizes.content is None or not sizes.content.size:
        return None
    count = sizes.content.size
    if sizes.array is not None and emit.context.opset < _SPLIT_TAKES_OPERAND:
        attributes = {"axis": axis, "split": tuple(sizes.array.tolist())}
        return Items(tuple(emit.add("Split", [whole], attributes, count)))
    if emit.context.opset < _SPLIT_TAKES_OPERAND:
        return None
    return Items(tuple(emit.add("Split", [whole, emit.cast(sizes, INT64)], {"axis": axis}, count)))


def _size(value: Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape else None
    return size if isinstance(size, int) else None
