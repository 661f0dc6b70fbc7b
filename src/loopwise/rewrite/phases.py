"""Gives the phase of a spectrum the meaning that it has in PyTorch.

ONNX has no atan2. PyTorch writes it as an Atan of `y / x` that is moved by pi in the left half
plane, which gives -pi for a `y` of 0, and NaN for 0 / 0. Elsewhere those are rare. But the lowest
and highest bins of a real signal have no imaginary part, and silence has neither part.
"""

import math

from loopwise.graph import Graph, Value
from loopwise.ops.inference import infer_graph
from loopwise.rewrite.patterns import Term, op
from loopwise.rewrite.rule import rule
from loopwise.rewrite.rules.facts import scalar

_TRANSFORMS = ("DFT", "STFT")
_ANGLE = op.Atan(op.Div("y", "x"))
_SPELLING = op.Where(
    op.Less("x", "left"),
    op.Where(op.Greater("y", "above"), op.Add(_ANGLE, "forth"), op.Sub(_ANGLE, "back")),
    _ANGLE,
)


def restore_phases(graph: Graph) -> None:
    """Replace PyTorch's spelling of atan2 by the function itself, behind an STFT or a DFT."""
    present = {node.op_type for each in graph.walk() for node in each.members}
    if "Atan" not in present or present.isdisjoint(_TRANSFORMS) or graph.context.as_of == 1:
        return
    infer_graph(graph)
    spectral = _behind_transforms(graph, set())

    @rule(_SPELLING, shared=True)
    def restore_phase(
        y: Value, x: Value, left: Value, above: Value, forth: Value, back: Value
    ) -> Term | None:
        if spectral.isdisjoint((y, x)) or not scalar(left) == scalar(above) == 0:
            return None
        turns = (scalar(forth) or 0, scalar(back) or 0)
        is_pi = all(math.isclose(turn, math.pi, rel_tol=2**-11) for turn in turns)  # In any type.
        return _atan2(y, x, left, forth) if is_pi else None

    restore_phase.apply(graph)


def _behind_transforms(graph: Graph, found: set[Value]) -> set[Value]:
    """Adds to `found` the values that are computed from a spectrum."""
    for node in graph.nodes():
        before = len(found)
        is_behind = node.op_type in _TRANSFORMS or not found.isdisjoint(node.inputs)
        for body in node.subgraphs:
            found.update(body.inputs + body.captures if is_behind else ())
            _behind_transforms(body, found)
        if is_behind or len(found) > before:
            found.update(node.outputs)
    return found


def _atan2(y: Value, x: Value, zero: Value, pi: Value) -> Term:
    def is_negative(value: Value) -> Term:
        """Minus zero counts, as it does in atan2: its reciprocal is minus infinity."""
        return op.Less(op.Add(value, op.Reciprocal(value)), zero)

    is_origin = op.Equal(op.Add(op.Abs(y), op.Abs(x)), zero)
    angle = op.Atan(op.Where(is_origin, y, op.Div(y, x)))
    turned = op.Where(is_negative(y), op.Sub(angle, pi), op.Add(angle, pi))
    return op.Where(is_negative(x), turned, angle)
