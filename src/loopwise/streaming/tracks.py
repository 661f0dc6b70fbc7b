"""Values on the time path, as things from which any span of frames can be read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeAlias

from loopwise.graph import Dim, Shape, TensorType, Value, dims
from loopwise.streaming.draft import Draft
from loopwise.streaming.emitter import sizes, static_sizes
from loopwise.streaming.timeline import (
    Span,
    Timeline,
    Window,
    at_first,
    constant_count,
    counted_from_the_end,
)

# What stands in for the frames of a span that lie beyond an end. It broadcasts against them.
Fill: TypeAlias = Callable[[Span], Value]


class Track:
    """`read` takes one span for each time axis, and writes the nodes that give those frames.

    A stored track reads from a history. Any other computes what is asked of it, each time.
    Attention scores have two time axes, and are never stored.
    """

    def __init__(
        self,
        like: TensorType,
        lines: Mapping[int, Timeline],
        read: Callable[..., Value],
        sources: Sequence["Track"] = (),
        *,
        is_view: bool = False,
    ) -> None:
        self.type = like
        self.lines = dict(sorted(lines.items()))
        self.read: Callable[..., Value] = lru_cache(2)(read)
        self.depth: int = max((source.depth + 1 for source in sources), default=0)
        self.is_view = is_view  # Reading a frame again costs no arithmetic.
        self.is_stored = False
        self.sources = sources
        self.starts_silent = False  # Frames before the first are zeros.

    @property
    def axis(self) -> int:
        (axis,) = self.lines
        return axis

    @property
    def line(self) -> Timeline:
        return self.lines[self.axis]

    def shape(self, *spans: Span) -> Shape:
        pairs = zip(self.lines.items(), spans, strict=True)
        timed = {axis: span.size * line.outer for (axis, line), span in pairs}
        return tuple(timed.get(axis, dim) for axis, dim in enumerate(self.type.shape or ()))

    @property
    def width(self) -> int:
        """The elements that one chunk adds, if there is one time axis."""
        return at_first(dims.product(self.shape(*(each.block(0) for each in self.lines.values()))))


def stored(draft: Draft, block: Value, axis: int, line: Timeline, early: Value | None) -> Track:
    """The track whose new frames are `block`. `early` has those of `Draft.opening`, if any.

    With a negative delay, they start with a head that comes before all blocks.
    """
    emit, delay = draft.emit, line.delay or 0
    own = replace(line, length=line.length + min(delay, 0), delay=max(delay, 0), ready=0)
    opened = None  # All the blocks up to that of chunk `first`.

    def read(span: Span) -> Value:
        offset = span.start + max(delay, 0)
        if span.opening and opened:
            assert dims.at_most(offset + span.size, sizes(opened)[axis])
            return emit.window(opened, axis, offset, span.size)
        if draft.before in dims.symbols(offset):
            return emit.window(cache(), axis, offset + draft.before * line.frames, span.size)
        if dims.at_most(0, offset):
            return emit.take(block, axis, offset, span.size)
        frames = constant_count(-offset)
        window = emit.add("History", [opened, block], {"axis": axis, "frames": frames}, 2)[0]
        return emit.take(window, axis, 0, span.size)

    def cache() -> Value:
        """All the blocks so far."""
        whole = draft.from_the_start(line, draft.block(line, 0))
        operands = [opened, block, emit.scalar(draft.before * line.frames)]
        return emit.add("Append", operands, {"axis": axis, "frames": whole.size}, 2)[0]

    if draft.first:
        count = (draft.first + 1) * line.frames
        opened = emit.take(early, axis, max(-delay, 0), count) if early else None
        opened = opened or read(Span(line.frames - delay - count, count))
    track = Track(block.type, {axis: own}, read)
    track.starts_silent = delay <= 0
    if early and delay < 0:
        track = prefixed(draft, held(draft, emit.take(early, axis, 0, -delay)), track, line.length)
        track.is_view = False
    track.is_stored = True
    return track


def held(draft: Draft, value: Value) -> Value:
    """`value` as it is in chunk `first`."""
    seen, pending = {value}, [value]
    while pending and (pending[-1].producer or pending[-1].weights):
        producer = pending.pop().producer
        fresh = {v for v in producer.inputs if v} - seen if producer else set()
        seen |= fresh
        pending += fresh
    if not pending:
        return value
    carry = draft.carry(value.name, value.dtype, sizes(value))
    carry.next = draft.at_opening(value, carry.now)
    return carry.next


def first_frames(draft: Draft, source: Track, count: int) -> Value:
    """The first frames, as a value with no time axis. The stream opens once they have come."""
    _require_ends(draft, source)
    span = Span(0, count, opening=True)
    if source.line.delay is None:
        return source.read(span)
    draft.awaited = max(draft.awaited, source.line.mirrored(count - 1).ready)
    if draft.awaited > draft.first:  # This draft will be written again.
        return Value("", source.type.dtype, source.shape(span))
    return held(draft, source.read(span))


def keep(draft: Draft, track: Track) -> Track:
    """Compute each frame once, as early as it can be, and read it from a history after that."""

    def store(plain: Track) -> Track:
        delay = draft.due(plain.line)
        opening = draft.opening(plain.line, delay)
        early = plain.read(opening) if opening.size else None
        block = plain.read(draft.block(plain.line, delay))
        return stored(draft, block, plain.axis, replace(plain.line, delay=delay), early)

    return track if track.is_stored else unfolded(draft, track, store)


def cached_late(draft: Draft, view: Track) -> Track:
    """A view that keeps its own frames for unlimited attention, unless its source's take less."""
    narrowest, pending = view.width, list(view.sources)
    while pending:
        narrowest = min(narrowest, (source := pending.pop()).width)
        pending += source.sources if source.is_view and len(source.sources) == 1 else ()
    if view.width > narrowest or view.line.delay is None:
        return view
    own = lru_cache(1)(lambda: keep(draft, view))

    def read(span: Span) -> Value:
        return (own() if draft.before in dims.symbols(span.start) else view).read(span)

    return Track(view.type, view.lines, read, view.sources, is_view=True)


