"""Random operators. A draw is a hash of a key, the node's number and the element's place.

`recurrence.draws` gives each node its number, and the key as a last operand. The key is two
integers that change with every call and iteration. Only the first depends on the `seed` option, so
a node with a seed of its own reads the second.
"""

import math
import struct
from collections.abc import Callable

import numpy as np

from loopwise.graph import DType, Node, Shape, TensorType, dims
from loopwise.graph.types import BOOL, DTYPE_OF_CODE, FLOAT32, FLOAT64, INT64
from loopwise.kernel.builder import Builder, filled
from loopwise.kernel.reductions import fold, running
from loopwise.kernel.scalar import Const, Scalar, apply, as_scalar, minimum, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.base import AxisLabels, Op, Tensors, Types, Undetermined, definition, operator
from loopwise.ops.labels import mixing
from loopwise.ops.operands import require, require_order, shape_of
from loopwise.ops.reduction import reduce_axes, widened

NUMBER = "draw_number"  # An attribute of ours, on nodes that have been given a key.

_UINT64: DType = np.dtype(np.uint64)
_GOLDEN = 0x9E3779B97F4A7C15
_BOOLEAN_MASK = 10

# Gives a number in [0, 1) of the given type for a position.
Uniform = Callable[[Position, DType], Scalar]


