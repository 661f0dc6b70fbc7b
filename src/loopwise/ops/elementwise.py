"""Operators that compute each element from the elements at the same place.

Each is one formula. Its NumPy value and its native code both come from that.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from loopwise.graph import Array, Dim, DType, Node, TensorType, dims
from loopwise.graph.types import BOOL, DTYPE_OF_CODE, FLOAT32, FLOAT64, INT64
from loopwise.kernel.builder import Builder
from loopwise.kernel.casts import NARROW_CAST_LIMIT
from loopwise.kernel.interpret import interpret
from loopwise.kernel.scalar import (
    Const,
    Operand,
    Scalar,
    apply,
    maximum,
    minimum,
    select,
    with_tail,
)
from loopwise.kernel.tensors import Tensor
from loopwise.kernel.views import broadcast_at
from loopwise.ops.base import OPERATORS, Arrays, AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.labels import broadcast_labels
from loopwise.ops.open_results import must_stay_open
from loopwise.ops.operands import broadcast, rank_of, require, require_broadcast_to, shape_of
from loopwise.ops.tails import tail_may_show

# Takes the node, for its attributes, and one scalar for each operand.
Formula: TypeAlias = Callable[..., Scalar]

_EXACT_IN_FLOAT32 = 1 << 24


class Elementwise(Op):
    def __init__(self, formula: Formula, dtype: DType | None = None, like: int = 0) -> None:
        self.formula = formula
        self.dtype = dtype
        self.like = like  # Unless `dtype` is given, the result has the type of this operand.

    def result_dtypes(self, node: Node) -> list[DType | None]:
        return [node.input(self.like).dtype if self.dtype is None else self.dtype]

    def infer(self, node: Node) -> Types:
        shape = broadcast(node, [shape_of(value) for value in node.inputs if value])
        return TensorType(self.result_dtypes(node)[0], shape)

    def axis_labels(self, node: Node) -> AxisLabels:
        rank = rank_of(node.outputs[0])
        return AxisLabels([broadcast_labels(x, rank) for x in node.inputs], [range(rank)])

    def element(self, node: Node, operands: list[Scalar | None]) -> Scalar:
        """Half-precision operands are widened, and the result is rounded once."""
        wide = [x.to(FLOAT32) if x and x.dtype == np.float16 else x for x in operands]
        dtype = node.outputs[0].dtype
        assert dtype is not None
        return self.formula(node, *wide).to(dtype)

    def evaluate(self, node: Node, *operands: Any) -> Arrays:
        if must_stay_open(node, *operands):
            return None
        leaves = [None if array is None else Scalar(array.dtype) for array in operands]
        given = {leaf: array for leaf, array in zip(leaves, operands, strict=True) if leaf}
        shape = np.broadcast_shapes(*(array.shape for array in given.values()))
        return np.broadcast_to(interpret(self.element(node, leaves), {}, given), shape)

    def lower(self, node: Node, build: Builder, *operands: Tensor | None) -> Tensors:
        return build.compute(
            shape_of(node.outputs[0]),
            lambda at: self.element(node, [broadcast_at(x, at) if x else None for x in operands]),
        )


class OnDimensions(Elementwise):
    """An operator that shape arithmetic uses. `rule` gives None where it cannot tell."""

    def __init__(
        self, formula: Formula, rule: Callable[..., Any], dtype: DType | None = None, like: int = 0
    ) -> None:
        super().__init__(formula, dtype, like)
        self.rule = rule

    def propagate(self, node: Node) -> Arrays:
        contents: list[Array] = []
        for value in node.inputs:
            content = value.content if value else None
            if value is None or content is None or value.dtype is None:
                return None
            if value.dtype.kind not in "biu":
                return None
            contents.append(content.astype(object))
        elements = np.broadcast(*contents)
        results = [self.rule(node, *group) for group in elements]
        if any(result is None for result in results):
            return None
        return np.array(results, object).reshape(elements.shape)


class Division(OnDimensions):
    """Integer division by zero is an error."""

    def evaluate(self, node: Node, *operands: Any) -> Arrays:
        is_safe = operands[1].dtype.kind == "f" or operands[1].all()
        return super().evaluate(node, *operands) if is_safe else None

    def lower(self, node: Node, build: Builder, *operands: Tensor | None) -> Tensors:
        divisor = operands[1]
        if divisor and divisor.dtype.kind != "f" and 0 not in shape_of(node.outputs[0]):
            message = f"{node} divides an integer by zero: {node.input(1)} holds a 0."
            build.forbid(divisor.shape, lambda at: divisor[at].equals(0), message)
        return super().lower(node, build, *operands)


def _define(name: str, op: Elementwise, *, commutative: bool = False) -> None:
    op.commutative = commutative
    OPERATORS[name] = op


def elementwise(name: str, dtype: DType | None = None) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        _define(name, Elementwise(formula, dtype))
        return formula

    return register


def _primitive(op: str) -> Formula:
    """Applies `op` to one operand, or folds two or more with it."""
    return lambda _, *xs: reduce(partial(apply, op), xs) if len(xs) > 1 else apply(op, *xs)


def _variadic(op: str) -> Formula:
    return lambda _, *xs: reduce(partial(apply, op), xs)


def _sized(node: Node, result: Dim, *operands: Dim) -> Dim:
    """Remember that sums and products of sizes are sizes."""
    if all(dims.at_most(0, dim) or dim in node.context.sizes for dim in operands):
        node.context.sizes.add(result)
    return result


def _quotient(node: Node, left: Dim, right: Dim) -> Dim | None:
    """Truncation is the floor only where nothing is negative."""
    if node.context.at_most(0, left) and node.context.at_most(1, right):
        return _sized(node, left // right, left, right)
    return None


def _remainder(node: Node, left: Dim, right: Dim) -> Dim | None:
    if not node.get("fmod") and node.context.at_most(1, right):
        return left % right
    quotient = _quotient(node, left, right)
    return None if quotient is None else left - quotient * right


def _is_less(node: Node, left: Dim, right: Dim) -> bool | None:
    if node.context.at_most(left + 1, right):
        return True
    return False if node.context.at_most(right, left) else None


def _is_equal(node: Node, left: Dim, right: Dim) -> bool | None:
    if node.context.equal(left, right):
        return True
    return False if _is_less(node, left, right) or _is_less(node, right, left) else None


def _modulo(node: Node, left: Scalar, right: Scalar) -> Scalar:
    rest = left % right
    if node.get("fmod"):
        return rest
    wrapped = select(~rest.equals(0) & ((rest < 0) ^ (right < 0)), rest + right, rest)
    return apply("copysign", wrapped, right) if rest.dtype.kind == "f" else wrapped


for _name in (
    *("Abs", "Ceil", "Floor", "Round", "Sqrt", "Exp", "Log", "Tanh", "Erf", "Not"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
):
    _define(_name, Elementwise(_primitive(_name.lower())))
for _name in ("And", "Or", "Xor"):
    _define(_name, Elementwise(_primitive(_name.lower())), commutative=True)
    _define(f"Bitwise{_name}", Elementwise(_primitive(_name.lower())), commutative=True)
_define("BitwiseNot", Elementwise(_primitive("not")))
_define("Sum", Elementwise(_variadic("add")))
_define("Neg", OnDimensions(_primitive("neg"), lambda _, a: -a))
_define("Sub", OnDimensions(_primitive("sub"), lambda _, a, b: a - b))
_define("Div", Division(_primitive("div"), _quotient))
_define("Mod", Division(_modulo, _remainder))
_define("Min", OnDimensions(_variadic("min"), lambda _, *xs: reduce(dims.minimum, xs)))
_define("Max", OnDimensions(_variadic("max"), lambda _, *xs: reduce(dims.maximum, xs)))
_define(
    "Add",
    OnDimensions(_primitive("add"), lambda node, a, b: _sized(node, a + b, a, b)),
    commutative=True,
)
_define(
    "Mul",
    OnDimensions(_primitive("mul"), lambda node, a, b: _sized(node, a * b, a, b)),
    commutative=True,
)
_define("Equal", OnDimensions(_primitive("eq"), _is_equal, BOOL), commutative=True)
_define("Less", OnDimensions(_primitive("lt"), _is_less, BOOL))
_define("Greater", OnDimensions(lambda _, a, b: a > b, lambda n, a, b: _is_less(n, b, a), BOOL))
_define("LessOrEqual", OnDimensions(_primitive("le"), lambda n, a, b: _is_less(n, a, b + 1), BOOL))
_define(
    "GreaterOrEqual",
    OnDimensions(lambda _, a, b: a >= b, lambda n, a, b: _is_less(n, b, a + 1), BOOL),
)
_define(
    "Where",
    OnDimensions(lambda _, c, a, b: select(c, a, b), lambda _, c, a, b: a if c else b, like=1),
)


@operator()
class Cast(Elementwise):
    def __init__(self) -> None:
        super().__init__(self.in_range)

    @staticmethod
    def in_range(node: Node, x: Scalar) -> Scalar:
        """Processors differ on a float that is beyond int32 on its way to a narrower integer."""
        dtype = node.outputs[0].dtype
        is_narrow = dtype is not None and dtype.kind in "iu" and dtype.itemsize < 4
        return select(abs(x) < NARROW_CAST_LIMIT, x, 0) if is_narrow and x.dtype.kind == "f" else x

    def result_dtypes(self, node: Node) -> list[DType | None]:
        return [DTYPE_OF_CODE.get(node.get("to"))]

    def propagate(self, node: Node) -> Arrays:
        known, dtype = node.input(0).known, node.outputs[0].dtype
        if known is None or dtype is None or dtype.itemsize < 4 or dtype.kind == "u":
            return None
        if dtype == node.input(0).dtype or dtype.name == "int64":
            return known if all(not isinstance(item, float) for item in known.flat) else None
        limit = _EXACT_IN_FLOAT32 if dtype.kind == "f" else np.iinfo(dtype).max
        # Without assumptions, a size is still taken to fit the int32 that the model puts it in.
        is_trusted = dtype.kind == "i" and node.context.assumptions is None
        for item in known.flat:
            if isinstance(item, float):
                return None
            fits = node.context.at_most(item, limit) and node.context.at_most(-limit, item)
            if not fits and not (is_trusted and isinstance(item, dims.Expr)):
                return None
        return known


@operator()
class PRelu(Elementwise):
    def __init__(self) -> None:
        super().__init__(lambda _, x, slope: select(x < 0, x * slope, x))

    def infer(self, node: Node) -> Types:
        require_broadcast_to(node, node.input(1), shape_of(node.input(0)))
        return node.input(0).type


@operator()
class Clip(Elementwise):
    def __init__(self) -> None:
        super().__init__(self.clamp)

    @staticmethod
    def clamp(
        node: Node, x: Scalar, low: Operand | None = None, high: Operand | None = None
    ) -> Scalar:
        low, high = node.get("min", low), node.get("max", high)
        x = x if low is None else maximum(x, low)
        return x if high is None else minimum(x, high)

    def infer(self, node: Node) -> Types:
        for bound in node.inputs[1:]:
            if bound and bound.shape is not None:
                require(all(size == 1 for size in bound.shape), f"{bound} must be one number")
                require_broadcast_to(node, bound, shape_of(node.input(0)))
        return node.input(0).type


@elementwise("Pow")
def _power(_: Node, base: Scalar, exponent: Scalar) -> Scalar:
    if isinstance(exponent, Const) and exponent.value in (1, 2, 3, 4):
        return reduce(partial(apply, "mul"), [base] * int(exponent.value))
    if base.dtype.kind != "f" and exponent.dtype.kind != "f":
        return _integer_power(base, exponent)
    if base.dtype.kind != "f":
        is_count = (exponent >= 0) & apply("floor", exponent).equals(exponent) & (exponent < 64)
        real = apply("pow", base.to(FLOAT64), exponent.to(FLOAT64)).to(base.dtype)
        return select(is_count, _integer_power(base, exponent.to(INT64)), real)
    if isinstance(exponent, Const) and exponent.value in (0.5, -0.5):
        root = select(base.equals(-math.inf), math.inf, abs(apply("sqrt", base)))
        return root if exponent.value > 0 else 1 / root
    if isinstance(exponent, Const) and exponent.value == -1:
        return 1 / base
    result = apply("pow", base, exponent.to(base.dtype))
    is_exact = isinstance(exponent, Const) and abs(exponent.value) < _EXACT_IN_FLOAT32
    if exponent.dtype.kind == "f" or is_exact:
        return result
    # As a float, a large odd exponent is even.
    return select((exponent & 1).equals(0), result, apply("copysign", result, base))


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """By squaring. Any exponent that does not overflow has six bits, or a base of -1, 0 or 1."""
    result: Scalar = Const(1, base.dtype)
    square = base
    for bit in range(6):
        result = select((exponent & (1 << bit)).equals(0), result, result * square)
        square = square * square
    vanishes = ((exponent < 0) & (abs(base) > 1)) | ((exponent > 0) & base.equals(0))
    return select(vanishes, 0, result)


@elementwise("Sigmoid")
def _sigmoid(node: Node, x: Scalar) -> Scalar:
    if x.dtype == FLOAT32:
        return with_tail("sigmoid", x, is_kept=tail_may_show(node.outputs[0]))
    small = apply("exp", -abs(x))
    return select(x < 0, small, 1) / (1 + small)


@elementwise("Reciprocal")
def _reciprocal(_: Node, x: Scalar) -> Scalar:
    return 1 / x


@elementwise("Mean")
def _mean(node: Node, *operands: Scalar) -> Scalar:
    return _variadic("add")(node, *operands) / len(operands)


@elementwise("Sign")
def _sign(_: Node, x: Scalar) -> Scalar:
    return select(x > 0, 1, select(x < 0, -1, x))


@elementwise("IsNaN", BOOL)
def _is_nan(_: Node, x: Scalar) -> Scalar:
    return x.is_nan()


@elementwise("IsInf", BOOL)
def _is_infinite(node: Node, x: Scalar) -> Scalar:
    positive: Scalar = x.equals(math.inf) & node.get("detect_positive")
    return positive | (x.equals(-math.inf) & bool(node.get("detect_negative")))


@elementwise("BitShift")
def _shift(node: Node, x: Scalar, count: Scalar) -> Scalar:
    is_left = node.get("direction") == "LEFT"
    width = x.dtype.itemsize * 8
    beyond = Const(0, x.dtype) if is_left or x.dtype.kind == "u" else x >> (width - 1)
    safe = count & (width - 1)
    return select(safe.equals(count), x << safe if is_left else x >> safe, beyond)
