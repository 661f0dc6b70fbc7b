"""Raises opsets 13 to 20 to opset 21, in which the operators of ONNX Runtime are expanded.

ReduceMean<axes=[1]>(x)    =>    ReduceMean(x, [1])
"""

from collections.abc import Sequence

from loopwise.frontends.onnx.upgrading import Upgrader, Upgrades
from loopwise.graph import Value

TO_OPSET_21 = Upgrades(21, adopted={"LayerNormalization"})
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_SAMPLINGS = {"bilinear": "linear", "bicubic": "cubic"}


@TO_OPSET_21.of(*(f"Reduce{name}" for name in _REDUCTIONS), before=18)
def feed_axes(emit: Upgrader) -> Sequence[Value]:
    return emit.again(emit.node.input(0), emit.node.get("axes") or None)


@TO_OPSET_21.of("Split", before=18)
def count_parts(emit: Upgrader) -> Sequence[Value]:
    node = emit.node
    return emit.again(*node.operands, num_outputs=None if node.optional(1) else len(node.outputs))


@TO_OPSET_21.of("DFT", before=20)
def feed_axis(emit: Upgrader) -> Sequence[Value]:
    return emit.again(emit.node.input(0), emit.node.optional(1), emit.node.get("axis"))


@TO_OPSET_21.of("GridSample", before=20)
def rename_sampling(emit: Upgrader) -> Sequence[Value]:
    mode = emit.node.get("mode")
    return emit.again(*emit.node.operands, mode=_SAMPLINGS.get(mode, mode))


@TO_OPSET_21.of("RoiAlign", before=16)
def keep_regions_unshifted(emit: Upgrader) -> Sequence[Value]:
    return emit.again(*emit.node.operands, coordinate_transformation_mode="output_half_pixel")


@TO_OPSET_21.of("BatchNormalization", before=14)
def refuse_training(emit: Upgrader) -> Sequence[Value]:
    if len(emit.node.outputs) > 1:
        raise emit.refusal("it has the outputs of training")
    return emit.again(*emit.node.operands)


@TO_OPSET_21.of("GroupNormalization", before=21)
def spread_over_channels(emit: Upgrader) -> Sequence[Value]:
    """It had one scale and one bias for each group."""
    x, groups = emit.node.input(0), emit.node.get("num_groups")
    members = emit("Div", emit("Shape", x, start=1, end=2), [groups])
    table = emit("Concat", [groups], members, axis=0)
    spread = (emit("Expand", emit.unsqueeze(emit.node.input(at), 1), table) for at in (1, 2))
    return emit.again(x, *(emit("Reshape", each, [-1]) for each in spread))
