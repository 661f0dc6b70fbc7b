"""Operands for which the specification leaves an operator's result open.

Runtimes differ on those. Native code has one answer, which folding may use. A file that is written
for another runtime keeps the node, so that it goes on giving that runtime's answer.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from loopwise.graph import Array, DType, Node
from loopwise.graph.types import FLOAT64

_ORDERING = ("ReduceMin", "ReduceMax", "GlobalMaxPool", "ArgMin", "ArgMax", "Sign")


def must_stay_open(node: Node, *operands: Any) -> bool:
    """Whether folding would put one of several allowed results into a file."""
    test = _TESTS.get(node.op_type)
    return _is_for_file(node) and test is not None and bool(test(node, *operands))


def overflows_in_file(node: Node, exact: Callable[[], Array]) -> bool:
    """Whether a result for a file is an integer that does not hold its `exact` value."""
    dtype = node.outputs[0].dtype
    if dtype is None or dtype.kind not in "iu" or not _is_for_file(node):
        return False
    return not _holds(dtype, exact())


def _is_for_file(node: Node) -> bool:
    return node.context.assumptions is None


def _holds(dtype: DType, numbers: Array) -> bool:
    whole, limits = np.trunc(numbers.astype(FLOAT64)), np.iinfo(dtype)
    return bool(((whole >= float(limits.min)) & (whole < float(limits.max + 1))).all())


def _cast(node: Node, x: Array) -> bool:
    return x.dtype.kind == "f" and overflows_in_file(node, lambda: x)


def _power(node: Node, base: Array, exponent: Array) -> bool:
    return overflows_in_file(node, lambda: base.astype(FLOAT64) ** exponent.astype(FLOAT64))


def _quotient(node: Node, left: Array, right: Array) -> Any:
    """The least integer over -1."""
    return left.dtype.kind == "i" and ((left == np.iinfo(left.dtype).min) & (right == -1)).any()


_TESTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ORDERING, lambda _, x, *__: np.isnan(x).any()),
    **dict.fromkeys(("Softmax", "LogSoftmax"), lambda _, x: not (x < np.inf).all()),
    **dict.fromkeys(("Div", "Mod"), _quotient),
    "Cast": _cast,
    "Pow": _power,
}
