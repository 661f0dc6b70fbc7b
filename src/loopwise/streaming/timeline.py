"""The arithmetic of frames, delays and windows. Nothing here knows of operators.

Every value on the time path is a sequence of frames, numbered from 0 as in the offline model. A
chunk adds the same number of frames to it each time, so chunk `k` is chunk 0 moved along by
`k * frames`, and all ranges are stated for chunk 0. That is the loop: no unrolling has to find it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from loopwise.graph import Dim, dims
from loopwise.streaming.errors import Refusal


class Span(NamedTuple):
    """In chunk `k`, the `size` frames from `k * frames + start` on.

    In a stream with a capacity, they may depend on `k` and on how many chunks run at once.
    """

    start: Dim
    size: Dim
    opening: bool = False  # Only `Draft.first` will use the result, and `k` is taken as 0.

    @property
    def stop(self) -> Dim:
        return self.start + self.size

    def between(self, start: Dim, stop: Dim) -> "Span":
        return Span(start, stop - start, self.opening)


def at_first(dim: Dim) -> int:
    """The value of an edge of a span, when chunk 0 runs alone."""
    return int(dims.evaluate(dim, dict.fromkeys(dims.symbols(dim), 0)))


def constant_count(dim: Dim) -> int:
    if not isinstance(dim, int):
        raise Refusal("needs a number of frames that is the same in every chunk")
    return dim


@dataclass(frozen=True, slots=True)
class Timeline:
    """When the frames of one axis can be had. Those outside `0 .. length` hold anything."""

    frames: int  # Added by each chunk.
    length: Dim  # In all, given the length of the input.
    # After chunk `k`, the frames below `(k + 1) * frames - delay` are known. Padding at the start
    # makes it negative. None: all are known at any time, as positions are.
    delay: int | None
    ready: int = 0  # Reads are wrong before this chunk: a mirrored start needs later frames.
    outer: int = 1  # The axis holds this many sequences one after another, as [batch * time] does.
    uniform: bool = False  # All frames are the same.
    # What frame 0 stands for, if that moves with the length, as in a window of relative positions.
    # Such frames are read by what they stand for, in opening spans.
    origin: Dim = 0

    @property
    def due(self) -> int:
        """The least delay at which no real frame is computed before chunk `ready`."""
        delay = self.delay or 0
        return max(delay, self.ready * self.frames) if self.ready else delay

    def block(self, delay: int, chunks: Dim = 1) -> Span:
        """The frames that are new in so many chunks."""
        return Span(-delay, self.frames * chunks)

    def at_least(self, delay: int) -> "Timeline":
        return replace(self, delay=delay if self.delay is None else max(self.delay, delay))

    def first_chunk_from(self, span: Span) -> int:
        """The first chunk in which `span` lies wholly after the start."""
        return max(-(at_first(span.start) // self.frames), 0)

    def mirrored(self, reach: int) -> "Timeline":
        """The timeline once the padding at the start copies frames up to number `reach`."""
        chunk = 0 if self.delay is None else (reach + self.delay) // self.frames
        return replace(self, ready=max(self.ready, chunk))

    def mirror_sources(self, span: Span, ahead: int | None, behind: int, first: int) -> Span:
        """`span` and what its padding may copy: up to frame `ahead`, and from `behind` back.

        An opening span is read in chunk `first`.
        """
        stop, waits = span.stop, max(self.ready - first * span.opening, 0)
        if ahead is not None:
            stop = dims.maximum(stop, ahead + 1 - waits * self.frames)
        return span.between(span.start - behind, stop)


def counted_from_the_end() -> Refusal:
    return Refusal(
        "works on positions that are counted from the end of the input",
        "Count them from the start, or use them only as distances in attention",
    )


def aligned(lines: Sequence[Timeline]) -> Timeline:
    """The timeline of a result that needs the same frame of each of `lines`."""
    varying = [line for line in lines if not line.uniform] or lines
    if len({(line.frames, line.outer, line.origin) for line in varying}) > 1:
        raise Refusal(
            "combines values whose frames do not line up in time",
            "Give time an axis of its own in both",
        )
    delays = [line.delay for line in varying if line.delay is not None]
    ready = max(line.ready for line in varying)
    return replace(varying[0], delay=max(delays, default=None), ready=ready)


class Window(NamedTuple):
    """Which input frames an output frame needs.

    Outputs come in bursts. Frame `o` is in burst `(o + crop) // burst`, and burst `j` reads the
    `reach` inputs from `j * stride - before` on.
    """

    reach: int = 1
    stride: int = 1
    before: int = 0
    burst: int = 1
    crop: int = 0
    needs: Sequence[int] = ()  # If not all: for each frame of a burst, how many of them it needs.

    def _locate(self, frame: Dim) -> tuple[Dim, int]:
        """The burst of an output, and its place there."""
        return (frame + self.crop) // self.burst, constant_count((frame + self.crop) % self.burst)

    def stop_for(self, frame: Dim) -> Dim:
        """Where the inputs that an output needs end."""
        burst, place = self._locate(frame)
        return burst * self.stride - self.before + (self.needs[place] if self.needs else self.reach)

    def follow(self, source: Timeline, length: Dim) -> Timeline:
        """The timeline of the result, with the least delay that its source allows."""
        if source.frames % self.stride:
            raise Refusal(
                f"steps by {self.stride} frames, but a chunk brings it {source.frames}",
                f"Make the chunk {self.stride} times as long",
            )
        if source.origin != 0 and (self.reach, self.stride, self.burst) != (1, 1, 1):
            raise counted_from_the_end()
        frames = source.frames // self.stride * self.burst
        delay = None
        if source.delay is not None:
            bursts = (source.frames - source.delay + self.before - self.reach) // self.stride + 1
            delay = frames - (bursts * self.burst - self.crop)
            while at_first(self.stop_for(frames - delay)) <= source.frames - source.delay:
                delay -= 1
        return Timeline(frames, length, delay, source.ready, source.outer, origin=source.origin)

    def sources(self, span: Span) -> tuple[Span, int]:
        """The inputs of the bursts that cover `span`, and where in those bursts it starts."""
        (first, skipped), (last, _) = self._locate(span.start), self._locate(span.stop - 1)
        start, final = (burst * self.stride - self.before for burst in (first, last))
        return span.between(start, final + self.reach), skipped


class Band(NamedTuple):
    """Which keys a query sees: the lowest and highest, for each query of chunk 0."""

    lowest: Sequence[int]
    highest: Sequence[int]
    keys: int  # Added by each chunk.
    burst: int = 1  # The most that come into sight from one query to the next.
    is_unlimited: bool = False  # Queries may see any earlier key too.

    def sources(self, queries: Span) -> Span:
        period, start, stop = len(self.lowest), at_first(queries.start), at_first(queries.stop)
        is_fixed = isinstance(queries.size, int)
        # A span that may be longer has a whole period at each end, as far as can be told.
        firsts = range(start, min(start + period, stop) if is_fixed else start + period)
        lasts = range(max(stop - period, start) if is_fixed else stop - period, stop)
        first = min(at // period * self.keys + self.lowest[at % period] for at in firsts)
        last = max(at // period * self.keys + self.highest[at % period] for at in lasts)
        return queries.between(
            first + (queries.start - start) // period * self.keys,
            last + 1 + (queries.stop - stop) // period * self.keys,
        )

    def follow(self, queries: Timeline, keys: Timeline) -> Timeline:
        """Holds the queries back until the last key that they see has come."""
        known = keys.frames - (keys.delay or 0)
        waiting = min(
            at + -((highest - known) // self.keys) * queries.frames
            for at, highest in enumerate(self.highest)
        )
        line = queries.at_least(queries.frames - waiting)
        return replace(line, ready=max(queries.ready, keys.ready), uniform=False)
