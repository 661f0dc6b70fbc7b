"""Scales, biases, normalization and padding that the weights of a linear operator can absorb."""

from typing import Any

import numpy as np

from loopwise.graph import Array, Node, Shape, Value, dims
from loopwise.graph.types import FLOAT32, FLOAT64
from loopwise.ops.base import Undetermined
from loopwise.ops.slicing import Pad
from loopwise.rewrite.folding import FILE_GROWTH
from loopwise.rewrite.patterns import Term, like, op
from loopwise.rewrite.rule import Outcome, rule
from loopwise.rewrite.rules.facts import (
    MAY_RESHAPE,
    editable,
    is_reshape,
    permutation,
    producer,
    reshape_source,
    reshaped,
    scalar,
    sole_producer,
)

_CONVOLUTIONS = op.Conv | op.ConvTranspose
_PRODUCTS = op.Gemm | op.MatMul
_LINEAR = (_CONVOLUTIONS | _PRODUCTS | op.BatchNormalization)(..., bind="linear")
_GREATEST_ROUNDING = 2.0**-15  # That a fold may add to a result of 1. The bound is 1e-4.
_ROUND_STEPS = 256  # Weights that are whole multiples of one over this were chosen, not trained.


def _is_real(value: Value) -> bool:
    """Half precision is left alone: moving one rounding there changes the result too much."""
    return value.dtype is not None and value.dtype in (FLOAT32, FLOAT64)


def _is_inference(node: Node) -> bool:
    return len(node.outputs) == 1 and not node.get("training_mode") and node.get("spatial", 1) == 1


def _channel_axis(linear: Node) -> int | None:
    rank = linear.outputs[0].rank
    if not rank or not _is_real(linear.outputs[0]):
        return None
    if linear.op_type == "MatMul":
        return rank - 1 if linear.input(1).rank == 2 else None
    return 1 if rank > 1 and _is_inference(linear) else None


def _per_channel(linear: Node, constant: Value) -> Array | None:
    """One number for each channel of the result, if that is all that `constant` varies with."""
    axis, shape = _channel_axis(linear), linear.outputs[0].shape
    if axis is None or shape is None or constant.weights is None:
        return None
    sizes, channels = constant.weights.shape, shape[axis]
    if len(sizes) > len(shape) or not isinstance(channels, int):
        return None
    padded = (1,) * (len(shape) - len(sizes)) + sizes
    if any(size != 1 and (at, size) != (axis, channels) for at, size in enumerate(padded)):
        return None
    return np.broadcast_to(constant.weights.array.reshape(-1).astype(FLOAT64), (channels,))


def _is_round(weights: Array) -> bool:
    """Whether all weights are such as 1, -2 and 0.25, whose products with whole data are exact."""
    with np.errstate(all="ignore"):
        return not any((part * _ROUND_STEPS % 1).any() for part in (weights.flat[:64], weights))


def may_cancel(bias: Array, expected: float = 1) -> bool:
    """Whether a bias is so large that its rounding shows in a result of the `expected` size."""
    rounding = abs(bias).max(initial=0) * np.finfo(bias.dtype).eps
    return not rounding <= _GREATEST_ROUNDING * max(expected, 1)


def _scaled(weights: Array, factors: Any) -> Array | None:
    """The product, unless it rounds sums that were exact, or comes near overflow or zero."""
    if (abs(np.frexp(factors)[0]) != 0.5).any() and _is_round(weights):
        return None
    with np.errstate(all="ignore"):
        result: Array = np.multiply(
            weights, factors, out=np.empty_like(weights), dtype=FLOAT64, casting="unsafe"
        )
    tiny, huge = np.finfo(weights.dtype).tiny, np.sqrt(np.finfo(weights.dtype).max)
    vanishes = (abs(result) < tiny) & (abs(weights) >= tiny) & (factors != 0)
    return result if (abs(result) < huge).all() and not vanishes.any() else None


