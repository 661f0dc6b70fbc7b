"""When each buffer of a finished program is live."""

from collections.abc import Mapping, Sequence

import numpy as np

from loopwise.graph import Symbol
from loopwise.kernel.program import Command, Kernel, Loop, Program, flatten
from loopwise.kernel.tensors import Buffer, Role
from loopwise.schedule.memory.arena import buffers_of, padded_bytes
from loopwise.tools.explain.records import Allocation
from loopwise.tools.explain.work import size_at


def allocations(
    program: Program,
    commands: Sequence[Command],
    positions: Mapping[Kernel, int],
    sizes: Mapping[Symbol, int],
) -> list[Allocation]:
    """The kernels of a short loop share a position, so buffers that take turns there overlap."""
    order = list(flatten(commands))
    spans: dict[Buffer, list[int]] = {}
    times, now = [], 0
    for at, command in enumerate(order):
        now = positions[command] if isinstance(command, Kernel) else now
        times.append(now)
        for buffer in buffers_of(command):
            if buffer.role is Role.SCRATCH:
                spans.setdefault(buffer, [at, at])[1] = at
    for start, loop in reversed(list(enumerate(order))):
        if isinstance(loop, Loop) and (body := list(flatten(loop.body))):
            end = start + len(body)
            times[start] = times[start + 1]
            for buffer in {each for command in body for each in buffers_of(command)} & spans.keys():
                first, last = spans[buffer]
                if first < start or last > end:  # It outlives one trip.
                    spans[buffer] = [min(first, start), max(last, end)]
    return [
        Allocation(
            buffer.origin,
            size_at(program.offsets[buffer], sizes),
            size_at(padded_bytes(buffer), sizes),
            times[first],
            times[last],
        )
        for buffer, (first, last) in spans.items()
    ]


def live_bytes(blocks: Sequence[Allocation], positions: int) -> list[int]:
    """Bytes that several buffers hold, as in an in-place kernel, count once."""
    live, top = np.zeros((2, max(positions, 1)), np.int64)
    for block in sorted(blocks, key=lambda block: block.offset):
        span, end = slice(block.first, block.last + 1), block.offset + block.bytes
        live[span] += np.maximum(end - np.maximum(top[span], block.offset), 0)
        top[span] = np.maximum(top[span], end)
    return [int(each) for each in live[:positions]]
