"""Gives scratch buffers offsets in one arena, and constants offsets in one block of weights."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate, cycle, islice
from typing import TypeAlias

from loopwise.graph import Dim, dims
from loopwise.kernel.program import Branch, Command, Kernel, flatten
from loopwise.kernel.tensors import Access, Buffer, Role
from loopwise.runtime.weights import table_name
from loopwise.schedule.estimates import Estimate
from loopwise.targets.target import ALIGNMENT

Spans: TypeAlias = dict[Buffer, tuple[int, int]]  # The first and last step of each buffer's life.

# Limits on the search for a tighter packing. Beyond them, one sweep in order of time must do.
_MOST_SEARCHED = 1000
_SEARCH_WORK = 100_000
_MOST_ROUNDS = 40
_GOOD_ENOUGH = 1.01
_ALIKE = 0.8  # A buffer is about as large as another down to this share.


def buffers_of(command: Command) -> list[Buffer]:
    """The buffers that the command itself touches, without the commands nested in it."""
    if isinstance(command, Kernel):
        return [access.buffer for access in command.accesses if isinstance(access, Access)]
    return [command.condition] if isinstance(command, Branch) else []


def padded_bytes(buffer: Buffer) -> Dim:
    return dims.ceil_div(buffer.nbytes, ALIGNMENT) * ALIGNMENT


def _fixed_bytes(buffer: Buffer) -> int:
    """The padded bytes of a buffer whose size is known, or else the fewest."""
    return int(dims.bounds(padded_bytes(buffer))[0])


def _events(spans: Spans) -> Iterator[tuple[bool, Buffer]]:
    """Whether a buffer begins or ends, in order of time."""
    events: defaultdict[int, list[tuple[bool, Buffer]]] = defaultdict(list)
    for buffer, (first, last) in spans.items():
        events[2 * first].append((True, buffer))
        events[2 * last + 1].append((False, buffer))
    return (event for step in sorted(events) for event in events[step])


def most_live_bytes(spans: Spans, estimate: Estimate) -> int:
    changes = (estimate(padded_bytes(b)) * (1 if begins else -1) for begins, b in _events(spans))
    return max(accumulate(changes), default=0)


def pack_arena(spans: Spans, estimate: Estimate) -> tuple[dict[Buffer, Dim], Dim]:
    """Offsets, and the size of the arena. Buffers of run-time size come after the others."""
    heap, open_spans = _Heap(), {b: s for b, s in spans.items() if not isinstance(b.nbytes, int)}
    for begins, buffer in _events({b: s for b, s in spans.items() if b not in open_spans}):
        heap.take(buffer) if begins else heap.release(buffer)
    fixed, size = heap.offsets, heap.size
    if len(fixed) <= _MOST_SEARCHED:
        fixed, size = _tightened({buffer: spans[buffer] for buffer in fixed}, fixed, size, estimate)
    offsets: dict[Buffer, Dim] = dict(fixed)
    end: Dim = size
    for slot in _slots(open_spans, estimate):
        offsets |= dict.fromkeys(slot, end)
        end += reduce(dims.maximum, dict.fromkeys(map(padded_bytes, slot)))
    return offsets, end


def _size_classes(spans: Spans, estimate: Estimate) -> dict[Buffer, float]:
    """Sizes rounded up so that near ones are equal. Those pack best in order of time."""
    classes: dict[Buffer, float] = {}
    largest = math.inf
    for buffer in sorted(spans, key=lambda each: -estimate(each.nbytes)):
        if (size := estimate(buffer.nbytes)) < _ALIKE * largest:
            largest = size
        classes[buffer] = largest
    return classes


def _slots(spans: Spans, estimate: Estimate) -> list[list[Buffer]]:
    """Groups of buffers whose lives do not overlap. The largest choose first."""
    classes = _size_classes(spans, estimate)
    slots: list[list[Buffer]] = []  # Each in order of time.
    for buffer in sorted(spans, key=lambda each: (-classes[each], spans[each])):
        first, last = span = spans[buffer]
        for slot in slots:
            at = bisect.bisect(slot, span, key=spans.__getitem__)
            neighbours = (spans[each] for each in slot[max(at - 1, 0) : at + 1])
            if all(end < first or last < start for start, end in neighbours):
                slot.insert(at, buffer)
                break
        else:
            slots.append([buffer])
    return slots


def _tightened(
    spans: Spans, offsets: dict[Buffer, int], size: int, estimate: Estimate
) -> tuple[dict[Buffer, int], int]:
    """Place buffers as low as they fit: the largest first, or those of the busiest steps first.

    What sticks out above the live bytes goes earlier in the next round.
    """
    least = most_live_bytes(spans, estimate)
    if size == least:
        return offsets, size
    sizes = {buffer: estimate(padded_bytes(buffer)) for buffer in spans}
    neighbours: dict[Buffer, list[Buffer]] = {}
    busiest: dict[Buffer, float] = {}
    live: dict[Buffer, None] = {}
    for begins, buffer in _events(spans):
        if not begins:
            del live[buffer]
            continue
        neighbours[buffer], busiest[buffer] = list(live), 0
        for other in live:
            neighbours[other].append(buffer)
        live[buffer] = None
        total = sum(sizes[each] for each in live)
        busiest.update((each, max(busiest[each], total)) for each in live)
    rounds = _SEARCH_WORK // (len(spans) + sum(map(len, neighbours.values())))
    urgencies = [{buffer: float(each) for buffer, each in sizes.items()}, busiest]
    for urgency in islice(cycle(urgencies), min(max(rounds, 1), _MOST_ROUNDS)):
        placed: dict[Buffer, int] = {}
        for buffer in sorted(spans, key=urgency.__getitem__, reverse=True):
            taken = sorted((placed[b], sizes[b]) for b in neighbours[buffer] if b in placed)
            placed[buffer] = _lowest_gap(taken, sizes[buffer])
            if placed[buffer] + sizes[buffer] > least * _GOOD_ENOUGH:
                urgency[buffer] *= 1.5
        if (end := max(start + sizes[buffer] for buffer, start in placed.items())) < size:
            offsets, size = placed, end
        if size <= least * _GOOD_ENOUGH:
            break
    return offsets, size


def _lowest_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for low, length in taken:
        if start + size <= low:
            break
        start = max(start, low + length)
    return start


class _Heap:
    """Best fit, with neighbouring holes joined."""

    def __init__(self) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        self.holes: list[tuple[int, int]] = []  # Start and end, in order.

    def take(self, buffer: Buffer) -> None:
        size = _fixed_bytes(buffer)
        fitting = [hole for hole in self.holes if hole[1] - hole[0] >= size]
        at_end = [hole for hole in self.holes[-1:] if hole[1] == self.size]
        start = self.size
        if fitting or at_end:
            start, end = hole = min(fitting or at_end, key=lambda hole: hole[1] - hole[0])
            index = self.holes.index(hole)
            self.holes[index : index + 1] = [(start + size, end)] if start + size < end else []
        self.offsets[buffer] = start
        self.size = max(self.size, start + size)

    def release(self, buffer: Buffer) -> None:
        start = self.offsets[buffer]
        end = start + _fixed_bytes(buffer)
        if start == end:
            return
        low = high = bisect.bisect(self.holes, (start, end))
        if low and self.holes[low - 1][1] == start:
            low, start = low - 1, self.holes[low - 1][0]
        if high < len(self.holes) and self.holes[high][0] == end:
            high, end = high + 1, self.holes[high][1]
        self.holes[low:high] = [(start, end)]


def _in_order_of_use(commands: Sequence[Command]) -> Iterable[Buffer]:
    return dict.fromkeys(buffer for command in flatten(commands) for buffer in buffers_of(command))


def plan_state(
    commands: Sequence[Command], inputs: Sequence[Buffer], last: Collection[str]
) -> tuple[dict[Buffer, Dim], list[int], int]:
    """The offsets of the states, those of a copy of `inputs` and its end, and the block's size.

    Its first cache line is for the control words. The states with these origins come `last`.
    """
    states = [buffer for buffer in _in_order_of_use(commands) if buffer.role is Role.STATE]
    first, later = ([b for b in states if (b.origin in last) == is_last] for is_last in (0, 1))
    starts = [*accumulate(map(_fixed_bytes, [*first, *inputs, *later]), initial=ALIGNMENT)]
    staged = starts[len(first) : len(first) + len(inputs) + 1]
    places = [*starts[: len(first)], *starts[len(first) + len(inputs) : -1]]
    return dict(zip([*first, *later], places, strict=True)), staged, starts[-1]


def plan_weights(commands: Sequence[Command]) -> tuple[dict[Buffer, Dim], int]:
    """Offsets in order of first use, and the size of the block. Equal tables are stored once."""
    offsets: dict[Buffer, Dim] = {}
    stored: dict[str, int] = {}
    size = 0
    for buffer in _in_order_of_use(commands):
        if buffer.data is not None:
            if (name := table_name(buffer.data)) not in stored:
                stored[name] = size
                size += buffer.data.nbytes + -buffer.data.nbytes % ALIGNMENT
            offsets[buffer] = stored[name]
    return offsets, size
