"""Gather along time, with indices that move along with it. Exporters spell `unfold` this way."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopwise.graph import Array, Node, Value
from loopwise.ops.indexing import Gather
from loopwise.streaming.enclosures import position
from loopwise.streaming.flow import RULES, Flow, registers
from loopwise.streaming.framewise import framewise
from loopwise.streaming.positions import Prover, first_cycle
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
    track, prover = flow.tracks[value], Prover(flow)
    frames = track.line.frames

    def period_from(chunk: int) -> int:
        indices = prover.enclose(value, (position(chunk * frames, frames),))
        return indices.period if indices.drift == step else 0

    count = first_cycle(period_from, 0, frames)
    picks = None if count is None else track.read(Span(0, count * frames, opening=True)).array
    if count is None or picks is None or not picks.size:
        return None
    chunks = np.split(np.moveaxis(picks.astype(np.int64), track.axis, 0), count)
    is_regular = all(np.array_equal(each - at * step, chunks[0]) for at, each in enumerate(chunks))
    return chunks[0] if is_regular and chunks[0].min() >= 0 else None
