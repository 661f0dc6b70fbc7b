"""A stream's block of native state, and a form of it that no target's layout affects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwise.runtime.memory import Array

# The words at the front of the block: the chunks that have run, the frames that wait for the next,
# the length of the input so far (in C), and 1 while what the prelude derived is up to date.
CHUNKS, WAITING, LENGTH, FRESH = range(4)
WRONG_LENGTH = -4  # The status for an input that is too long, or that ends where it may not.


class StatePlace(NamedTuple):
    """Where one state lies in the block. Distances are in bytes."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int | None = None  # None if the code never touches it, so that it never changes.
    strides: tuple[int, ...] = ()
    # Each chunk moves it on by `advance`, and after `period` chunks it is back at `offset`.
    advance: int = 0
    period: int = 1
    growth: tuple[int, int] | None = None  # Of a cache: its axis, and the frames from each chunk.


class StreamFacts(NamedTuple):
    """What the runtime must know of a stream's code."""

    chunk: int
    lead: int  # Frames of the first chunk that come before the input. They count as waiting.
    latency: int
    warmup: int  # The chunks before the steady state.
    longest: int | None
    lengths: str  # The exact lengths, in words.
    input_axes: dict[str, int]  # Of time, in each input that has it.
    output_axes: dict[str, int]
    states: tuple[StatePlace, ...]
    staged: tuple[int, ...]  # Where in the block the next chunk of each input is collected.
    arena_bytes: int
    state_bytes: int
    saved_bytes: int  # The front of the block. Caches and the prelude's results follow.
    workspace_bytes: int
    capacity: int | None
    prelude_bytes: int


def control_words(block: Array) -> Array:
    return block[:32].view(np.int64)


def state_views(places: Sequence[StatePlace], block: Array) -> list[Array]:
    """What the next chunk will read; of a cache, the part that is held. Valid until it runs."""
    chunks, views = int(control_words(block)[CHUNKS]), []
    for dtype, shape, offset, strides, advance, period, growth in places:
        if growth:
            axis, frames = growth
            shape = (*shape[:axis], min(chunks * frames, shape[axis]), *shape[axis + 1 :])
        if offset is None:
            views.append(np.zeros(shape, dtype))
        else:
            start = offset + chunks % period * advance
            views.append(np.ndarray(shape, dtype, block.data, start, strides))
    return views


def packed_names(dtype: np.dtype[Any]) -> tuple[str, str]:
    """Of the input and the output that hold all states of one type, in the code for a batch."""
    return f"<{dtype.kind}{dtype.itemsize} state>", f"<next {dtype.kind}{dtype.itemsize} state>"
