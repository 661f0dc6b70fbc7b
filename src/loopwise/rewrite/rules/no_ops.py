"""Nodes that change nothing."""

from loopwise.graph import Node, Value
from loopwise.graph.types import CODE_OF_DTYPE
from loopwise.ops.base import Undetermined
from loopwise.ops.slicing import Pad, Slice
from loopwise.rewrite.patterns import Term, op
from loopwise.rewrite.rule import rule
from loopwise.rewrite.rules.facts import MAY_RESHAPE, is_reshape, scalar


@rule(op.Identity | op.Concat | op.Sum | op.Mean | op.Min | op.Max, native=True)
def drop_identity(node: Node) -> Value | None:
    """Joining, adding or comparing one tensor gives that tensor."""
    return node.input(0) if len(node.inputs) == 1 else None


@rule(op.Dropout("x", "ratio?", "training?", ...), native=True)
def drop_dropout(node: Node, x: Value, training: Value | None) -> Value | None:
    """Outside training, Dropout passes its input on."""
    is_off = training is None or scalar(training) is False
    return x if is_off and not any(mask.uses for mask in node.outputs[1:]) else None


@rule(op.Cast("x", ...), op.CastLike("x", ...), native=True)
def drop_cast(node: Node, x: Value) -> Value | None:
    """A cast to the same type. Narrow floats are left alone, since a cast may saturate them."""
    result = node.outputs[0].dtype
    if x.dtype is None or result is None or x.dtype.isbuiltin != 1:
        return None
    return x if x.dtype == result else None


@rule(MAY_RESHAPE | op.Tile, native=True)
def drop_reshape(node: Node) -> Value | None:
    """The same elements in the same order and shape."""
    x = node.input(0)
    is_same = x.shape is not None and x.shape == node.outputs[0].shape
    return x if is_same and is_reshape(node) else None


@rule(op.Slice | op.Split, native=True)
def drop_slice(node: Node) -> Value | None:
    """A part that is the whole."""
    x = node.input(0)
    if x.shape is None or x.shape != node.outputs[0].shape or len(node.outputs) > 1:
        return None
    try:
        spans = Slice.spans(node) if node.op_type == "Slice" else []
    except Undetermined:
        return None
    return x if all(span.step > 0 or span.length == 1 for span in spans) else None


@rule(op.Pad, native=True)
def drop_pad(node: Node) -> Value | None:
    """Margins of zero."""
    try:
        return node.input(0) if set(Pad.margins(node)) <= {(0, 0)} else None
    except Undetermined:
        return None


@rule(
    op.Mul("x", 1),
    op.Div("x", 1),
    op.Pow("x", 1),
    op.Sub("x", 0.0),
    op.Add("x", -0.0),
    op.And("x", True),
    op.Or("x", False),
    native=True,
)
def drop_neutral(x: Value) -> Value:
    """Arithmetic with a neutral element. Adding +0.0 is not that: it turns -0.0 into +0.0."""
    return x


@rule(op.Neg(op.Neg("x")), op.Not(op.Not("x")), shared=True, native=True)
def drop_double_negation(x: Value) -> Value:
    """Twice the opposite is the same."""
    return x


@rule(op.CastLike("x", "model", ...))
def resolve_cast_like(node: Node, x: Value, model: Value) -> Term | None:
    """A known type needs no tensor to stand for it."""
    code = None if model.dtype is None else CODE_OF_DTYPE.get(model.dtype)
    return None if code is None else op.Cast(x, to=code, **node.attributes)