def unfolded(draft: Draft, track: Track, change: Callable[[Track], Track]) -> Track:
    """Apply `change` to the track with time on an axis of its own."""
    axis, outer, shape = track.axis, track.line.outer, track.type.shape or ()
    if outer == 1:
        return change(track)
    like = TensorType(track.type.dtype, (*shape[:axis], outer, 0, *shape[axis + 1 :]))
    plain: Track = Track(
        like,
        {axis + 1: replace(track.line, outer=1)},
        lambda span: draft.emit.reshape(track.read(span), plain.shape(span)),
        [track],
    )
    changed = change(plain)
    result = Track(
        track.type,
        {axis: replace(changed.line, outer=outer)},
        lambda span: draft.emit.reshape(changed.read(span), track.shape(span)),
        [changed],
    )
    result.is_stored = changed.is_stored
    return result


def read_window(draft: Draft, source: Track, window: Window, span: Span) -> tuple[Value, int]:
    """As `Window.sources`, but the frames themselves. Those that `span` does not need are zeros."""
    inputs, skipped = window.sources(span)
    frames = source.read(inputs.between(inputs.start, window.stop_for(span.stop - 1)))
    if sizes(frames) == source.shape(inputs):
        return frames, skipped
    return draft.emit.window(frames, source.axis, 0, inputs.size), skipped


def windowed(
    draft: Draft,
    source: Track,
    window: Window,
    like: TensorType,
    length: Dim,
    compute: Callable[[Value], Value] | None = None,
    axis: int | None = None,
) -> Track:
    """The track that `compute` makes of `source`, whole bursts at a time. Without it, a shift."""
    axis = source.axis if axis is None else axis

    def read(span: Span) -> Value:
        frames, skipped = read_window(draft, source, window, span)
        return draft.emit.take(compute(frames) if compute else frames, axis, skipped, span.size)

    line = window.follow(source.line, length)
    return Track(like, {axis: line}, read, [source], is_view=compute is None)


def _require_ends(draft: Draft, source: Track) -> None:
    draft.require_ends()
    if source.line.origin != 0:
        raise counted_from_the_end()


