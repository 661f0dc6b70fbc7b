"""Scatters whose indices move along with time, as in the overlap-add of an inverse STFT.

Each frame of the result gathers the few updates that reach it, so nothing is scattered at run time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopwise.graph import Array, Node, Value
from loopwise.graph.types import BOOL
from loopwise.kernel.scalar import identity
from loopwise.ops.operands import rank_of, shape_of
from loopwise.streaming.emitter import static_sizes
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow, streams
from loopwise.streaming.framewise import framewise
from loopwise.streaming.picking import assign, repeating
from loopwise.streaming.timeline import Span, Window, aligned, constant_count
from loopwise.streaming.tracks import Track, first_frames, padded, prefixed, windowed

_COMBINING = {"add": "Add", "mul": "Mul", "min": "Min", "max": "Max"}
_MOST_OVERLAPS = 1 << 10


@streams("ScatterND", "ScatterElements")
def scatter(flow: Flow, node: Node) -> Sequence[Track]:
    if tracks := assign(flow, node) or _overwrite_start(flow, node):
        return tracks
    try:
        return framewise(flow, node)
    except Refusal:
        if (places := _places(flow, node)) is None:
            raise
    return [_overlap(flow, node, *places)]


def _overwrite_start(flow: Flow, node: Node) -> Sequence[Track]:
    """The result, if the scatter writes only to the first frames, as `y[:, 0] = start` does."""
    draft, indices = flow.draft, node.input(1).array
    if indices is None or node.input(0) not in flow.tracks or node.input(2) in flow.tracks:
        return []
    data = flow.plain(node)
    if node.op_type == "ScatterND":
        frames = indices[..., data.axis : data.axis + 1]
    else:
        frames = indices if node.get("axis") % indices.ndim == data.axis else indices[:0]
    count = int(frames.max(initial=-1)) + 1
    if not count or frames.min() < 0 or not draft.catches_up:
        return []
    flow.time.assumptions.add(data.line.length - count)
    (head,) = flow.emit.like(node, [first_frames(draft, data, count), *flow.rest(node)])
    rest = windowed(draft, data, Window(before=-count), data.type, data.line.length - count)
    return [prefixed(draft, head, rest, data.line.length)]


def _places(flow: Flow, node: Node) -> tuple[Array, Array] | None:
    """For each update of chunk 0, with time first: its frame in the result, and its place there.

    None unless each next chunk has the same, one chunk of the result later.
    """
    if not all(x in flow.tracks for x in node.inputs):
        return None
    data, indices, updates = (flow.plain(node, slot) for slot in range(3))
    if indices.axis != updates.axis or indices.line.frames != updates.line.frames:
        return None
    shape = tuple(map(constant_count, updates.shape(updates.line.block(0))))
    grid = [np.moveaxis(each, updates.axis, 0) for each in np.indices(shape, sparse=True)]
    given = node.input(1)
    if node.op_type == "ScatterElements":
        columns = {node.get("axis") % len(shape): given}
    else:
        join, depth = given.producer, shape_of(given)[-1]
        is_joined = join and join.op_type == "Concat" and len(join.inputs) == depth != 1
        parts = [x for x in join.inputs if x] if join and is_joined else [given]
        if len(parts) != depth or any(shape_of(part)[-1] != 1 for part in parts):
            return None
        columns = dict(enumerate(parts))
        grid = grid[:1] * len(parts) + grid[rank_of(given) - 1 :]
    for axis, column in columns.items():
        step = data.line.frames * (axis == data.axis)
        if (pattern := repeating(flow, column, step)) is None:
            return None
        grid[axis] = pattern.reshape(
            *pattern.shape[: len(shape)], *[1] * (len(shape) - pattern.ndim)
        )
    grid, frame = list(np.broadcast_arrays(*grid)), _frame_shape(data)
    frames, grid[data.axis] = grid[data.axis], np.zeros_like(grid[0])
    if data.axis not in columns or any(at.max() >= n for at, n in zip(grid, frame, strict=True)):
        return None
    places = np.ravel_multi_index(grid, frame)
    return frames.reshape(len(frames), -1), places.reshape(len(places), -1)


def _frame_shape(track: Track) -> tuple[int, ...]:
    return tuple(map(constant_count, track.shape(Span(0, 1))))


def _unit(frames: Array, places: Array, step: int) -> tuple[int, int]:
    """The fewest frames of the updates, and of the result, after which the pattern repeats."""
    common = math.gcd(len(frames), step)
    for parts in (n for n in range(common, 1, -1) if common % n == 0):
        stride, burst = len(frames) // parts, step // parts
        is_moved = (frames[stride:] == frames[:-stride] + burst).all()
        if is_moved and (places[stride:] == places[:-stride]).all():
            return stride, burst
    return len(frames), step


def _overlap(flow: Flow, node: Node, frames: Array, places: Array) -> Track:
    emit, data, updates = flow.emit, flow.plain(node), flow.plain(node, 2)
    stride, burst = _unit(frames, places, data.line.frames)
    first, inner = int(frames.min()), math.prod(_frame_shape(data))
    ages, targets = np.divmod((frames - first)[:stride].ravel(), burst)
    targets, earlier = targets * inner + places[:stride].ravel(), int(ages.max())
    # For each element of a burst: where its updates lie in the window, oldest first, or -1.
    sources = (earlier - ages) * ages.size + np.arange(ages.size)
    order = np.lexsort((sources, targets))
    turns = np.arange(order.size) - np.searchsorted(targets[order], targets[order])
    reduction, dtype = node.get("reduction", "none"), data.type.dtype
    if turns.max() >= (_MOST_OVERLAPS if reduction in _COMBINING else 1) or reduction == "mean":
        raise Refusal(f"writes too many updates to one element of {node.input(0)}")
    picks = np.full((turns.max() + 1, burst * inner), -1)
    picks[turns, targets[order]] = sources[order]
    assert dtype is not None
    window = Window((earlier + 1) * stride, stride, earlier * stride, burst, -first)

    def gathered(source: Track, fill: float) -> Track:
        blank = emit.constant(fill, source.type.dtype)

        def compute(new: Value) -> Value:
            count = static_sizes(new)[source.axis] // stride - earlier
            flat = emit.reshape(emit.move_axis(new, source.axis, 0), [math.prod(static_sizes(new))])
            starts, total = np.arange(count)[:, None] * ages.size, None
            for row in picks.reshape(-1, burst, inner):
                layer = emit(
                    "Gather",
                    flat,
                    starts[..., None] + _continued(row, ages.size * (earlier + 1)),
                    axis=0,
                )
                layer = (
                    emit.select(emit.constant(row >= 0), layer, blank) if row.min() < 0 else layer
                )
                total = emit(_COMBINING[reduction], total, layer) if total else layer
            assert total is not None
            rest = np.delete(_frame_shape(data), data.axis).tolist()
            return emit.move_axis(emit.reshape(total, [count * burst, *rest]), 0, data.axis)

        inside = padded(flow.draft, source, blank, True, True)
        return windowed(flow.draft, inside, window, data.type, data.line.length, compute, data.axis)

    news = [gathered(updates, identity(reduction, dtype).value if reduction in _COMBINING else 0)]
    if reduction not in _COMBINING:
        ones = Track(
            updates.type._replace(dtype=BOOL),
            {updates.axis: replace(updates.line, delay=None)},
            lambda span: emit.full(updates.shape(span), 1, BOOL),
        )
        news.append(gathered(ones, 0))

    def read(span: Span) -> Value:
        old, new, *is_written = (track.read(span) for track in (data, *news))
        return (
            emit.select(is_written[0], new, old)
            if is_written
            else emit(_COMBINING[reduction], old, new)
        )

    line = aligned([news[0].line, *(track.line for track in (data, *news[1:]))])
    return Track(data.type, {data.axis: replace(line, uniform=False)}, read, [data, *news])


def _continued(row: Array, size: int) -> Array:
    """`row` with each -1 replaced: if it can be, so that the indices lie on a line."""
    flat = row.ravel()
    (real,) = np.nonzero(flat >= 0)
    line = np.arange(flat.size) - real[0] + flat[real[0]]
    fits = (line[real] == flat[real]).all() and line[0] >= 0 and line[-1] < size
    return (line if fits else np.maximum(flat, 0)).reshape(row.shape)
