"""Operators that fold a tensor along axes."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from loopwise.graph import Array, DType, Node, Shape, TensorType, dims
from loopwise.graph.types import FLOAT32, FLOAT64, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, filled, view
from loopwise.kernel.casts import cast
from loopwise.kernel.interpret import interpret
from loopwise.kernel.reductions import fold, running
from loopwise.kernel.scalar import Scalar, apply, as_scalar, identity, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.base import OPERATORS, Arrays, AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.labels import USE_WINDOW, mixing
from loopwise.ops.open_results import must_stay_open, overflows_in_file
from loopwise.ops.operands import axis_index, axis_indexes, int_list, rank_of, require, shape_of

_NUMPY_FOLDS: dict[str, Any] = {"ReduceSum": np.sum, "ReduceProd": np.prod}
_UFUNCS: dict[str, Any] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_STABLE_ERROR = 5e-5  # Half the bound on results.


def precise(x: Array) -> Array:
    """Constant floats are summed in double precision, where the order hardly matters."""
    return x.astype(FLOAT64) if x.dtype.kind == "f" else x


def if_stable(compute: Callable[..., Any], *operands: Array) -> Array | None:
    """`compute` in double precision. None if float32, as in native code, gives something else.

    That is so where terms overflow, or cancel beyond what the order of a sum may change.
    """
    result = np.asarray(compute(*map(precise, operands)))
    if operands[0].dtype.kind != "f" or operands[0].dtype == FLOAT64:
        return result
    single, rounded = compute(*(x.astype(FLOAT32) for x in operands)), result.astype(FLOAT32)
    bound = _STABLE_ERROR * abs(rounded[np.isfinite(rounded)]).max(initial=1)
    return rounded if np.allclose(single, rounded, 0, bound, equal_nan=True) else None


def _mapped(formula: Callable[[Scalar], Scalar], x: Array) -> Array:
    leaf = Scalar(x.dtype)
    return interpret(formula(leaf), {}, {leaf: x})


def reduced_shape(shape: Shape, axes: Collection[int], keep: bool = True) -> Shape:
    return tuple(1 if at in axes else n for at, n in enumerate(shape) if keep or at not in axes)


def reduce_axes(
    build: Builder, op: str, shape: Shape, axes: Collection[int], term: Callable[[Position], Scalar]
) -> Tensor:
    """`term`, which is defined on `shape`, folded along `axes`. They stay, with size 1."""

    def element(at: Position) -> Scalar:
        def inner(moving: Position) -> Scalar:
            steps = iter(moving)
            return term(tuple(next(steps) if axis in axes else i for axis, i in enumerate(at)))

        return fold(op, tuple(n for axis, n in enumerate(shape) if axis in axes), inner)

    return build.compute(reduced_shape(shape, axes), element)


def mean_axes(
    build: Builder, shape: Shape, axes: Collection[int], term: Callable[[Position], Scalar]
) -> Tensor:
    sums = reduce_axes(build, "add", shape, axes, term)
    count = as_scalar(dims.product(shape[axis] for axis in axes), sums.dtype)
    return build.compute(sums.shape, lambda at: sums[at] / count)


def split_mean(
    node: Node, build: Builder, x: Tensor, axes: Collection[int]
) -> tuple[Tensor, Tensor]:
    """The mean as two terms: one of the values, and the mean distance from it.

    A plain sum of values near 100 is off by several ulp of 100, which is all that there is to see
    in data that is nearly constant.
    """

    def modest_end(at: Position) -> Scalar:
        """The smaller of the first and last values, since a spike would swamp the distances."""
        first = x[tuple(0 if axis in axes else i for axis, i in enumerate(at))]
        last = x[tuple(x.shape[axis] - 1 if axis in axes else i for axis, i in enumerate(at))]
        return select(abs(first) < abs(last), first, select(abs(last) < np.inf, last, 0))

    shape, count = reduced_shape(x.shape, axes), dims.product(x.shape[axis] for axis in axes)
    is_empty = not node.context.at_most(1, count) and node.context.equal(count, 0)
    pivot = filled(shape, 0, x.dtype) if is_empty else build.compute(shape, modest_end)
    return pivot, mean_axes(build, x.shape, axes, lambda at: x[at] - views.broadcast_at(pivot, at))


def widened(x: Tensor) -> Tensor:
    """Half precision is too coarse to accumulate in."""
    return view(x.shape, lambda at: x[at].to(FLOAT32)) if x.dtype == np.float16 else x


def converted(build: Builder, x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else build.compute(x.shape, lambda at: x[at].to(dtype))


def _reducing(node: Node, axes: Sequence[int], action: str) -> AxisLabels:
    kept = [at for at in range(rank_of(node.input(0))) if node.get("keepdims", 1) or at not in axes]
    return mixing(node, axes, action, USE_WINDOW)._replace(results=[kept])


class Reduction(Op):
    """A map, a fold, and a map after it."""

    static_operands = (1,)

    def __init__(
        self,
        op: str = "add",
        before: Callable[[Scalar], Scalar] = lambda x: x,
        after: Callable[[Scalar], Scalar] = lambda x: x,
        *,
        is_real: bool = False,
    ) -> None:
        self.op, self.before, self.after = op, before, after
        self.is_real = is_real  # Integers are taken as float64, and the result is truncated.

    def axes(self, node: Node) -> tuple[int, ...]:
        rank = len(shape_of(node.input(0)))
        if node.op_type.startswith("Global"):
            return tuple(range(2, rank))
        everything = () if node.get("noop_with_empty_axes") else range(rank)
        return axis_indexes(dict.fromkeys(int_list(node, "axes", 1) or everything), rank)

    def infer(self, node: Node) -> Types:
        x = node.input(0)
        shape = reduced_shape(shape_of(x), self.axes(node), node.get("keepdims", 1))
        return TensorType(x.dtype, shape)

    def axis_labels(self, node: Node) -> AxisLabels:
        return _reducing(node, self.axes(node), "averages" if isinstance(self, Mean) else "reduces")

    def evaluate(self, node: Node, x: Array, *_: Any) -> Arrays:
        if not x.size or must_stay_open(node, x):
            return None
        compute = partial(self.compute, node)
        if self.op in ("add", "mul") and overflows_in_file(
            node, lambda: compute(x.astype(FLOAT64))
        ):
            return None
        result = if_stable(compute, x.astype(self.working_type(x.dtype)))
        return None if result is None else cast(result, x.dtype)

    def working_type(self, dtype: DType) -> DType:
        if dtype.kind == "f":
            return FLOAT32 if dtype == np.float16 else dtype
        return FLOAT64 if self.is_real else dtype

    def compute(self, node: Node, x: Array) -> Array:
        """The NumPy value, in the type of `x`."""
        terms = _mapped(self.before, x)
        folded = _UFUNCS[self.op].reduce(terms, self.axes(node), terms.dtype)
        return _mapped(self.after, np.asarray(folded))

    def propagate(self, node: Node) -> Arrays:
        x = node.input(0)
        if x.known is None or x.dtype != INT64 or node.op_type not in _NUMPY_FOLDS:
            return None
        return np.asarray(_NUMPY_FOLDS[node.op_type](x.known, self.axes(node)), object)

    def reduce(self, build: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return reduce_axes(build, self.op, x.shape, axes, lambda at: self.before(x[at]))

    def lower(self, node: Node, build: Builder, x: Tensor, *_: Any) -> Tensors:
        dtype = self.working_type(x.dtype)
        wide = x if dtype == x.dtype else view(x.shape, lambda at: x[at].to(dtype))
        folded = self.reduce(build, wide, self.axes(node))
        result = build.compute(folded.shape, lambda at: self.after(folded[at]).to(x.dtype))
        return views.reshape(build, result, shape_of(node.outputs[0]))


@operator("ReduceMean", "GlobalAveragePool")
class Mean(Reduction):
    def evaluate(self, node: Node, x: Array, *_: Any) -> Arrays:
        return super().evaluate(node, x) if x.dtype.kind == "f" else None

    def working_type(self, dtype: DType) -> DType:
        """The mean of integers is in range even where their sum is not."""
        return INT64 if dtype.kind in "iu" and dtype.itemsize < 8 else super().working_type(dtype)

    def compute(self, node: Node, x: Array) -> Array:
        return np.asarray(x.mean(self.axes(node)))

    def reduce(self, build: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return mean_axes(build, x.shape, axes, x.__getitem__)

    def lower(self, node: Node, build: Builder, x: Tensor, *_: Any) -> Tensors:
        """A mean that is taken off its own operand shows every digit, as in a normalization."""
        readers = node.outputs[0].readers
        centres = any(each.op_type == "Sub" and node.input(0) in each.inputs for each in readers)
        if not centres or x.dtype.kind != "f":
            return super().lower(node, build, x)
        pivot, offset = split_mean(node, build, widened(x), self.axes(node))
        mean = build.compute(offset.shape, lambda at: (pivot[at] + offset[at]).to(x.dtype))
        return views.reshape(build, mean, shape_of(node.outputs[0]))


@operator()
class ReduceLogSumExp(Reduction):
    """With integer operands only the result is truncated, as in the standard's function."""

    def __init__(self) -> None:
        super().__init__(is_real=True)

    def evaluate(self, node: Node, x: Array, *_: Any) -> Arrays:
        return None

    def reduce(self, build: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        peak = reduce_axes(build, "max", x.shape, axes, x.__getitem__)
        shift = build.compute(peak.shape, lambda at: select(abs(peak[at]) < np.inf, peak[at], 0))
        sums = reduce_axes(
            build,
            "add",
            x.shape,
            axes,
            lambda at: apply("exp", x[at] - views.broadcast_at(shift, at)),
        )
        return build.compute(sums.shape, lambda at: apply("log", sums[at]) + shift[at])


OPERATORS.update(
    ReduceSum=Reduction(),
    ReduceProd=Reduction("mul"),
    ReduceMin=Reduction("min"),
    ReduceMax=Reduction("max"),
    GlobalMaxPool=Reduction("max"),
    ReduceL1=Reduction(before=abs),
    ReduceSumSquare=Reduction(before=lambda x: x * x),
    ReduceL2=Reduction(before=lambda x: x * x, after=partial(apply, "sqrt"), is_real=True),
    ReduceLogSum=Reduction(after=partial(apply, "log"), is_real=True),
)


@operator("ArgMax", "ArgMin")
class ArgExtreme(Op):
    def result_dtypes(self, node: Node) -> list[DType]:
        return [INT64]

    def infer(self, node: Node) -> Types:
        shape = shape_of(node.input(0))
        axis = axis_index(node.get("axis"), len(shape))
        require(shape[axis] != 0, "its axis is empty")
        return TensorType(INT64, reduced_shape(shape, (axis,), node.get("keepdims")))

    def axis_labels(self, node: Node) -> AxisLabels:
        return _reducing(node, [node.get("axis") % rank_of(node.input(0))], "reduces")

    def evaluate(self, node: Node, x: Array) -> Arrays:
        if must_stay_open(node, x):
            return None
        axis, pick = node.get("axis"), np.argmax if node.op_type == "ArgMax" else np.argmin
        if node.get("select_last_index"):
            return np.asarray(x.shape[axis] - 1 - pick(np.flip(x, axis), axis))
        return np.asarray(pick(x, axis))

    def lower(self, node: Node, build: Builder, x: Tensor) -> Tensors:
        axis, x = node.get("axis") % x.rank, widened(x)
        best = reduce_axes(build, node.op_type[3:].lower(), x.shape, (axis,), x.__getitem__)
        tie = "max" if node.get("select_last_index") else "min"

        def candidate(at: Position) -> Scalar:
            wins = x[at].equals(views.broadcast_at(best, at)) | x[at].is_nan()
            return select(wins, as_scalar(at[axis]), identity(tie, INT64))

        result = reduce_axes(build, tie, x.shape, (axis,), candidate)
        return views.reshape(build, result, shape_of(node.outputs[0]))


@operator("CumSum", "CumProd")
class Cumulative(Op):
    static_operands = (1,)

    def infer(self, node: Node) -> Types:
        if node.input(0).shape is not None and node.input(1).weights is not None:
            self.axis(node)
        return node.input(0).type

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, [self.axis(node)], "runs backwards through", "Run it forwards")

    @staticmethod
    def axis(node: Node) -> int:
        named = int_list(node, "axis", 1) or ()
        require(len(named) == 1, "it needs exactly one axis")
        return axis_index(named[0], len(shape_of(node.input(0))))

    def evaluate(self, node: Node, x: Array, _: Array) -> Arrays:
        if node.get("exclusive") or node.get("reverse"):
            return None
        function = _UFUNCS["add" if node.op_type == "CumSum" else "mul"]
        wide = precise(x)
        return cast(function.accumulate(wide, self.axis(node), wide.dtype), x.dtype)

    def lower(self, node: Node, build: Builder, x: Tensor, _: Tensor) -> Tensors:
        axis, op = self.axis(node), "add" if node.op_type == "CumSum" else "mul"
        source = views.flip(build, x, axis) if node.get("reverse") else x
        result = build.compute(x.shape, lambda at: running(op, at[axis], source[at]))
        if node.get("exclusive"):
            margins = [(int(each == axis), 0) for each in range(x.rank)]
            shifted = views.pad(build, result, margins, identity(op, x.dtype))
            result = views.cut(build, shifted, axis, 0, x.shape[axis])
        return views.flip(build, result, axis) if node.get("reverse") else result