def _mixed(x: Scalar) -> Scalar:
    """The finalizer of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _uniform(node: Node, build: Builder, key: Tensor | None, shape: Shape) -> Uniform:
    assert key is not None
    seed, strides = node.get("seed"), dims.row_major(shape)
    salt = node.get(NUMBER) << 32 | int.from_bytes(struct.pack(">f", seed or 0))
    word = key[int(seed is not None),].to(_UINT64)
    start = build.compute((), lambda _: _mixed(_mixed(word + _GOLDEN) + salt))

    def draw(at: Position, dtype: DType) -> Scalar:
        place = as_scalar(dims.total(i * n for i, n in zip(at, strides, strict=True)), _UINT64)
        digits = int(np.finfo(dtype).nmant) + 1
        whole = _mixed(start[()] + place * _GOLDEN) >> (64 - digits)
        return whole.to(np.dtype(f"i{dtype.itemsize}")).to(dtype) * 0.5**digits

    return draw


def _working_type(dtype: DType) -> DType:
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def _result_type(node: Node) -> DType:
    assert node.outputs[0].dtype is not None
    return node.outputs[0].dtype


def draws(node: Node) -> bool:
    """Whether the node itself may draw random numbers."""
    op = definition(node)
    if isinstance(op, Dropout):
        training = node.optional(2)
        return training is not None and (training.array is None or bool(training.array.any()))
    return isinstance(op, Random)


class Random(Op):
    pure = False

    def result_dtypes(self, node: Node) -> list[DType | None]:
        code = node.get("dtype")
        return [node.input(0).dtype if code is None else DTYPE_OF_CODE.get(code)]

    def infer(self, node: Node) -> Types:
        shape = node.get("shape") if "shape" in node.attributes else node.input(0).shape
        return TensorType(self.result_dtypes(node)[0], shape)


class RandomReal(Random):
    def infer(self, node: Node) -> Types:
        (dtype,) = self.result_dtypes(node)
        require(dtype is None or dtype.kind not in "biu", f"it cannot draw numbers of {dtype}")
        return super().infer(node)


@operator("RandomUniform", "RandomUniformLike")
class RandomUniform(RandomReal):
    def lower(self, node: Node, build: Builder, *operands: Tensor) -> Tensors:
        shape, dtype = shape_of(node.outputs[0]), _result_type(node)
        draw, low, high = (
            _uniform(node, build, operands[-1], shape),
            *map(node.get, ("low", "high")),
        )
        # Rounding must not reach the open end.
        last = float(np.nextafter(dtype.type(high), dtype.type(low))) if low < high else math.inf

        def element(at: Position) -> Scalar:
            share = draw(at, _working_type(dtype))
            return minimum((1 - share) * low + share * high, last).to(dtype)

        return build.compute(shape, element)


@operator("RandomNormal", "RandomNormalLike")
class RandomNormal(RandomReal):
    def lower(self, node: Node, build: Builder, *operands: Tensor) -> Tensors:
        shape, dtype = shape_of(node.outputs[0]), _result_type(node)
        draw = _uniform(node, build, operands[-1], (2, *shape))

        def element(at: Position) -> Scalar:
            """The method of Box and Muller."""
            first, second = (draw((half, *at), _working_type(dtype)) for half in range(2))
            radius = apply("sqrt", abs(apply("log", 1 - first)) * 2)
            normal = radius * apply("cos", second * math.tau)
            return (normal * float(node.get("scale")) + float(node.get("mean"))).to(dtype)

        return build.compute(shape, element)


@operator()
class Bernoulli(Random):
    def lower(self, node: Node, build: Builder, chances: Tensor, key: Tensor) -> Tensors:
        draw, wide = _uniform(node, build, key, chances.shape), widened(chances)
        return build.compute(
            wide.shape, lambda at: (draw(at, wide.dtype) < wide[at]).to(_result_type(node))
        )


@operator()
class Multinomial(Random):
    def infer(self, node: Node) -> Types:
        batch, classes = shape_of(node.input(0), 2)
        require_order(node, 1, classes, "it has no class to draw")
        require(self.result_dtypes(node)[0] in ("int32", "int64"), "it must give int32 or int64")
        return TensorType(self.result_dtypes(node)[0], (batch, node.get("sample_size")))

    def lower(self, node: Node, build: Builder, logits: Tensor, key: Tensor) -> Tensors:
        shape, classes, wide = shape_of(node.outputs[0]), logits.shape[1], widened(logits)
        draw = _uniform(node, build, key, shape)
        peak = reduce_axes(build, "max", wide.shape, (1,), wide.__getitem__)
        weights = build.compute(wide.shape, lambda at: apply("exp", wide[at] - peak[at[0], 0]))
        bounds = build.compute(
            wide.shape, lambda at: running("add", at[1], weights[at].to(FLOAT64))
        )
        marks = build.compute(shape, lambda at: draw(at, FLOAT64) * bounds[at[0], classes - 1])

        def passed(at: Position) -> Scalar:
            return fold("add", (classes,), lambda k: (bounds[at[0], *k] <= marks[at]).to(INT64))

        return build.compute(
            shape, lambda at: minimum(passed(at), as_scalar(classes - 1)).to(_result_type(node))
        )


@operator()
class Dropout(Op):
    pure = False

    def result_dtypes(self, node: Node) -> list[DType | None]:
        dtype = node.input(0).dtype
        return [dtype, BOOL if node.version >= _BOOLEAN_MASK else dtype]

    def infer(self, node: Node) -> Types:
        for value in node.inputs[1:3]:
            shape = dims.static(value.shape) if value else None
            require(shape is None or math.prod(shape) == 1, f"{value} must be one number")
        return [TensorType(dtype, node.input(0).shape) for dtype in self.result_dtypes(node)]

    def axis_labels(self, node: Node) -> AxisLabels:
        return mixing(node, [])

    def lower(self, node: Node, build: Builder, x: Tensor, *operands: Tensor | None) -> Tensors:
        if not draws(node):
            return [x, filled(x.shape, 1, BOOL if node.version >= _BOOLEAN_MASK else x.dtype)]
        ratio, training, key = operands
        if not training or any(dims.product(each.shape) != 1 for each in (training, ratio) if each):
            raise Undetermined
        wide, draw = widened(x), _uniform(node, build, key, x.shape)
        asked = ratio[(0,) * ratio.rank].to(wide.dtype) if ratio else Const(0.5, wide.dtype)
        share = build.compute((), lambda _: select(training[(0,) * training.rank], asked, 0))[()]
        problem = f"{node} is given a ratio that is not at least 0 and less than 1."
        build.forbid((), lambda _: ~((share >= 0) & (share < 1)), problem)
        scale = build.compute((), lambda _: 1 / (1 - share))
        mask = build.compute(x.shape, lambda at: draw(at, wide.dtype) >= share)
        kept = build.compute(
            x.shape, lambda at: (wide[at] * mask[at].to(wide.dtype) * scale[()]).to(x.dtype)
        )
        return [kept, mask]
