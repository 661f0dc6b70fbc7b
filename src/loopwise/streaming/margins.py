"""Recognises padding that is spelled with the first or last frames themselves.

y = Concat(Tile(x[:1], 3), x, x[-2:-4:-1])    =>    y = Pad(Pad(x, edge, 3, 0), reflect, 0, 2)
"""

from collections.abc import Sequence
from contextlib import suppress

from loopwise.graph import Dim, Graph, Node, Value, dims
from loopwise.ops.base import Undetermined
from loopwise.ops.generators import ConstantOfShape
from loopwise.ops.operands import fixed, rank_of, shape_of
from loopwise.ops.slicing import Slice
from loopwise.recurrence.form import count_to
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.streaming.counting import LengthEmitter
from loopwise.streaming.errors import Refusal
from loopwise.streaming.lengths import TimeAxis

_DEEPEST = 6


def margins_to_pads(graph: Graph, time: TimeAxis) -> None:
    emit = LengthEmitter(graph, time)
    for node in graph.nodes():
        if node.op_type == "Concat" and node.schema and node.outputs[0].shape:
            with suppress(Undetermined, Refusal):
                _rewrite(emit, node, time)
    remove_dead_code(graph)


def _rewrite(emit: LengthEmitter, node: Node, time: TimeAxis) -> None:
    parts, rank = [value for value in node.inputs if value], len(shape_of(node.outputs[0]))
    axis = node.get("axis") % rank
    if any(dims.symbols(shape_of(part)[axis]) - {time.symbol} for part in parts):
        return
    growing = [at for at, part in enumerate(parts) if time.rate(shape_of(part)[axis])]
    if len(growing) != 1 or len(parts) == 1:
        return
    x, copier = parts[growing[0]], _Copies(parts[growing[0]], axis, time)
    if growing == [1] and len(parts) == 2 and _keep_first_frames(emit, node, axis, time):
        return
    if growing == [len(parts) - 2] and time.mentions(time.eventual(shape_of(parts[-1])[axis])):
        _fill_up(emit, node, copier)
        return
    head, tail = copier.of(parts[: growing[0]]), copier.of(parts[growing[0] + 1 :])
    length = shape_of(x)[axis]
    last = time.eventual(length) - 1
    modes = [_mode(head[::-1]), _mode([last - frame for frame in tail])]
    if None in modes:
        return
    time.assumptions.add(length - 1)
    for end, (mode, frames) in enumerate(zip(modes, (head, tail), strict=True)):
        if frames:
            time.assumptions.add(length - 1 - len(frames) * (mode == "reflect"))
            x = _pad(emit, node, x, axis + end * rank, len(frames), mode)
    emit.editor.replace(node.outputs[0], x)


def _pad(
    emit: LengthEmitter,
    node: Node,
    x: Value,
    place: int,
    count: Value | int,
    mode: str | None,
    fill: Value | None = None,
) -> Value:
    pads = emit("Mul", count, [at == place for at in range(2 * rank_of(x))])
    return emit.add("Pad", [x, pads, fill], {"mode": mode}, name=node.name)[0]


def _fill_up(emit: LengthEmitter, node: Node, copier: "_Copies") -> None:
    """The last part repeats a number or the last frame, as often as the length says."""
    *parts, tail = filter(None, node.inputs)
    maker, axis, fill = tail.producer, copier.axis, None
    if maker and maker.op_type == "ConstantOfShape":
        fill = ConstantOfShape.fill(maker)
    elif maker is None or maker.op_type not in ("Expand", "Tile"):
        return
    elif (fill := maker.input(0).array) is None:
        last = emit.time.eventual(shape_of(copier.x)[axis]) - 1
        if copier.of(maker.inputs[:1]) != [last] or not emit.time.assumptions.add(last):
            return
    if fill is None or fill.size == 1:
        mode = "edge" if fill is None else "constant"
        number = None if fill is None else emit.constant(fill.reshape(()))
        place, count = axis + rank_of(tail), emit.extent(tail, axis)
        padded = _pad(emit, node, emit.concat(parts, axis), place, count, mode, number)
        emit.editor.replace(node.outputs[0], padded)


