"""Writes quantized layers in standard operators.

weights only    y = MatMul(x, Reshape(DequantizeLinear(codes, scales)))
int8 product    y = Cast(MatMulInteger(QuantizeLinear((x - low) / step), codes)) * scales * step
                    + low * sums of the weights

`low` and `step` belong to one row, so no scale spans time, and the error is the same at any
loudness. The codes of a product are unsigned, as ONNX Runtime saturates sums of unsigned by signed
bytes on processors without VNNI.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from loopwise.frontends.onnx.vendor.base import Expander
from loopwise.graph import Array, Graph, Node, Value
from loopwise.graph.types import FLOAT32
from loopwise.ops import infer_node
from loopwise.ops.emitter import END, Emitter
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.tools.quantize.formats import HALF, INT4, Encoded
from loopwise.tools.quantize.layers import WeightLayer, layers_of, nodes_within
from loopwise.tools.quantize.recurrences import CELLS, Product, spell_recurrence

Plan = Mapping[WeightLayer, Encoded]

_INT4 = np.dtype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4))
_LEAST_STEP = 1e-30  # For a row whose elements are all the same.
_SIGN = 128


class RoundedRows(NamedTuple):
    """`x` is about `codes * step + low`."""

    codes: Value
    step: Value
    low: Value


def round_rows(emit: Emitter, x: Value, axis: int) -> RoundedRows:
    low, high = (emit.with_axes(op_type, x, [axis]) for op_type in ("ReduceMin", "ReduceMax"))
    spread = emit("Mul", emit("Sub", high, low), np.array(1 / 255, FLOAT32))
    step = emit("Max", spread, np.array(_LEAST_STEP, FLOAT32))
    one = np.ones((), FLOAT32)
    steps = emit("Mul", emit("Sub", x, low), emit("Div", one, step))
    return RoundedRows(emit("QuantizeLinear", steps, one, np.zeros((), np.uint8)), step, low)


def rows_of(
    emit: Emitter, node: Node, layer: WeightLayer, x: Value, gains: Array
) -> tuple[Value, int]:
    """The input times `gains`, and the axis along which it meets a row of weights.

    A convolution's windows are laid along its channels, by a filter that picks one tap for each.
    """
    if layer.op_type != "Conv":
        return emit("Mul", x, gains), -1
    _, channels, *kernel = layer.weights.shape
    if layer.taps == math.prod(node.get("strides", ())) == 1 and not any(node.get("pads", ())):
        return emit("Mul", x, gains.reshape(-1, *kernel)), 1
    picks = np.tile(np.eye(layer.taps, dtype=FLOAT32), (channels, 1)) * gains[:, None]
    return emit(
        "Conv", x, picks.reshape(-1, 1, *kernel), **{**node.attributes, "group": channels}
    ), 1


def quantized(source: Graph, plan: Plan) -> Graph:
    """A copy with each layer of `plan` in its format."""
    graph, tables = source.clone(), _Tables()
    for node in list(nodes_within(graph)):
        own = {layer.slot: (layer, plan[layer]) for layer in layers_of(node) if layer in plan}
        emit, products = Expander(node), {}
        for slot, (layer, encoded) in own.items():
            if encoded.format.is_product:
                products[slot] = partial(_integer_product, tables, layer, encoded)
            elif layer.op_type == "Gather":
                _replace(emit, [_gathered(emit, tables, layer, encoded)])
            else:
                emit.editor.set_input(node, slot, _widened(emit, tables, layer, encoded))
        if products and node.op_type in CELLS:
            pair = (_for_cell(products.get(slot)) for slot in (1, 2))
            _replace(emit, spell_recurrence(emit, *pair))
        elif products:
            _replace(emit, [_with_bias(emit, products[1](emit, node.input(0)))])
    remove_dead_code(graph, keep_custom=True)
    return graph


class _Tables:
    """Stores each table once in a graph, however many nodes share the layer."""

    def __init__(self) -> None:
        self._values: dict[object, Value] = {}

    def get(self, emit: Emitter, layer: WeightLayer, part: str, array: Array) -> Value:
        key = emit.graph, layer, part
        if key not in self._values:
            name = f"{layer.tensor_name}.{part}"
            self._values[key] = Value.constant(np.ascontiguousarray(array), name)
        return self._values[key]


def _replace(emit: Expander, results: list[Value]) -> None:
    for old, new in zip(emit.node.outputs, results, strict=False):
        new.name, new.origin = old.name, old.origin
    emit.editor.replace_node(emit.node, results)


def _widened(emit: Expander, tables: _Tables, layer: WeightLayer, encoded: Encoded) -> Value:
    def unfolded(op_type: str, *operands: Value, **attributes: Any) -> Value:
        """An emitter would compute the float32 weights here and now."""
        node = emit.editor.add(op_type, operands, attributes, name=f"{layer.tensor_name}/{op_type}")
        infer_node(node)
        return node.outputs[0]

    codes, shape = layer.oriented(encoded.codes), layer.weights.shape
    if encoded.scales is None:
        halves = tables.get(emit, layer, HALF.name, codes.reshape(shape))
        return unfolded("Cast", halves, to=TensorProto.FLOAT)
    codes = codes.astype(_INT4) if encoded.format is INT4 else codes
    # With three axes, ONNX Runtime does not make it a MatMulNBits, which would round the input too.
    matrices = unfolded(
        "DequantizeLinear",
        tables.get(emit, layer, encoded.format.name, codes),
        tables.get(emit, layer, "scales", layer.oriented(encoded.scales)),
        axis=1 if layer.is_transposed else 2,
        block_size=encoded.block,
    )
    return emit.reshape(matrices, shape)


def _gathered(emit: Expander, tables: _Tables, layer: WeightLayer, encoded: Encoded) -> Value:
    """Rows are picked first, so that no runtime widens the whole table."""

    def rows(part: str, table: Array) -> Value:
        return emit("Gather", tables.get(emit, layer, part, table[0]), emit.node.input(1))

    picked = emit.cast(rows(encoded.format.name, encoded.codes), FLOAT32)
    return picked if encoded.scales is None else emit("Mul", picked, rows("scales", encoded.scales))


def _integer_product(
    tables: _Tables,
    layer: WeightLayer,
    encoded: Encoded,
    emit: Expander,
    x: Value,
    group: int = 0,
    rows: slice = slice(None),
) -> Value:
    assert encoded.scales is not None
    codes, scales = encoded.codes[group, rows], encoded.scales[group, rows, 0]
    sums = scales * codes.sum(1, np.int32).astype(FLOAT32)
    unsigned = codes.view(np.uint8) ^ np.uint8(_SIGN)
    if is_conv := layer.op_type == "Conv":
        ones = [1] * (len(layer.weights.shape) - 2)
        unsigned, scales, sums = (y.reshape(*y.shape, *ones) for y in (unsigned, scales, sums))
    part = "uint8" + (f".{group}.{rows.start or 0}" if group or rows.start else "")
    weights = tables.get(emit, layer, part, unsigned if is_conv else unsigned.T)
    rounded = round_rows(emit, *rows_of(emit, emit.node, layer, x, encoded.gains_of(group)))
    zeros = np.zeros((), np.uint8), np.array(_SIGN, np.uint8)
    total = emit("ConvInteger" if is_conv else "MatMulInteger", rounded.codes, weights, *zeros)
    scaled = emit("Mul", emit("Mul", emit.cast(total, FLOAT32), scales), rounded.step)
    return emit("Add", scaled, emit("Mul", rounded.low, sums))


def _with_bias(emit: Expander, product: Value) -> Value:
    node, bias = emit.node, emit.node.optional(2)
    if bias and node.op_type == "Conv":
        bias = emit.reshape(bias, [-1, *[1] * (emit.rank(node.input(1)) - 2)])
    bias = bias if node.get("beta", 1) else None
    scaled = emit.scaled(product, node.get("alpha", 1))
    return emit.plus(scaled, bias and emit.scaled(bias, node.get("beta", 1)))


def _for_cell(integer: Callable[..., Value] | None) -> Product:
    def product(emit: Expander, x: Value, weights: Value, direction: int, rows: slice) -> Value:
        if integer:
            return integer(emit, x, direction, rows)
        own = emit("Gather", weights, direction)
        own = emit.between(own, rows.start or 0, rows.stop or END, 0)
        return emit("MatMul", x, emit.transpose(own, (1, 0)))

    return product
