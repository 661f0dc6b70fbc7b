"""Reads and writes a stream's native state, in a form that no target's layout affects.

That form has one array for each `stream.state.<i>` of streaming ONNX. The first counts the chunks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwise.runtime.memory import Array

CHUNKS, IS_STEADY, REAL_FRAMES = range(3)  # The control words at the front of the block.


class StatePlace(NamedTuple):
    """Where one state lies in the block. Distances are in bytes."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int | None = None  # None if the code never touches it, so that it is always zero.
    strides: tuple[int, ...] = ()
    # Each chunk moves it on by `advance`, and after `period` chunks it is back at `offset`.
    advance: int = 0
    period: int = 1


def control_words(block: Array) -> Array:
    return block[:24].view(np.int64)


def state_views(places: Sequence[StatePlace], block: Array) -> list[Array]:
    """What the next chunk will read. They are valid until it runs."""
    chunks = int(control_words(block)[CHUNKS])
    return [
        np.zeros(shape, dtype)
        if offset is None
        else np.ndarray(shape, dtype, block.data, offset + chunks % period * advance, strides)
        for dtype, shape, offset, strides, advance, period in places
    ]


def read_state(places: Sequence[StatePlace], block: Array) -> list[Array]:
    return [view.copy() for view in state_views(places, block)]


def write_state(places: Sequence[StatePlace], block: Array, states: Sequence[Array]) -> None:
    """`states` may have been read from code for another target. This sets the count of chunks."""
    control_words(block)[CHUNKS] = states[0]
    for view, state in zip(state_views(places, block), states, strict=True):
        view[...] = state


def packed_names(dtype: np.dtype[Any]) -> tuple[str, str]:
    """Of the input and the output that hold all states of one type, in the code for a batch."""
    return f"<{dtype.kind}{dtype.itemsize} state>", f"<next {dtype.kind}{dtype.itemsize} state>"