def filled(draft: Draft, source: Track, before: Fill | None, after: Fill | None) -> Track:
    """`source` with something definite before its first frame, after its last, or both."""
    if before is None and after is None:
        return source
    _require_ends(draft, source)
    emit, axis = draft.emit, source.axis
    line = replace(draft.certain(source.line) if after else source.line, uniform=False)

    def read(span: Span) -> Value:
        if before and span.opening and dims.at_most(span.stop, 0):
            return emit("Expand", before(span), emit.sizes(source.shape(span)))
        frames, start = source.read(span), None
        if before and not dims.at_most(0, draft.number_of(line, span)):
            lead = before(span)
            if not (source.starts_silent and is_zero(lead)):
                start = draft.start_in(line, span)
            if start and after is not before:
                frames, start = emit("Edge", frames, start, None, lead, axis=axis), None
        if after:
            frames = emit("Edge", frames, start, draft.stop_in(line, span), after(span), axis=axis)
        return frames

    return Track(source.type, {axis: line}, read, [source], is_view=True)


def is_zero(value: Value) -> bool:
    return value.array is not None and not any(value.array.tobytes())


def padded(draft: Draft, source: Track, fill: Value | float, before: bool, after: bool) -> Track:
    value = fill if isinstance(fill, Value) else draft.emit.constant(fill, source.type.dtype)

    def constant(_: Span) -> Value:
        return value

    return filled(draft, source, constant if before else None, constant if after else None)


def guarded(draft: Draft, source: Track, fill: float) -> Track:
    """`source` with `fill` beyond its ends, for operators that would fail on what lies there."""
    return unfolded(draft, source, lambda plain: padded(draft, plain, fill, True, True))


def mirrored(draft: Draft, source: Track, mode: str, before: int, after: int) -> Track:
    """`source` continued at its ends by its own frames, as the modes "edge" and "reflect" do."""
    if before <= 0 and after <= 0:
        return source
    _require_ends(draft, source)
    reflects = mode == "reflect"
    ahead = None if before <= 0 else before * reflects
    line = replace(draft.certain(source.line) if after > 0 else source.line, uniform=False)
    line = line if ahead is None else line.mirrored(ahead)
    draft.settled = max(draft.settled, line.ready)  # A longer run would not reach what it copies.

    def read(span: Span) -> Value:
        wide = line.mirror_sources(span, ahead, max(after, 0) * (1 + reflects), draft.first)
        start = draft.start_in(line, wide) if before > 0 else None
        stop = draft.stop_in(line, wide) if after > 0 else None
        frames = draft.emit("Edge", source.read(wide), start, stop, axis=source.axis, mode=mode)
        return draft.emit.take(frames, source.axis, span.start - wide.start, span.size)

    return Track(source.type, {source.axis: line}, read, [source], is_view=True)


def look_up(draft: Draft, table: Value, axis: int, positions: Value) -> Value:
    """Frames of a value with no time axis. Positions outside it give any of them."""
    inside = draft.emit.clamp(positions, 0, constant_count(sizes(table)[axis]) - 1)
    return draft.emit("Gather", table, inside, axis=axis)


def prefixed(draft: Draft, head: Value, source: Track, length: Dim) -> Track:
    """The frames of `head`, then those of `source`."""
    count = static_sizes(head)[source.axis]

    def fill(span: Span) -> Value:
        # Later chunks read only later frames, so a long head need not be kept whole.
        unread = min(max(at_first(span.start) + count, 0), count - 1) if head.weights else 0
        inside = span.between(span.start + count - unread, span.stop + count - unread)
        rest = draft.emit.take(head, source.axis, unread, count - unread)
        return look_up(draft, rest, source.axis, draft.positions(source.line, inside))

    joined = filled(draft, source, fill, None)
    return windowed(draft, joined, Window(before=count), source.type, length)


def suffixed(draft: Draft, source: Track, tail: Value, length: Dim) -> Track:
    """The frames of `source`, then those of `tail`."""

    def fill(span: Span) -> Value:
        positions = draft.positions(source.line, span)
        beyond = draft.emit("Sub", positions, draft.size(source.line.length))
        return look_up(draft, tail, source.axis, beyond)

    return windowed(draft, filled(draft, source, None, fill), Window(), source.type, length)
