"""Reads a stream in mid-flow from a pickle of version 1, which holds a state and no analysis."""

from collections.abc import Mapping

import numpy as np

from loopwise.api import pickles
from loopwise.runtime.feeds import Feeds, frames_of
from loopwise.runtime.native_stream import NativeStream

_TOLERANCE = 1e-2  # Above what quantization makes of last bits; below any misread state.


def waiting_frames(running: pickles.Record, axes: Mapping[str, int]) -> Feeds:
    """It holds a whole chunk of each input, and how many of its frames are filled."""
    frames = frames_of(running["staged"], axes, 0, running["waiting"])
    return {name: np.array(array, order="C") for name, array in frames.items()}


def require_same_course(native: NativeStream, running: pickles.Record) -> None:
    """The pickle also holds the results for some further chunks of a fixed input."""
    feeds, twin, parts = dict(running["staged"]), native.fork(), []
    for name in native.facts.input_axes:
        like = feeds[name]
        ramp = (np.arange(like.size) % 7 + 1) / 8  # Zeros, as integers.
        feeds[name] = (ramp * (like.dtype.kind == "f")).astype(like.dtype).reshape(like.shape)
    parts.append(twin.call(frames_of(feeds, native.facts.input_axes, 0, 0)))
    # The model may take no more frames, or not these.
    while len(parts) <= running["probed_chunks"] and isinstance(part := twin.call(feeds), dict):
        parts.append(part)
    axes = native.facts.output_axes.items()
    now = {name: np.concatenate([part[name] for part in parts], axis) for name, axis in axes}
    pickles.require_alike(running["probe"], now, "what comes next of")
    for name, old in running["probe"].items():
        scale = np.abs(old[np.isfinite(old)], dtype=float).max(initial=1)
        if not np.allclose(now[name], old, 0, _TOLERANCE * scale, equal_nan=True):
            raise pickles.misfit(f'"{name}" would go on differently')
