"""Gather along time, with indices that move along with it. Exporters spell `unfold` this way."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopwise.graph import Array, Node, Value
from loopwise.ops.indexing import Gather
from loopwise.streaming.flow import RULES, Flow, registers
from loopwise.streaming.framewise import framewise
from loopwise.streaming.masks import FAR_FRAME, position_constants
from loopwise.streaming.timing import Band, Span
from loopwise.streaming.tracks import Track


@registers(RULES, Gather)
def pick(flow: Flow, node: Node) -> Sequence[Track]:
    source, indices = (flow.tracks.get(node.input(slot)) for slot in range(2))
    axis = node.get("axis") % (node.input(0).rank or 1)
    if not source or not indices or axis not in source.lines:
        return framewise(flow, node)
    source, indices = flow.plain(node), flow.plain(node, 1)
    frames, step = indices.line.frames, source.line.frames
    pattern = _repeating(flow, node.input(1), step)
    if pattern is None:
        return framewise(flow, node)
    rows = pattern.reshape(frames, -1)
    band = Band(rows.min(1).tolist(), rows.max(1).tolist(), step)

    def read(span: Span) -> Value:
        seen = band.sources(span)
        chunks, places = np.divmod(np.arange(span.start, span.stop), frames)
        picks = (pattern[places].T + chunks * step - seen.start).T
        return flow.emit.like(node, [source.read(seen), np.moveaxis(picks, 0, indices.axis)])[0]

    line = band.follow(replace(indices.line, delay=None), source.line)
    return [Track(node.outputs[0].type, {axis + indices.axis: line}, read, [source], is_view=True)]


def _repeating(flow: Flow, value: Value, step: int) -> Array | None:
    """The indices of chunk 0 with time first, if those of each next chunk are `step` higher."""
    track = flow.tracks[value]
    largest, period = position_constants(flow, [value])
    frames = track.line.frames
    count, found = (largest + math.lcm(period, frames)) // frames + 2, []
    for first in (0, FAR_FRAME):
        picks = track.read(Span(first * frames, count * frames, opening=True)).array
        if picks is None or track.line.delay is not None:
            return None
        chunks = np.split(np.moveaxis(picks.astype(np.int64), track.axis, 0), count)
        found += [chunk - (first + at) * step for at, chunk in enumerate(chunks)]
    is_regular = all(np.array_equal(chunk, found[0]) for chunk in found)
    return found[0] if is_regular and found[0].size and found[0].min() >= 0 else None
