"""Multiplies dequantized bytes as bytes. For native code only: files keep their QDQ form.

MatMul(Dequantize(x, s, a), Dequantize(w, t, b))    =>    Cast(MatMulInteger(x, w, a, b)) * (s * t)
"""

import math

import numpy as np

from loopwise.graph import Graph, Node, Value, dims
from loopwise.graph.types import CODE_OF_DTYPE, FLOAT32
from loopwise.ops.emitter import Emitter
from loopwise.rewrite.dead_code import is_preserved, remove_dead_code

_MOST_TERMS = 2**31 // 255**2  # A longer sum could overflow int32.


def use_integer_products(root: Graph) -> None:
    for graph in root.walk():
        emit = Emitter(graph)
        products = [
            n for n in graph.nodes() if n.op_type in ("MatMul", "Gemm", "Conv") and n.schema
        ]
        if graph.fault is None and [node for node in products if _replace(emit, node)]:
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


def _replace(emit: Emitter, node: Node) -> bool:
    is_conv, is_transposed = node.op_type == "Conv", bool(node.get("transB"))
    shape = dims.static(node.input(1).shape)
    if shape is None or is_preserved(node) or (not is_conv and len(shape) != 2):
        return False
    if node.get("transA") or any(node.get(name, 1) != 1 for name in ("alpha", "beta", "group")):
        return False
    channel_axis = 0 if is_conv or is_transposed else 1
    left, right = _dequantizer(node.input(0), None), _dequantizer(node.input(1), channel_axis)
    weights = right.input(0).array if right else None
    if not left or not right or weights is None or weights.size > _MOST_TERMS * shape[channel_axis]:
        return False

    def add(op_type: str, *operands: Value | None, **attributes: object) -> Value:
        return emit.add(op_type, operands, attributes, name=node.name)[0]

    def reshaped(value: Value | None, *sizes: int) -> Value | None:
        return value and emit.reshape(value, sizes)

    factors = left.input(0), Value.constant(weights.T if is_transposed else weights)
    zeros = reshaped(left.optional(2)), reshaped(right.optional(2), -1)
    spatial = [1] * (len(shape) - 2)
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
