"""Which axes each family of operators passes through unmixed, in the manner of Einsum.

An operand's axis goes to the result's axis with the same label. One whose label the first result
lacks is mixed: an element of the result depends on the whole of it, or on another part of it.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from loopwise.graph import Node, Value
from loopwise.ops import definition
from loopwise.ops.convolution import Conv, ConvTranspose
from loopwise.ops.elements import GatherElements, GatherND, ScatterElements
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.framing import ShortTimeFourier, Trilu
from loopwise.ops.generators import ConstantOfShape
from loopwise.ops.images import BlockShuffle, Col2Im
from loopwise.ops.indexing import Gather, ScatterND
from loopwise.ops.matmul import Gemm, MatMul
from loopwise.ops.normalization import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    MeanVarianceNormalization,
    Softmax,
)
from loopwise.ops.pooling import Pool
from loopwise.ops.quantization import IntegerConv, IntegerMatMul
from loopwise.ops.recurrent import Recurrent
from loopwise.ops.reduction import ArgExtreme, Cumulative, Reduction
from loopwise.ops.reshaping import Expand, Tile, Transpose
from loopwise.ops.slicing import Concat, Split
from loopwise.streaming.flow import Family, registers

Axes: TypeAlias = Sequence[Hashable]


class Labels(NamedTuple):
    operands: Sequence[Axes]  # Those left out are mixed along every axis.
    results: Sequence[Axes]  # The last also stands for any further results.
    action: str = "mixes"  # What the operator does along a mixed axis.
    remedy: str = "Use an operator that looks a bounded number of frames ahead"


LABELS: dict[Family, Callable[[Node], Labels]] = {}
_RUNNING = "Use a running or windowed statistic"


def _rank(value: Value | None) -> int:
    return (value and value.rank) or 0


def _broadcast(value: Value | None, rank: int) -> range:
    return range(rank - _rank(value), rank)


def _mixing(node: Node, axes: Collection[int], *words: str, operands: int = 1) -> Labels:
    """Operands and results have the same axes, and the operator works along some."""
    rank = _rank(node.input(0))
    mixed = {axis % rank for axis in axes}
    labels = [None if axis in mixed else axis for axis in range(rank)]
    return Labels([labels] * operands, [range(rank)], *words)


@registers(LABELS, Elementwise, Expand, ConstantOfShape, Trilu, "Dropout")
def _elementwise(node: Node) -> Labels:
    rank = _rank(node.outputs[0])
    count = len(node.inputs) if isinstance(definition(node), Elementwise) else 1
    data = [] if node.op_type == "ConstantOfShape" else node.inputs[:count]
    return Labels([_broadcast(value, rank) for value in data], [range(rank)])


@registers(LABELS, Tile)
def _tile(node: Node) -> Labels:
    pairs = enumerate(zip(node.input(0).shape or (), node.outputs[0].shape or (), strict=True))
    return _mixing(node, [axis for axis, (old, new) in pairs if old not in (1, new)], "repeats")


@registers(LABELS, Transpose)
def _transpose(node: Node) -> Labels:
    return Labels([range(_rank(node.input(0)))], [Transpose.perm(node)])


@registers(LABELS, Concat)
def _concat(node: Node) -> Labels:
    return _mixing(node, [node.get("axis")], "joins", operands=len(node.inputs))


@registers(LABELS, Split, "TopK", "Hardmax", "LpNormalization", "DFT")
def _along_axis(node: Node) -> Labels:
    axis = node.get("axis", -2)
    named = node.optional(2) if node.op_type == "DFT" else None
    if named is not None:
        axis = None if named.array is None else named.array.item()
    return _mixing(node, range(_rank(node.input(0))) if axis is None else [axis], "works on")


@registers(LABELS, "QuantizeLinear", "DequantizeLinear")
def _quantize(node: Node) -> Labels:
    is_per_tensor = node.input(1).shape in ((), (1,))
    return _mixing(node, [] if is_per_tensor else [node.get("axis", 1)], "scales")


@registers(LABELS, Cumulative)
def _cumulative(node: Node) -> Labels:
    return _mixing(node, [Cumulative.axis(node)], "runs backwards through", "Run it forwards")


@registers(LABELS, Softmax)
def _softmax(node: Node) -> Labels:
    return _mixing(node, Softmax.axes(node), "normalizes", "Normalize over another axis")


@registers(LABELS, Reduction, ArgExtreme)
def _reduction(node: Node) -> Labels:
    op, rank = definition(node), _rank(node.input(0))
    axes = op.axes(node) if isinstance(op, Reduction) else [node.get("axis") % rank]
    action = "averages" if node.op_type in ("ReduceMean", "GlobalAveragePool") else "reduces"
    labels = _mixing(node, axes, action, _RUNNING)
    kept = [axis for axis in range(rank) if node.get("keepdims", 1) or axis not in axes]
    return labels._replace(results=[kept])


@registers(LABELS, LayerNormalization, "RMSNormalization")
def _layer_normalization(node: Node) -> Labels:
    rank = _rank(node.input(0))
    labels = _mixing(node, range(node.get("axis") % rank, rank), "normalizes", _RUNNING)
    (own,) = labels.operands
    return labels._replace(operands=[own[rank - _rank(value) :] for value in node.inputs])


@registers(LABELS, BatchNormalization)
def _batch_normalization(node: Node) -> Labels:
    is_training = node.get("training_mode", len(node.outputs) > 1)
    axes = range(_rank(node.input(0))) if is_training else range(1, 1 + _rank(node.input(1)))
    return _mixing(node, axes, "normalizes", "Export the model in evaluation mode")


@registers(LABELS, InstanceNormalization, GroupNormalization)
def _instance_normalization(node: Node) -> Labels:
    return _mixing(node, range(1, _rank(node.input(0))), "normalizes", _RUNNING)


@registers(LABELS, MeanVarianceNormalization)
def _mean_variance_normalization(node: Node) -> Labels:
    return _mixing(node, MeanVarianceNormalization.axes(node), "normalizes", _RUNNING)


@registers(LABELS, "LRN")
def _local_response(node: Node) -> Labels:
    return _mixing(node, [1], "normalizes")


@registers(LABELS, Conv, IntegerConv, ConvTranspose, Pool, ShortTimeFourier, BlockShuffle, Col2Im)
def _per_batch(node: Node) -> Labels:
    own = [0, *[None] * (_rank(node.input(0)) - 1)]
    return Labels([own], [range(_rank(node.outputs[0]))])


@registers(LABELS, Gather)
def _gather(node: Node) -> Labels:
    rank, extra = _rank(node.input(0)), _rank(node.input(1))
    axis = node.get("axis") % rank
    data = [*range(axis), None, *range(axis + extra, rank + extra - 1)]
    return Labels(
        [data, range(axis, axis + extra)],
        [range(rank + extra - 1)],
        "picks frames from",
        "Take frames with Slice, at a fixed distance from each output",
    )


@registers(LABELS, GatherElements)
def _gather_elements(node: Node) -> Labels:
    labels = _mixing(node, [node.get("axis")], "picks frames from")
    return labels._replace(operands=[*labels.operands, *labels.results])


@registers(LABELS, ScatterElements)
def _scatter_elements(node: Node) -> Labels:
    """Indices do not broadcast: where they are short, only the first elements are written."""
    pairs = enumerate(zip(node.input(0).shape or (), node.input(1).shape or (), strict=True))
    short = [axis for axis, (whole, part) in pairs if isinstance(part, int) and part != whole]
    return _mixing(node, [node.get("axis"), *short], "indexes", operands=3)


@registers(LABELS, GatherND)
def _gather_slices(node: Node) -> Labels:
    axes, outer, rank = (
        GatherND.indexed_axes(node),
        _rank(node.input(1)) - 1,
        _rank(node.outputs[0]),
    )
    data = [*range(axes.start), *[None] * len(axes), *range(outer, rank)]
    return Labels([data, range(outer)], [range(rank)], "picks frames from")


@registers(LABELS, ScatterND)
def _scatter_slices(node: Node) -> Labels:
    *outer, depth = node.input(1).shape or (0,)
    rank = _rank(node.input(0))
    rest = range(depth, rank) if isinstance(depth, int) else ()
    data, updates = ([*[None] * count, *rest] for count in (rank - len(rest), len(outer)))
    return Labels([data, (), updates], [range(rank)], "indexes")


@registers(LABELS, "OneHot")
def _one_hot(node: Node) -> Labels:
    rank = _rank(node.outputs[0])
    return Labels([[at for at in range(rank) if at != node.get("axis") % rank]], [range(rank)])


@registers(LABELS, MatMul, IntegerMatMul)
def _matmul(node: Node) -> Labels:
    second = 3 if node.op_type == "QLinearMatMul" else 1
    left, right = _rank(node.input(0)), _rank(node.input(second))
    batch = range(max(left, right, 2) - 2)
    rows, columns = ["row"] * (left > 1), ["column"] * (right > 1)
    operands = [
        [*batch[len(batch) - max(left - 2, 0) :], *rows, "sum"],
        *[()] * (second - 1),
        [*batch[len(batch) - max(right - 2, 0) :], "sum", *columns],
    ]
    return Labels(operands, [[*batch, *rows, *columns]], "sums")


@registers(LABELS, Gemm)
def _gemm(node: Node) -> Labels:
    left = [0, "sum"][:: -1 if node.get("transA") else 1]
    right = ["sum", 1][:: -1 if node.get("transB") else 1]
    return Labels([left, right, _broadcast(node.optional(2), 2)], [range(2)], "sums")


@registers(LABELS, "Einsum")
def _einsum(node: Node) -> Labels:
    given, arrow, result = node.get("equation").replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))

    def spelled(term: str, value: Value | None) -> Axes:
        left, _, right = term.partition("...")
        return [*left, *range(len(left + right) - _rank(value), 0), *right]

    operands = [spelled(*pair) for pair in zip(given.split(","), node.inputs, strict=True)]
    return Labels(operands, [spelled(result, node.outputs[0])], "sums")


@registers(LABELS, Recurrent)
def _recurrent(node: Node) -> Labels:
    """Time may be the batch, while the recurrence runs over another axis."""
    pair: Axes = ["batch", None] if node.get("layout", 0) else [None, "batch"]
    state = [*pair, None]
    sequence = [*pair, None, None] if node.get("layout", 0) else [None, *state]
    return Labels(
        [state, (), (), (), ["batch"], state, state],
        [sequence, state],
        "runs backwards through",
        "Use a forward recurrence",
    )
