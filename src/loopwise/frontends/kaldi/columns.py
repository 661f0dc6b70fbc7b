"""Kaldi's matrices as blocks of columns, which are joined only where a component needs it."""

from collections.abc import Sequence
from itertools import groupby
from typing import TypeAlias

import numpy as np

from loopwise.graph import Value
from loopwise.ops.emitter import Emitter
from loopwise.ops.operands import shape_of

# Each block is [frames, n], or [1, n] if it is the same at all times.
Columns: TypeAlias = list[Value]


def width(blocks: Sequence[Value]) -> int:
    return sum(size for block in blocks if isinstance(size := shape_of(block)[1], int))


def is_timeless(block: Value) -> bool:
    return shape_of(block)[0] == 1


def by_timing(blocks: Columns) -> list[Columns]:
    """Runs of neighbours that can be joined without being repeated over time."""
    return [list(run) for _, run in groupby(blocks, is_timeless)]


def filled(number: float, dim: int) -> Value:
    return Value.constant(np.full((1, dim), number, np.float32))


def scaled(emit: Emitter, blocks: Columns, scale: float) -> Columns:
    return blocks if scale == 1 else [emit("Mul", block, float(scale)) for block in blocks]


def columns(emit: Emitter, blocks: Columns, start: int, count: int) -> Columns:
    chosen = []
    for block in blocks:
        size = width([block])
        low, high = max(start, 0), min(start + count, size)
        if low < high:
            chosen.append(emit.cut(block, low, high, axis=1))
        start -= size
    return chosen


def split(emit: Emitter, blocks: Columns, size: int, count: int) -> list[Value]:
    return [join(emit, columns(emit, blocks, at * size, size)) for at in range(count)]


def repeated(emit: Emitter, block: Value, frames: Value) -> Value:
    return emit("Expand", block, emit("Concat", frames, [width([block])], axis=0))


def join(emit: Emitter, blocks: Columns) -> Value:
    timed = next((block for block in blocks if not is_timeless(block)), None)
    if timed and any(map(is_timeless, blocks)):
        frames = emit("Shape", timed, end=1)
        blocks = [repeated(emit, b, frames) if is_timeless(b) else b for b in blocks]
    return emit.concat(blocks, 1)