def _keep_first_frames(emit: LengthEmitter, node: Node, axis: int, time: TimeAxis) -> bool:
    """Concat(x[:n], rest)    =>    Where(frame < n, x, Pad(rest, n)), as in pre-emphasis."""
    cut, rest, shape = node.input(0).producer, node.input(1), shape_of(node.outputs[0])
    if cut is None or cut.op_type != "Slice" or not cut.schema:
        return False
    x, count = cut.input(0), time.eventual(shape_of(cut.outputs[0])[axis])
    if not isinstance(count, int) or any(span[1::2] != (0, 1) for span in Slice.spans(cut)):
        return False
    if [*map(time.eventual, shape_of(x))] != [*map(time.eventual, shape)]:
        return False
    time.assumptions.add(shape_of(x)[axis] - count)
    length = emit("Gather", emit("Shape", x), axis)
    is_first = emit("Less", count_to(emit, length), count)
    is_first = emit.unsqueeze(is_first, *range(1, len(shape) - axis))
    moved = _pad(emit, node, rest, axis, count, "constant")
    emit.editor.replace(node.outputs[0], emit("Where", is_first, x, moved))
    return True


def _mode(distances: list[Dim]) -> str | None:
    """Given how far from its end each frame of a margin is copied from, going outwards."""
    if distances == [0] * len(distances):
        return "edge"
    return "reflect" if distances == list(range(1, len(distances) + 1)) else None


class _Copies:
    """Finds which frames of `x` a value is made of. Raises `Undetermined` if it is not."""

    def __init__(self, x: Value, axis: int, time: TimeAxis) -> None:
        self.x, self.axis, self.time = x, axis, time

    def of(self, values: Sequence[Value | None], depth: int = 0) -> list[Dim]:
        return [frame for value in values if value for frame in self._frames(value, depth + 1)]

    def _frames(self, value: Value, depth: int) -> list[Dim]:
        node, axis, eventual = value.producer, self.axis, self.time.eventual
        shape, whole = shape_of(value), shape_of(self.x)
        is_alike = shape[:axis] + shape[axis + 1 :] == whole[:axis] + whole[axis + 1 :]
        if node is None or node.schema is None or depth > _DEEPEST or not is_alike:
            raise Undetermined
        count = fixed(eventual(shape[axis]))
        if node.op_type == "Concat" and node.get("axis") % len(shape) == axis:
            return self.of(node.inputs, depth)
        if node.op_type in ("Expand", "Tile", "Identity"):
            frames = self.of(node.inputs[:1], depth)
            return frames * (count // max(len(frames), 1))
        if node.op_type == "Slice":
            spans = [
                s for s in Slice.spans(node) if s[1:] != (0, shape_of(node.input(0))[s.axis], 1)
            ]
            if [span.axis for span in spans] == [axis]:
                first, step = eventual(spans[0].first), spans[0].step
                return self._picked(node, [first + at * step for at in range(count)], depth)
        if node.op_type == "Unsqueeze" and node.input(0).shape == whole[:axis] + whole[axis + 1 :]:
            node = node.input(0).producer
        if node and node.op_type == "Gather" and node.get("axis") % len(shape) == axis:
            indices, size = node.input(1).array, eventual(shape_of(node.input(0))[axis])
            if indices is not None and indices.size == count and node.input(0).rank == len(shape):
                picks = [at + size * (at < 0) for at in indices.reshape(-1).tolist()]
                return self._picked(node, picks, depth)
        raise Undetermined

    def _picked(self, node: Node, picks: list[Dim], depth: int) -> list[Dim]:
        if node.input(0) is self.x:
            return picks
        frames, places = self.of(node.inputs[:1], depth), dims.static(picks)
        if places is None or not all(0 <= at < len(frames) for at in places):
            raise Undetermined
        return [frames[at] for at in places]
