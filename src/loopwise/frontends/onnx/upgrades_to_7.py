"""Raises opsets 1 to 6 to opset 7, the oldest that operators are defined for.

Nothing is inferred yet, so what depends on a rank is computed from shapes, and folded later.

Mul<broadcast=1, axis=1>(x[N, C, H, W], s[C])    =>    Mul(x, Reshape(s, [C, 1, 1]))
"""

from collections.abc import Sequence

from onnx import TensorProto

from loopwise.frontends.onnx.upgrading import Upgrader, Upgrades
from loopwise.graph import Array, Value, Weights

TO_OPSET_7 = Upgrades(7)
_END = 2**31 - 1


def _constant(value: Value) -> Array | None:
    node = value.producer
    weights = node.get("value") if node and node.op_type == "Constant" else value.weights
    return weights.array if isinstance(weights, Weights) else None


def _rank(emit: Upgrader, value: Value) -> Value:
    return emit("Shape", emit("Shape", value))


def _with_trailing_ones(emit: Upgrader, value: Value, count: Value) -> Value:
    """`value` with `count` more axes of size 1, or with none if that is negative."""
    at_least_0 = emit("Div", emit("Add", count, emit("Abs", count)), [2])
    ones = emit("Tile", [1], at_least_0)
    return emit("Reshape", value, emit("Concat", emit("Shape", value), ones, axis=0))


@TO_OPSET_7.of(
    *("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Greater", "Less", "And", "Or", "Xor"), before=7
)
def align_at_axis(emit: Upgrader) -> Sequence[Value]:
    """With `axis`, the second operand starts at that axis of the first."""
    a, b, axis = emit.node.input(0), emit.node.input(1), emit.node.get("axis")
    if axis is not None:
        spanned = [-axis] if axis < 0 else emit("Sub", _rank(emit, a), [axis])
        b = _with_trailing_ones(emit, b, emit("Sub", spanned, _rank(emit, b)))
    return emit.again(a, b)


@TO_OPSET_7.of("PRelu", before=7)
def put_slopes_on_channels(emit: Upgrader) -> Sequence[Value]:
    """A vector with one slope for each channel lies along axis 1, as PyTorch and Caffe2 mean it."""
    x, slope = emit.node.input(0), emit.node.input(1)
    fixed = _constant(slope)
    if fixed is not None and (fixed.ndim != 1 or fixed.size == 1):
        return emit.again(x, slope)
    sizes = emit("Concat", emit("Shape", x), [1], axis=0)
    count = emit("Sub", _rank(emit, x), [2])
    for pair in ((_rank(emit, slope), [1]), (emit("Size", slope), emit("Gather", sizes, [1]))):
        holds = emit("Cast", emit("Equal", *pair), to=TensorProto.INT64)
        count = emit("Mul", count, holds)
    return emit.again(x, _with_trailing_ones(emit, slope, count))


@TO_OPSET_7.of("BatchNormalization", before=7)
def choose_statistics_by_outputs(emit: Upgrader) -> Sequence[Value]:
    """Now only the further outputs ask for the batch's statistics. Exporters left `is_test` out."""
    node = emit.node
    is_test = node.attributes.get("is_test", not any(each.name for each in node.outputs[1:]))
    if is_test and any(each.uses for each in node.outputs[1:]):
        raise emit.refusal("it is in test mode, but its statistics are read")
    scale = _constant(node.input(1))
    is_per_channel = (node.input(1).rank if scale is None else scale.ndim) == 1
    attributes = {name: node.attributes.get(name) for name in ("epsilon", "momentum", "spatial")}
    if is_test and is_per_channel:
        attributes["spatial"] = None
    results = emit.add(node.op_type, node.operands, attributes, 1 if is_test else 5)
    for number, result in enumerate(results):
        result.name = f"{node.outputs[0].name}/statistic {number}"  # A blank one means test mode.
    return results


@TO_OPSET_7.of("Dropout", before=7)
def require_test_mode(emit: Upgrader) -> Sequence[Value]:
    if emit.node.attributes.get("is_test") == 0 and emit.node.get("ratio"):
        raise emit.refusal("it has is_test=0, so it drops elements at random")
    return emit.again(*emit.node.operands)


@TO_OPSET_7.of("Cast", before=6)
def number_the_type(emit: Upgrader) -> Sequence[Value]:
    name = emit.node.get("to").upper()
    if name not in TensorProto.DataType.keys():  # noqa: SIM118 (It is no mapping.)
        raise emit.refusal(f'there is no type "{name}"')
    return emit.again(*emit.node.operands, to=TensorProto.DataType.Value(name))


@TO_OPSET_7.of("Concat", before=4)
def join_channels_by_default(emit: Upgrader) -> Sequence[Value]:
    return emit.again(*emit.node.operands, axis=emit.node.get("axis", 1))


@TO_OPSET_7.of("Selu", before=6)
def keep_rounded_defaults(emit: Upgrader) -> Sequence[Value]:
    node = emit.node
    return emit.again(*node.operands, alpha=node.get("alpha"), gamma=node.get("gamma"))


@TO_OPSET_7.of("LpPool", "GlobalLpPool", before=2)
def make_power_whole(emit: Upgrader) -> Sequence[Value]:
    if (power := emit.node.get("p")) % 1:
        raise emit.refusal(f"its p of {power} is no whole number")
    return emit.again(*emit.node.operands, p=int(power))


@TO_OPSET_7.of("Pad", before=2)
def rename_paddings(emit: Upgrader) -> Sequence[Value]:
    return emit.again(*emit.node.operands, pads=emit.node.get("paddings"))


@TO_OPSET_7.of("Reshape", before=5)
def feed_shape(emit: Upgrader) -> Sequence[Value]:
    return emit.again(emit.node.input(0), emit.node.get("shape", ()))


@TO_OPSET_7.of("Split", before=2)
def fix_lengths(emit: Upgrader) -> Sequence[Value]:
    given = emit.node.optional(1)
    lengths = emit.node.get("split") if given is None else _fixed_integers(emit, given)
    return emit.again(emit.node.input(0), split=lengths)


@TO_OPSET_7.of("Tile", before=6)
def repeat_each_axis(emit: Upgrader) -> Sequence[Value]:
    x = emit.node.input(0)
    axes = _fixed_integers(emit, emit.node.input(2))
    if len(axes) != 1:
        raise emit.refusal("it must repeat along one axis")
    count = emit("Reshape", emit("Cast", emit.node.input(1), to=TensorProto.INT64), [1])
    ones = emit("Tile", [1], _rank(emit, x))
    before = emit("Slice", ones, starts=(0,), ends=axes)
    after = emit("Slice", ones, starts=(axes[0] + 1 or _END,), ends=(_END,))
    return emit.again(x, emit("Concat", before, count, after, axis=0))


@TO_OPSET_7.of("Upsample", before=7)
def scale_each_axis(emit: Upgrader) -> Sequence[Value]:
    node = emit.node
    scales = (1.0, 1.0, node.get("height_scale"), node.get("width_scale"))
    return emit.again(node.input(0), scales=scales, mode=node.get("mode").removeprefix("bi"))


def _fixed_integers(emit: Upgrader, value: Value) -> tuple[int, ...]:
    if (array := _constant(value)) is None:
        raise emit.refusal(f"its operand {value} must be a constant")
    return tuple(map(int, array.flat))
