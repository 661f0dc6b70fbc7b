"""Raises opsets 7 to 12 to opset 13, in which streams are written. The graph must be inferred.

Softmax<axis=1>(x[N, H, W])    =>    Reshape(Softmax<axis=-1>(Reshape(x, [N, -1])), Shape(x))
"""

from collections.abc import Sequence

import numpy as np

from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.frontends.onnx.upgrading import Upgrader, Upgrades
from loopwise.graph import Array, DType, Value
from loopwise.graph.types import FLOAT32, INT64

TO_OPSET_13 = Upgrades(13)
_NO_CLASS = 1 << 30


def _dtype(value: Value) -> DType:
    """The element type. Behind a custom operator it is a guess; a wrong one is refused as a mix."""
    declared = dtype_of(value.origin.type.tensor_type.elem_type) if value.origin else None
    return next(each for each in (value.dtype, declared, FLOAT32) if each is not None)


def _number(number: float | None, like: Value) -> Array | None:
    with np.errstate(over="ignore"):
        return None if number is None else np.array(number).astype(_dtype(like))


@TO_OPSET_13.of("ReduceSum", "Squeeze", "Unsqueeze", "Split", before=13)
def feed_list(emit: Upgrader) -> Sequence[Value]:
    return emit.again(emit.node.input(0), emit.node.get("axes") or emit.node.get("split") or None)


@TO_OPSET_13.of("Slice", before=10)
def feed_bounds(emit: Upgrader) -> Sequence[Value]:
    return emit.again(emit.node.input(0), *map(emit.node.get, ("starts", "ends", "axes")))


@TO_OPSET_13.of("TopK", before=10)
def feed_count(emit: Upgrader) -> Sequence[Value]:
    return emit.again(emit.node.input(0), [emit.node.get("k")])


@TO_OPSET_13.of("Clip", before=11)
def feed_limits(emit: Upgrader) -> Sequence[Value]:
    x = emit.node.input(0)
    return emit.again(x, *(_number(emit.node.get(name), x) for name in ("min", "max")))


@TO_OPSET_13.of("Pad", before=11)
def feed_margins(emit: Upgrader) -> Sequence[Value]:
    node, x = emit.node, emit.node.input(0)
    filler = node.attributes.get("value") if node.get("mode") == "constant" else None
    return emit.again(x, node.get("pads"), _number(filler, x))


@TO_OPSET_13.of("Scatter", before=13)
def rename_scatter(emit: Upgrader) -> Sequence[Value]:
    return emit.again(*emit.node.operands, op_type="ScatterElements")


@TO_OPSET_13.of("Dropout", before=12)
def keep_type_of_mask(emit: Upgrader) -> Sequence[Value]:
    """The ratio goes, as it means nothing outside training."""
    x = emit.node.input(0)
    y, *masks = emit.again(x)
    if emit.node.version < 10:
        masks = [emit.cast(mask, _dtype(x)) for mask in masks]
    return [y, *masks]


@TO_OPSET_13.of("OneHot", before=11)
def leave_negative_classes_out(emit: Upgrader) -> Sequence[Value]:
    """Negative classes would now count from the end."""
    indices, rest = emit.node.input(0), emit.node.operands[1:]
    whole = emit.cast(indices, INT64)
    is_negative = emit("Less", whole, 0)
    return emit.again(emit("Where", is_negative, _NO_CLASS, whole), *rest)


@TO_OPSET_13.of("Softmax", "LogSoftmax", "Hardmax", before=13)
def join_trailing_axes(emit: Upgrader) -> Sequence[Value]:
    """These operators worked on all the axes from the named one on, and now work on one."""
    x, axis = emit.node.input(0), emit.node.get("axis")
    if axis == -1 or axis + 1 == x.rank or 0 in (x.shape or ()):
        return emit.again(x, axis=-1)
    shape = emit("Shape", x)
    rows = emit("Concat", emit("Slice", shape, [0], [axis]), [-1], axis=0)
    (y,) = emit.again(emit("Reshape", x, rows), axis=-1)
    return [emit("Reshape", y, shape)]


@TO_OPSET_13.of("Upsample", "Resize", before=11)
def keep_coordinates(emit: Upgrader) -> Sequence[Value]:
    """Coordinates were asymmetric. The nearest sample lay below in growing, above in shrinking."""
    node, x = emit.node, emit.node.input(0)
    scales = node.optional(1) or emit.constant(node.get("scales"), FLOAT32)

    def resized(source: Value, factors: Value, rounding: str | None) -> Sequence[Value]:
        changes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        return emit.again(source, None, factors, op_type="Resize", **changes)

    if node.get("mode") != "nearest":
        return resized(x, scales, None)
    if node.op_type == "Upsample" or (scales.array is not None and (scales.array >= 1).all()):
        return resized(x, scales, "floor")
    if scales.array is not None and (scales.array <= 1).all():
        return resized(x, scales, "ceil")
    one = np.ones(1, FLOAT32)
    (shrunk,) = resized(x, emit("Min", scales, one), "ceil")
    return resized(shrunk, emit("Max", scales, one), "floor")


@TO_OPSET_13.of("BatchNormalization", before=9)
def spell_out_statistics_per_element(emit: Upgrader) -> Sequence[Value]:
    node = emit.node
    x, scale, bias, mean, variance = map(node.input, range(5))
    if node.get("spatial") or scale.rank == 1:
        return emit.again(*node.operands)
    if any(each.name for each in node.outputs[1:]):
        raise emit.refusal("it has spatial=0, and the outputs of training")
    deviation = emit("Sqrt", emit("Add", variance, _number(node.get("epsilon"), x)))
    scaled = emit("Mul", emit("Sub", x, mean), emit("Div", scale, deviation))
    return [emit("Add", scaled, bias)]


@TO_OPSET_13.of("Scan", before=9)
def scan_each_row(emit: Upgrader) -> Sequence[Value]:
    """The old Scan had a batch as its first axis. A batch whose size nothing fixes must be 1."""
    node = emit.node
    lengths, *operands = node.operands
    if lengths is not None:
        raise emit.refusal("it takes the length of each sequence")
    sizes = (each.shape[0] for each in operands if each and each.shape)
    batch = next((size for size in sizes if isinstance(size, int)), 1)
    parts = [emit.add("Split", [each], {"axis": 0}, batch) for each in operands]
    rows = [
        emit.again(
            *(emit.squeeze(part, 0) for part in row),
            body=node.get("body").clone(node.context),
            scan_input_directions=node.get("directions"),
        )
        for row in zip(*parts, strict=True)
    ]
    return [
        emit("Concat", *(emit.unsqueeze(row, 0) for row in result), axis=0)
        for result in zip(*rows, strict=True)
    ]
