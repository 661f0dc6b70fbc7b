"""Gives scratch buffers offsets in one arena, and constants offsets in one block of weights."""

import bisect
import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from loopwise.graph import Dim, dims
from loopwise.kernel.program import Branch, Command, Kernel, Loop, blocks, flatten
from loopwise.kernel.scalar import walk
from loopwise.kernel.target import ALIGNMENT
from loopwise.kernel.tensors import Access, Buffer, Role
from loopwise.schedule.estimates import Estimate


def buffers_of(command: Command) -> list[Buffer]:
    """Those that the command itself touches, without the commands nested in it."""
    if isinstance(command, Kernel):
        return [node.buffer for node in walk(command.roots) if isinstance(node, Access)]
    return [command.condition] if isinstance(command, Branch) else []


def _padded(buffer: Buffer) -> Dim:
    return dims.ceil_div(buffer.nbytes, ALIGNMENT) * ALIGNMENT


def lifetimes(commands: Sequence[Command]) -> dict[Buffer, tuple[int, int]]:
    """The first and last step at which each scratch buffer holds something of use."""
    spans: dict[Buffer, tuple[int, int]] = {}
    loops: list[tuple[int, int, set[Buffer]]] = []

    def visit(block: Sequence[Command], step: int, touched: set[Buffer]) -> int:
        for command in block:
            step += 1
            for buffer in buffers_of(command):
                if buffer.role is Role.SCRATCH:
                    spans[buffer] = (spans.get(buffer, (step,))[0], step)
                    touched.add(buffer)
            if isinstance(command, Loop | Branch):
                start, inner = step, set[Buffer]()
                for nested in blocks(command):
                    step = visit(nested, step, inner)
                touched |= inner
                if isinstance(command, Loop):
                    loops.append((start, step, inner))
        return step

    visit(commands, 0, set())
    for start, end, inner in loops:
        for buffer in inner:
            first, last = spans[buffer]
            if first < start or last > end:  # It outlives one trip, so it needs all of them.
                spans[buffer] = (min(first, start), max(last, end))
    return spans


def plan_arena(commands: Sequence[Command], estimate: Estimate) -> tuple[dict[Buffer, Dim], Dim]:
    """Offsets, and the size of the arena. Buffers of run-time size come after the others."""
    events: defaultdict[int, list[tuple[bool, Buffer]]] = defaultdict(list)
    for buffer, (first, last) in lifetimes(commands).items():
        events[2 * first].append((True, buffer))
        events[2 * last + 1].append((False, buffer))
    heap, slots = _Heap(), _Slots(estimate)
    for step in sorted(events):
        for begins, buffer in events[step]:
            pool = heap if isinstance(buffer.nbytes, int) else slots
            pool.take(buffer) if begins else pool.release(buffer)
    offsets: dict[Buffer, Dim] = dict(heap.offsets)
    starts: list[Dim] = [heap.size]
    for size in slots.sizes:
        starts.append(starts[-1] + size)
    offsets.update((buffer, starts[slot]) for buffer, slot in slots.slot_of.items())
    return offsets, starts[-1]


class _Heap:
    """Best fit, with neighbouring holes joined."""

    def __init__(self) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        self.holes: list[tuple[int, int]] = []  # Start and end, in order.

    def take(self, buffer: Buffer) -> None:
        size = int(dims.bounds(_padded(buffer))[0])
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
        end = start + int(dims.bounds(_padded(buffer))[0])
        if start == end:
            return
        low = high = bisect.bisect(self.holes, (start, end))
        if low and self.holes[low - 1][1] == start:
            low, start = low - 1, self.holes[low - 1][0]
        if high < len(self.holes) and self.holes[high][0] == end:
            high, end = high + 1, self.holes[high][1]
        self.holes[low:high] = [(start, end)]


class _Slots:
    """Each slot holds one buffer at a time, and is as large as the largest of them."""

    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate
        self.sizes: list[Dim] = []
        self.slot_of: dict[Buffer, int] = {}
        self.members: list[set[Dim]] = []
        self.free: list[int] = []

    def take(self, buffer: Buffer) -> None:
        size = _padded(buffer)
        if not self.free:
            self.free.append(len(self.sizes))
            self.sizes.append(size)
            self.members.append({size})
        slot = min(self.free, key=lambda slot: abs(self.estimate(self.sizes[slot] - size)))
        self.free.remove(slot)
        self.slot_of[buffer] = slot
        if size not in self.members[slot]:
            self.members[slot].add(size)
            self.sizes[slot] = dims.maximum(self.sizes[slot], size)

    def release(self, buffer: Buffer) -> None:
        self.free.append(self.slot_of[buffer])


def plan_state(commands: Sequence[Command]) -> tuple[dict[Buffer, Dim], int]:
    """Offsets, and the size of the block. Its first cache line is for the control words."""
    offsets: dict[Buffer, Dim] = {}
    size = ALIGNMENT
    for command in flatten(commands):
        for buffer in buffers_of(command):
            if buffer.role is Role.STATE and buffer not in offsets:
                offsets[buffer] = size
                size += int(dims.bounds(_padded(buffer))[0])
    return offsets, size


def plan_weights(commands: Sequence[Command]) -> tuple[dict[Buffer, Dim], int]:
    """Offsets in order of first use, and the size of the block. Equal tables are stored once."""
    offsets: dict[Buffer, Dim] = {}
    stored: dict[bytes, int] = {}
    size = 0
    for command in flatten(commands):
        for buffer in buffers_of(command):
            if buffer.data is not None and buffer not in offsets:
                data = np.ascontiguousarray(buffer.data).reshape(-1).view(np.uint8)
                digest = hashlib.sha256(data.data).digest()
                if digest not in stored:
                    stored[digest] = size
                    size += data.size + -data.size % ALIGNMENT
                offsets[buffer] = stored[digest]
    return offsets, size
