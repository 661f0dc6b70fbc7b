"""Asks an operator which axes it mixes, and gives the answers that many operators share."""

from collections.abc import Iterable

from loopwise.graph import Node, Value
from loopwise.ops.base import OPERATORS, USE_BOUNDED, AxisLabels, Undetermined, definition
from loopwise.ops.operands import rank_of

USE_WINDOW = "Use a running or windowed statistic"


def axis_labels(node: Node) -> AxisLabels | None:
    """None if the operator does not say, or if it needs a rank or an axis that is not known."""
    op = definition(node)
    if op is None and node.schema and node.op_type == "RMSNormalization":
        op = OPERATORS["LayerNormalization"]  # A streaming file keeps this function whole.
    try:
        return op.axis_labels(node) if op else None
    except Undetermined:
        return None


def broadcast_labels(value: Value | None, rank: int) -> range:
    """The labels of an operand that broadcasts to a result with the labels `range(rank)`."""
    return range(rank - rank_of(value) if value else rank, rank)


def mixing(
    node: Node,
    axes: Iterable[int],
    action: str = "mixes",
    remedy: str = USE_BOUNDED,
    operands: int = 1,
) -> AxisLabels:
    """The labels of an operator that works along `axes` of its first `operands`."""
    rank = rank_of(node.input(0))
    mixed = {axis % rank for axis in axes if rank}
    labels = [None if axis in mixed else axis for axis in range(rank)]
    return AxisLabels([labels] * operands, [range(rank)], action, remedy)


def mixing_all_but_batch(node: Node) -> AxisLabels:
    return AxisLabels([[0]], [range(rank_of(node.outputs[0]))])
