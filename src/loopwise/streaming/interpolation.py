"""Recognises linear interpolation that PyTorch has exported as index arithmetic.

Those indices are clamped to the final length, so they do not stream. A Resize does.
"""

import math

import numpy as np

from loopwise.graph import Node, Value
from loopwise.rewrite.patterns import Term, op
from loopwise.rewrite.rule import rule
from loopwise.rewrite.rules.facts import scalar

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
