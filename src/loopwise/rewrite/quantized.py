"""Moves and multiplies dequantized bytes as bytes. For native code only: files keep their form.

MatMul(Dequantize(x, s, a), Dequantize(w, t, b))    =>    Cast(MatMulInteger(x, w, a, b)) * (s * t)
Quantize(Transpose(Dequantize(x, s, a)), s, a)      =>    Transpose(x)
"""

import math

import numpy as np

from loopwise.graph import Graph, Node, Value, dims
from loopwise.graph.types import CODE_OF_DTYPE, FLOAT32
from loopwise.ops import definition
from loopwise.ops.emitter import Emitter
from loopwise.rewrite.dead_code import is_preserved, remove_dead_code
from loopwise.rewrite.rules.facts import scalar

MOST_TERMS = 2**31 // 255**2  # A longer sum could overflow int32.
_SAFE_SCALES = 1e-30, 1e30  # Any byte times such a scale is a normal number.


def use_integer_products(root: Graph) -> None:
    for graph in root.walk():
        emit = Emitter(graph)
        nodes = [node for node in graph.nodes() if node.op_type in _REWRITES and node.schema]
        if graph.fault is None and [n for n in nodes if _REWRITES[n.op_type](emit, n)]:
            remove_dead_code(graph)


def _dequantizer(value: Value, channel_axis: int | None) -> Node | None:
    """The node that makes `value` from bytes, with one scale for all or for each channel."""
    node = value.producer
    if not node or node.op_type != "DequantizeLinear" or not node.schema or node.get("block_size"):
        return None
    source, scale = node.input(0), node.input(1)
    sizes = dims.static(scale.shape)
    if source.dtype not in (np.int8, np.uint8) or not value.dtype == scale.dtype == FLOAT32:
        return None
    if sizes is None or not source.rank:
        return None
    return (
        node if math.prod(sizes) == 1 or node.get("axis", 1) % source.rank == channel_axis else None
    )


def _grid(node: Node) -> tuple[float, int] | None:
    """The scale and the zero point of a quantizer that has one constant of each."""
    scale, zero = scalar(node.input(1)), scalar(node.input(2)) if node.optional(2) else 0
    if scale is None or zero is None or node.input(1).dtype != FLOAT32 or node.get("precision"):
        return None
    return (scale, zero) if _SAFE_SCALES[0] < scale < _SAFE_SCALES[1] else None


def _move_bytes(emit: Emitter, quantizer: Node) -> bool:
    """Rounding to the grid that numbers came from gives their bytes back, wherever they went."""
    value, moves = quantizer.input(0), list[tuple[Node, int]]()
    while (node := value.producer) and (op := definition(node)) and op.moves_data:
        if node.op_type == "Concat" or is_preserved(node):
            return False
        moves.append((node, node.outputs.index(value)))
        value = node.input(0)
    source, grid = _dequantizer(value, None), _grid(quantizer)
    if not source or not grid or grid != _grid(source) or is_preserved(quantizer):
        return False
    steps = source.input(0)
    if steps.dtype != quantizer.outputs[0].dtype or steps.weights:
        return False
    for move, slot in reversed(moves):
        steps = emit.like(move, [steps, *move.inputs[1:]])[slot]
    emit.editor.replace(quantizer.outputs[0], steps)
    return True


def _multiply_bytes(emit: Emitter, node: Node) -> bool:
    is_conv, is_transposed = node.op_type == "Conv", bool(node.get("transB"))
    shape = node.input(1).shape
    if shape is None or len(shape) < 2 or is_preserved(node):
        return False
    if node.get("transA") or any(node.get(name, 1) != 1 for name in ("alpha", "beta")):
        return False
    if node.get("group", 1) != 1 and dims.at_most(shape[1], 3):  # Summed in float32 anyway.
        return False
    # Only one matrix can have a vector of zero points.
    channel_axis = 0 if is_conv or is_transposed else 1 if len(shape) == 2 else None
    left, right = _dequantizer(node.input(0), None), _dequantizer(node.input(1), channel_axis)
    if not left or not right or (node.op_type != "MatMul" and not right.input(0).weights):
        return False
    terms = dims.product(shape[1:]) if channel_axis == 0 else shape[-2]
    if not node.context.at_most(terms, MOST_TERMS):
        return False

    def add(op_type: str, *operands: Value | None, **attributes: object) -> Value:
        return emit.add(op_type, operands, attributes, name=node.name)[0]

    def reshaped(value: Value | None, *sizes: int) -> Value | None:
        return value and emit.reshape(value, sizes)

    weights = right.input(0)
    factors = left.input(0), emit.transpose(weights, (1, 0)) if is_transposed else weights
    zeros = reshaped(left.optional(2)), reshaped(right.optional(2), -1)
    spatial = [1] * (len(shape) - 2) * is_conv
    if is_conv:
        sums = add("ConvInteger", *factors, *zeros, **node.attributes)
    else:
        sums = add("MatMulInteger", *factors, *zeros)
    scale = add("Mul", reshaped(left.input(1)), reshaped(right.input(1), -1, *spatial))
    result = add("Mul", add("Cast", sums, to=CODE_OF_DTYPE[FLOAT32]), scale)
    if bias := node.optional(2):
        result = add("Add", result, reshaped(bias, -1, *spatial) if is_conv else bias)
    emit.editor.replace(node.outputs[0], result)
    return True


_REWRITES = {"QuantizeLinear": _move_bytes} | dict.fromkeys(
    ("MatMul", "Gemm", "Conv"), _multiply_bytes
)
