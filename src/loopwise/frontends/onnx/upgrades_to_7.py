"""From opsets 1 to 6 to opset 7, the oldest that operators are defined for.

Nothing is inferred yet, so what depends on a rank is computed from shapes, and folded later.

Mul<broadcast=1, axis=1>(x[N, C, H, W], s[C])    =>    Mul(x, Reshape(s, [C, 1, 1]))
"""

from collections.abc import Sequence

from onnx import TensorProto

from loopwise.frontends.onnx.upgrading import Site, Upgrades
from loopwise.graph import Array, Value, Weights

TO_OPSET_7 = Upgrades(7)
_END = 2**31 - 1


def _constant(value: Value) -> Array | None:
    node = value.producer
    weights = node.get("value") if node and node.op_type == "Constant" else value.weights
    return weights.array if isinstance(weights, Weights) else None


def _rank(site: Site, value: Value) -> Value:
    return site.add("Shape", site.add("Shape", value))


def _with_trailing_ones(site: Site, value: Value, count: Value) -> Value:
    """`value` with `count` more axes of size 1, or with none if that is negative."""
    at_least_0 = site.add("Div", site.add("Add", count, site.add("Abs", count)), [2])
    ones = site.add("Tile", [1], at_least_0)
    return site.add("Reshape", value, site.add("Concat", site.add("Shape", value), ones, axis=0))


@TO_OPSET_7.of(
    *("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Greater", "Less", "And", "Or", "Xor"), before=7
)
def align_at_axis(site: Site) -> Sequence[Value]:
    """With `axis`, the second operand starts at that axis of the first."""
    a, b, axis = site.node.input(0), site.node.input(1), site.node.get("axis")
    if axis is not None:
        spanned = [-axis] if axis < 0 else site.add("Sub", _rank(site, a), [axis])
        b = _with_trailing_ones(site, b, site.add("Sub", spanned, _rank(site, b)))
    return site.like(a, b)


@TO_OPSET_7.of("PRelu", before=7)
def put_slopes_on_channels(site: Site) -> Sequence[Value]:
    """A vector with one slope for each channel lies along axis 1, as PyTorch and Caffe2 mean it."""
    x, slope = site.node.input(0), site.node.input(1)
    fixed = _constant(slope)
    if fixed is not None and (fixed.ndim != 1 or fixed.size == 1):
        return site.like(x, slope)
    sizes = site.add("Concat", site.add("Shape", x), [1], axis=0)
    count = site.add("Sub", _rank(site, x), [2])
    for pair in (
        (_rank(site, slope), [1]),
        (site.add("Size", slope), site.add("Gather", sizes, [1])),
    ):
        holds = site.add("Cast", site.add("Equal", *pair), to=TensorProto.INT64)
        count = site.add("Mul", count, holds)
    return site.like(x, _with_trailing_ones(site, slope, count))


@TO_OPSET_7.of("BatchNormalization", before=7)
def choose_statistics_by_outputs(site: Site) -> Sequence[Value]:
    """Now only the further outputs ask for the batch's statistics. Exporters left `is_test` out."""
    node = site.node
    is_test = node.attributes.get("is_test", not any(each.name for each in node.outputs[1:]))
    if is_test and any(each.uses for each in node.outputs[1:]):
        raise site.refusal("it is in test mode, but its statistics are read")
    scale = _constant(node.input(1))
    is_per_channel = (node.input(1).rank if scale is None else scale.ndim) == 1
    attributes = {name: node.attributes.get(name) for name in ("epsilon", "momentum", "spatial")}
    if is_test and is_per_channel:
        attributes["spatial"] = None
    results = site.add_several(node.op_type, node.operands, attributes, 1 if is_test else 5)
    for number, result in enumerate(results):
        result.name = f"{node.outputs[0].name}/statistic {number}"  # A blank one means test mode.
    return results


@TO_OPSET_7.of("Dropout", before=7)
def require_test_mode(site: Site) -> Sequence[Value]:
    if site.node.attributes.get("is_test") == 0 and site.node.get("ratio"):
        raise site.refusal("it has is_test=0, so it drops elements at random")
    return site.like(*site.node.operands)


@TO_OPSET_7.of("Cast", before=6)
def number_the_type(site: Site) -> Sequence[Value]:
    name = site.node.get("to").upper()
    if name not in TensorProto.DataType.keys():  # noqa: SIM118 (It is no mapping.)
        raise site.refusal(f'there is no type "{name}"')
    return site.like(*site.node.operands, to=TensorProto.DataType.Value(name))


@TO_OPSET_7.of("Concat", before=4)
def join_channels_by_default(site: Site) -> Sequence[Value]:
    return site.like(*site.node.operands, axis=site.node.get("axis", 1))


@TO_OPSET_7.of("Selu", before=6)
def keep_rounded_defaults(site: Site) -> Sequence[Value]:
    node = site.node
    return site.like(*node.operands, alpha=node.get("alpha"), gamma=node.get("gamma"))


@TO_OPSET_7.of("LpPool", "GlobalLpPool", before=2)
def make_power_whole(site: Site) -> Sequence[Value]:
    if (power := site.node.get("p")) % 1:
        raise site.refusal(f"its p of {power} is no whole number")
    return site.like(*site.node.operands, p=int(power))


@TO_OPSET_7.of("Pad", before=2)
def rename_paddings(site: Site) -> Sequence[Value]:
    return site.like(*site.node.operands, pads=site.node.get("paddings"))


@TO_OPSET_7.of("Reshape", before=5)
def feed_shape(site: Site) -> Sequence[Value]:
    return site.like(site.node.input(0), site.node.get("shape", ()))


@TO_OPSET_7.of("Split", before=2)
def fix_lengths(site: Site) -> Sequence[Value]:
    given = site.node.optional(1)
    lengths = site.node.get("split") if given is None else _fixed_integers(site, given)
    return site.like(site.node.input(0), split=lengths)


@TO_OPSET_7.of("Tile", before=6)
def repeat_each_axis(site: Site) -> Sequence[Value]:
    x = site.node.input(0)
    axes = _fixed_integers(site, site.node.input(2))
    if len(axes) != 1:
        raise site.refusal("it must repeat along one axis")
    count = site.add("Reshape", site.add("Cast", site.node.input(1), to=TensorProto.INT64), [1])
    ones = site.add("Tile", [1], _rank(site, x))
    before = site.add("Slice", ones, starts=(0,), ends=axes)
    after = site.add("Slice", ones, starts=(axes[0] + 1 or _END,), ends=(_END,))
    return site.like(x, site.add("Concat", before, count, after, axis=0))


@TO_OPSET_7.of("Upsample", before=7)
def scale_each_axis(site: Site) -> Sequence[Value]:
    node = site.node
    scales = (1.0, 1.0, node.get("height_scale"), node.get("width_scale"))
    return site.like(node.input(0), scales=scales, mode=node.get("mode").removeprefix("bi"))


def _fixed_integers(site: Site, value: Value) -> tuple[int, ...]:
    if (array := _constant(value)) is None:
        raise site.refusal(f"its operand {value} must be a constant")
    return tuple(map(int, array.flat))