def _scale_outputs(linear: Node, scale: Array) -> Array | None:
    weights = editable(linear.input(1), linear)
    if weights is None or not weights.size:
        return None
    if linear.op_type == "ConvTranspose":
        groups = linear.get("group")
        grouped = weights.reshape(groups, -1, weights.shape[1], weights[0, 0].size)
        result = _scaled(grouped, scale.reshape(groups, 1, -1, 1))
        return None if result is None else result.reshape(weights.shape)
    is_last = linear.op_type in _PRODUCTS.op_types and not linear.get("transB")
    return _scaled(weights, scale if is_last else scale.reshape(-1, *[1] * (weights.ndim - 1)))


def _absorb(
    linear: Node, scale: Array | None, shift: Array | None, expected: float = 1
) -> Term | None:
    """`linear * scale + shift`, by channel, as one node. Results have the `expected` size."""
    weights = linear.input(1) if scale is None else _scale_outputs(linear, scale)
    dtype, old = linear.outputs[0].dtype, linear.optional(2)
    if weights is None or (shift is not None and linear.op_type == "MatMul"):
        return None
    if old is None and shift is None:
        return like(linear, linear.input(0), weights)
    bias = np.zeros((), dtype) if old is None else editable(old, linear)
    if bias is None or linear.get("beta") == 0:
        return None
    with np.errstate(all="ignore"):
        total = bias.astype(FLOAT64) * linear.get("beta", 1) * (1 if scale is None else scale)
        total = (total if shift is None else total + shift).astype(dtype)
    if not np.isfinite(total).all() or (
        total.ndim > 1 and total.nbytes > bias.nbytes + FILE_GROWTH
    ):
        return None
    if (old or scale is not None) and may_cancel(total, expected):
        return None
    return like(linear, linear.input(0), weights, total, *linear.inputs[3:], beta=None)


@rule((op.Mul | op.Div)(_LINEAR, "factor"), native=True)
def fold_scale(node: Node, linear: Node, factor: Value) -> Term | None:
    """A factor for each channel goes into the weights. Zero stays, as it keeps NaN alive."""
    scale = _per_channel(linear, factor)
    if scale is None or not scale.all() or not np.isfinite(scale).all():
        return None
    return _absorb(linear, scale if node.op_type == "Mul" else 1 / scale, None)


@rule((op.Add | op.Sub)(_LINEAR, "addend"), native=True)
def fold_bias(node: Node, linear: Node, addend: Value) -> Term | None:
    """An addend for each channel goes into the bias."""
    shift = _per_channel(linear, addend)
    if shift is None:
        return None
    return _absorb(linear, None, shift if node.op_type == "Add" else -shift)


@rule(op.BatchNormalization(_LINEAR, ...), native=True)
def fold_batch_norm(node: Node, linear: Node) -> Term | None:
    """With stored statistics, BatchNormalization is a factor and an addend for each channel."""
    stored = [value.array for value in node.inputs[1:] if value]
    arrays = [array.astype(FLOAT64) for array in stored if array is not None]
    if len(arrays) != 4 or not _is_inference(node) or _channel_axis(linear) != 1:
        return None
    gain, bias, mean, variance = arrays
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.get("epsilon"))
        shift = bias - mean * scale
    expected = abs(np.concatenate([gain, bias])).max(initial=1)
    if linear.op_type != "MatMul":
        return _absorb(linear, scale, shift, expected)
    weights = _scale_outputs(linear, scale)
    if weights is None or linear.input(0).rank != 2:
        return None
    with np.errstate(over="ignore"):
        addend = shift.astype(weights.dtype)
    return None if may_cancel(addend, expected) else op.Gemm(linear.input(0), weights, addend)


@rule(
    (_CONVOLUTIONS | _PRODUCTS)((op.Mul | op.Div)("x", "factor", bind="scaling"), "weights", ...),
    native=True,
)
def fold_input_scale(
    node: Node, scaling: Node, x: Value, factor: Value, weights: Value
) -> Term | None:
    """One factor for the whole input goes into the weights."""
    number = scalar(factor)
    if not number or not _is_real(x) or x.shape is None or x.shape != scaling.outputs[0].shape:
        return None
    array = editable(weights, node) if np.isfinite(number) else None
    if array is None:
        return None
    scaled = _scaled(array, number if scaling.op_type == "Mul" else 1 / number)
    return None if scaled is None else like(node, x, scaled, *node.inputs[2:])


