"""From opsets 7 to 12 to opset 13, in which streams are written. The graph must be inferred.

Softmax<axis=1>(x[N, H, W])    =>    Reshape(Softmax<axis=-1>(Reshape(x, [N, -1])), Shape(x))
"""

from collections.abc import Sequence

import numpy as np

from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.frontends.onnx.upgrading import Site, Upgrades
from loopwise.graph import Array, DType, Value
from loopwise.graph.types import CODE_OF_DTYPE, FLOAT32, INT64

TO_OPSET_13 = Upgrades(13)
_NO_CLASS = 1 << 30


def _dtype(value: Value) -> DType:
    """Behind a custom operator it is a guess, and a wrong one is refused as a mix of types."""
    declared = dtype_of(value.origin.type.tensor_type.elem_type) if value.origin else None
    return next(each for each in (value.dtype, declared, FLOAT32) if each is not None)


def _number(number: float | None, like: Value) -> Array | None:
    with np.errstate(over="ignore"):
        return None if number is None else np.array(number).astype(_dtype(like))


@TO_OPSET_13.of("ReduceSum", "Squeeze", "Unsqueeze", before=13)
def feed_axes(site: Site) -> Sequence[Value]:
    return site.like(site.node.input(0), site.node.get("axes") or None)


@TO_OPSET_13.of("Split", before=13)
def feed_lengths(site: Site) -> Sequence[Value]:
    return site.like(site.node.input(0), site.node.get("split") or None)


@TO_OPSET_13.of("Slice", before=10)
def feed_bounds(site: Site) -> Sequence[Value]:
    return site.like(site.node.input(0), *map(site.node.get, ("starts", "ends", "axes")))


@TO_OPSET_13.of("TopK", before=10)
def feed_count(site: Site) -> Sequence[Value]:
    return site.like(site.node.input(0), [site.node.get("k")])


@TO_OPSET_13.of("Clip", before=11)
def feed_limits(site: Site) -> Sequence[Value]:
    x = site.node.input(0)
    return site.like(x, *(_number(site.node.get(name), x) for name in ("min", "max")))


@TO_OPSET_13.of("Pad", before=11)
def feed_margins(site: Site) -> Sequence[Value]:
    node, x = site.node, site.node.input(0)
    filler = node.attributes.get("value") if node.get("mode") == "constant" else None
    return site.like(x, node.get("pads"), _number(filler, x))


@TO_OPSET_13.of("Scatter", before=13)
def rename_scatter(site: Site) -> Sequence[Value]:
    return site.like(*site.node.operands, op_type="ScatterElements")


@TO_OPSET_13.of("Dropout", before=12)
def keep_type_of_mask(site: Site) -> Sequence[Value]:
    """The ratio goes, as it means nothing outside training."""
    x = site.node.input(0)
    y, *masks = site.like(x)
    if site.node.version < 10:
        masks = [site.add("Cast", mask, to=CODE_OF_DTYPE[_dtype(x)]) for mask in masks]
    return [y, *masks]


@TO_OPSET_13.of("OneHot", before=11)
def leave_negative_classes_out(site: Site) -> Sequence[Value]:
    """They would now count from the end."""
    indices, *rest = site.node.operands
    whole = site.add("Cast", indices, to=CODE_OF_DTYPE[INT64])
    is_negative = site.add("Less", whole, np.array(0, INT64))
    return site.like(site.add("Where", is_negative, np.array(_NO_CLASS, INT64), whole), *rest)


@TO_OPSET_13.of("Softmax", "LogSoftmax", "Hardmax", before=13)
def join_trailing_axes(site: Site) -> Sequence[Value]:
    """They worked on all the axes from the named one on, and now work on one."""
    x, axis = site.node.input(0), site.node.get("axis")
    if axis == -1 or axis + 1 == x.rank:
        return site.like(x, axis=-1)
    shape = site.add("Shape", x)
    rows = site.add("Concat", site.add("Slice", shape, [0], [axis]), [-1], axis=0)
    (y,) = site.like(site.add("Reshape", x, rows), axis=-1)
    return [site.add("Reshape", y, shape)]


@TO_OPSET_13.of("Upsample", "Resize", before=11)
def keep_coordinates(site: Site) -> Sequence[Value]:
    """Coordinates were asymmetric. The nearest sample lay below in growing, above in shrinking."""
    node, x = site.node, site.node.input(0)
    scales = node.optional(1) or Value.constant(np.array(node.get("scales"), FLOAT32))

    def resized(source: Value, factors: Value, rounding: str | None) -> Sequence[Value]:
        changes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        return site.like(source, None, factors, op_type="Resize", **changes)

    if node.get("mode") != "nearest":
        return resized(x, scales, None)
    if node.op_type == "Upsample" or (scales.array is not None and (scales.array >= 1).all()):
        return resized(x, scales, "floor")
    if scales.array is not None and (scales.array <= 1).all():
        return resized(x, scales, "ceil")
    one = np.ones(1, FLOAT32)
    (shrunk,) = resized(x, site.add("Min", scales, one), "ceil")
    return resized(shrunk, site.add("Max", scales, one), "floor")


@TO_OPSET_13.of("BatchNormalization", before=9)
def spell_out_statistics_per_element(site: Site) -> Sequence[Value]:
    node = site.node
    x, scale, bias, mean, variance = map(node.input, range(5))
    if node.get("spatial") or scale.rank == 1:
        return site.like(*node.operands)
    if any(each.name for each in node.outputs[1:]):
        raise site.refusal("it has spatial=0, and the outputs of training")
    deviation = site.add("Sqrt", site.add("Add", variance, _number(node.get("epsilon"), x)))
    scaled = site.add("Mul", site.add("Sub", x, mean), site.add("Div", scale, deviation))
    return [site.add("Add", scaled, bias)]


@TO_OPSET_13.of("Scan", before=9)
def scan_each_row(site: Site) -> Sequence[Value]:
    """Its operands had a batch as their first axis. One whose size nothing fixes must be 1."""
    node = site.node
    lengths, *operands = node.operands
    if lengths is not None:
        raise site.refusal("it takes the length of each sequence")
    sizes = (each.shape[0] for each in operands if each and each.shape)
    batch = next((size for size in sizes if isinstance(size, int)), 1)
    parts = [site.add_several("Split", [each], {"axis": 0}, batch) for each in operands]
    rows = [
        site.like(
            *(site.add("Squeeze", part, [0]) for part in row),
            body=node.get("body").clone(node.context),
            scan_input_directions=node.get("directions"),
        )
        for row in zip(*parts, strict=True)
    ]
    return [
        site.add("Concat", *(site.add("Unsqueeze", row, [0]) for row in result), axis=0)
        for result in zip(*rows, strict=True)
    ]
