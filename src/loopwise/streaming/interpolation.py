"""Which interpolations stream: those whose pattern of samples and weights repeats for ever.

PyTorch exports some as index arithmetic. Those indices are clamped to the final length, so they do
not stream. They are recognised as a Resize, which does.
"""

import math
from collections.abc import Sequence

import numpy as np

from loopwise.graph import Node, Value
from loopwise.ops.resize import Resize, Stretch, has_sizes, is_simple
from loopwise.ops.scales import keeps_ties, stored
from loopwise.rewrite.patterns import Term, op
from loopwise.rewrite.rule import rule
from loopwise.rewrite.rules.facts import scalar
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow, streams
from loopwise.streaming.sliding import resize
from loopwise.streaming.tracks import Track

_FRAMES = op.Cast(op.Range(0, "count", 1), to=1)
_PLACE = op.Clip(op.Sub(op.Mul(op.Add(_FRAMES, 0.5), "step"), 0.5), 0.0)
_BELOW = op.Cast(_PLACE, to=7)
_SHARE = op.Clip(op.Sub(_PLACE, op.Cast(_BELOW, to=1)), 0.0, 1.0)


def _frames_at(indices: Term) -> Term:
    rows = op.GatherND(op.Transpose("x", perm=(2, 0, 1)), op.Unsqueeze(indices, -1))
    return op.Transpose(rows, perm=(1, 2, 0))


_FIRST, _SECOND = _frames_at(_BELOW), _frames_at(op.Clip(op.Add(_BELOW, 1), "low?", "last"))


@rule(op.Add(_FIRST, op.Mul(op.Sub(_SECOND, _FIRST), _SHARE)), shared=True, native=True)
def recognise_interpolation(
    node: Node, x: Value, step: Value, low: Value | None, last: Value
) -> Term | None:
    """Only by powers of two: other steps are rounded, ever more coarsely as time goes on."""
    size, shape = scalar(step), node.outputs[0].shape
    if low or last.content is None or x.shape is None or shape is None:
        return None
    if not size or size > 1 or math.frexp(size)[0] != 0.5:
        return None
    factor = int(1 / size)
    if last.content.item() != x.shape[2] - 1 or shape != (*x.shape[:2], x.shape[2] * factor):
        return None
    return op.Resize(x, None, np.array([1, 1, factor], np.float32), mode="linear")


@streams("Resize")
def resize_if_periodic(flow: Flow, node: Node) -> Sequence[Track | None]:
    """Each chunk counts its coordinates from 0, which must give what counting on would."""
    stretches = Resize.stretches(node)
    for stretch in stretches:
        if flow.time.rate(stretch.size):
            _require_periodic(flow, node, stretch)
            if all(other is stretch or other.outputs == other.size for other in stretches):
                _exclude_copies(flow, stretch)
    return resize(flow, node)


def _require_periodic(flow: Flow, node: Node, stretch: Stretch) -> None:
    ratio = flow.time.rate(stretch.outputs) / flow.time.rate(stretch.size)
    if not ratio or not has_sizes(node):
        # A scale that is rounded down gives a chunk one frame less in ONNX's shape inference.
        is_periodic = not stretch.is_rounded and stored(ratio) >= ratio
    elif node.get("mode") == "nearest":
        is_periodic = keeps_ties(ratio) or keeps_ties(1 / ratio)
    else:
        is_periodic = is_simple(ratio)
    if not is_periodic:
        raise Refusal(
            f"scales time by {float(ratio):.7g}, which float32 rounds,\n  "
            "so its chunks would not sample the places that the whole model does",
            "Resize by a whole factor, then keep every n-th frame with a Slice or a pooling",
        )


def _exclude_copies(flow: Flow, stretch: Stretch) -> None:
    """An input that is too short to gain a frame is copied. A single frame is so in any case."""
    if 1 < flow.time.rate(stretch.outputs) / flow.time.rate(stretch.size) < 1.5:
        flow.time.assumptions.add(stretch.outputs - stretch.size - 1)