@rule(_CONVOLUTIONS(op.Pad("x", ..., bind="pad"), ...), native=True)
def fold_pad(node: Node, pad: Node, x: Value) -> Term | None:
    """Zeros around the spatial axes are a convolution's own padding."""
    fill = scalar(pad.input(2)) if pad.optional(2) else pad.get("value", 0)
    if pad.get("mode") != "constant" or fill != 0 or node.get("output_shape"):
        return None
    try:
        margins = Pad.margins(pad)
    except Undetermined:
        return None
    added = dims.static(margin[side] for side in (0, 1) for margin in margins[2:])
    if not added or min(added) < 0 or set(margins[:2]) != {(0, 0)}:
        return None
    if node.get("auto_pad") not in ("NOTSET", "VALID"):
        return None
    own = (node.get("auto_pad") == "NOTSET" and node.get("pads")) or (0,) * len(added)
    if node.op_type == "ConvTranspose":
        # Its padding crops the result, and each zero that goes in adds one stride there.
        strides = (node.get("strides") or (1,) * (len(added) // 2)) * 2
        added = tuple(-count * stride for count, stride in zip(added, strides, strict=True))
    pads = tuple(a + b for a, b in zip(own, added, strict=True))
    return like(node, x, *node.inputs[1:], pads=pads, auto_pad=None) if min(pads) >= 0 else None


def _fits(addend: Value, shape: Shape | None) -> bool:
    if addend.shape is None or shape is None or len(addend.shape) > len(shape):
        return False
    return all(a in (1, b) for a, b in zip(addend.shape[::-1], shape[::-1], strict=False))


def _is_matrix_product(node: Node | None) -> bool:
    if node is None or not _is_real(node.outputs[0]):
        return False
    return node.input(0).rank == node.input(1).rank == 2


@rule(op.Add(_PRODUCTS(..., bind="product"), "addend"))
def form_gemm(product: Node, addend: Value) -> Term | None:
    """Gemm adds a tensor for free. Given a constant and a product, it passes the constant on."""
    if not _is_matrix_product(product) or not _fits(addend, product.outputs[0].shape):
        return None
    bias = product.optional(2)
    attributes: dict[str, Any] = {**product.attributes, "beta": None}
    if addend is product.outputs[0]:
        return None
    if bias is None:
        return op.Gemm(*product.inputs[:2], addend, **attributes)
    constant, other = (bias, addend) if bias.weights else (addend, bias)
    inner = sole_producer(other, _PRODUCTS)
    if product.get("beta") != 1 or not constant.weights or not _is_matrix_product(inner):
        return None
    if inner is None or _per_channel(inner, constant) is None:
        return None
    if inner.optional(2) and (inner.get("beta") == 0 or editable(inner.input(2), inner) is None):
        return None
    return like(product, *product.inputs[:2], op.Add(other, constant))


@rule(_PRODUCTS)
def fold_transpose_into_gemm(node: Node) -> Term | None:
    """Gemm can read either matrix transposed."""
    for slot, flag in enumerate(("transA", "transB")):
        transpose = producer(node.input(slot), op.Transpose)
        if transpose and permutation(transpose) == (1, 0) and _is_matrix_product(node):
            operands = [*node.inputs[:slot], transpose.input(0), *node.inputs[slot + 1 :]]
            return op.Gemm(*operands, **{**node.attributes, flag: int(not node.get(flag))})
    return None


@rule(MAY_RESHAPE(op.Add(op.MatMul("rows", "weights"), "bias", bind="add"), ...))
def flatten_into_gemm(node: Node, add: Node, rows: Value, weights: Value, bias: Value) -> Outcome:
    """Between two reshapes, a stack of rows may as well be one matrix, which Gemm can take."""
    x, opset = reshape_source(rows, sole=True), node.context.opset
    if x is None or not rows.shape or not weights.shape or weights.rank != 2 or not _is_real(rows):
        return None
    if not is_reshape(node) or not _fits(bias, weights.shape[1:]) or add.outputs[0].shape is None:
        return None
    count = dims.product(rows.shape[:-1])
    matrix = reshaped(x, x.shape, (count, rows.shape[-1]), opset)
    result: Outcome = matrix and reshaped(
        op.Gemm(matrix, weights, bias), (count, weights.shape[1]), node.outputs[0].shape, opset
    )
    return result
