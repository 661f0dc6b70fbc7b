"""Activation functions. The recurrent operators use the same formulas, by name."""

import math
from collections.abc import Callable
from functools import partial

from loopwise.graph import Node
from loopwise.graph.types import FLOAT32
from loopwise.kernel.scalar import Scalar, apply, maximum, minimum, select
from loopwise.ops.elementwise import elementwise

_log1p, _expm1 = partial(apply, "log1p"), partial(apply, "expm1")


def _softplus(x: Scalar) -> Scalar:
    return maximum(x, 0) + _log1p(apply("exp", -abs(x)))


def _hard_sigmoid(x: Scalar, alpha: float, beta: float) -> Scalar:
    return minimum(maximum(x * alpha + beta, 0), 1)


def _elu(x: Scalar, alpha: float) -> Scalar:
    return select(x < 0, alpha * (apply("decay" if x.dtype == FLOAT32 else "exp", x) - 1), x)


def _gelu(x: Scalar, approximate: str) -> Scalar:
    if approximate == "tanh":
        return x * apply("sigmoid", x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


# For each name: the formula, and the attributes that it takes after its operand.
ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], tuple[str, ...]]] = {
    "Relu": (lambda x: maximum(x, 0), ()),
    "LeakyRelu": (lambda x, alpha: select(x < 0, x * alpha, x), ("alpha",)),
    "ThresholdedRelu": (lambda x, alpha: select(x > alpha, x, 0), ("alpha",)),
    "Elu": (_elu, ("alpha",)),
    "Selu": (lambda x, alpha, gamma: gamma * _elu(x, alpha), ("alpha", "gamma")),
    "Celu": (lambda x, alpha: select(x < 0, alpha * _expm1(x / alpha), x), ("alpha",)),
    "Gelu": (_gelu, ("approximate",)),
    "HardSigmoid": (_hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5), ()),
    "Softplus": (_softplus, ()),
    "Softsign": (lambda x: x / (1 + abs(x)), ()),
    "Mish": (lambda x: x * apply("tanh", _softplus(x)), ()),
    "Log1p": (_log1p, ()),
    "Expm1": (_expm1, ()),
}


def _activate(node: Node, x: Scalar) -> Scalar:
    formula, attributes = ACTIVATIONS[node.op_type]
    return formula(x, *map(node.get, attributes))


for _name in ACTIVATIONS:
    elementwise(_name)(_activate)
