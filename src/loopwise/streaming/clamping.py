"""Recognises frames that are picked by indexes clamped to the input, as when frames are stacked.

x[Clip(i, 0, T - 1)]    =>    Pad(x, edge, before, after)[i + before]
"""

from bisect import bisect_left

from loopwise.graph import Dim, Graph, Node, dims
from loopwise.ops.operands import rank_of, shape_of
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.streaming.counting import LengthEmitter
from loopwise.streaming.formulas import Formula, Formulas
from loopwise.streaming.lengths import TimeAxis

_WIDEST = 256  # Frames of padding.


def clamps_to_pads(graph: Graph, time: TimeAxis) -> None:
    emit, formulas = LengthEmitter(graph, time), Formulas(time, time.shortest())
    for node in graph.nodes():
        is_lookup = node.op_type in ("Gather", "GatherND") and node.schema
        operands = (x for x in node.inputs if x)
        if is_lookup and all(time.is_sized(x) and len(time.axes_of(x)) == 1 for x in operands):
            _rewrite(emit, formulas, node)
    remove_dead_code(graph)


def _rewrite(emit: LengthEmitter, formulas: Formulas, node: Node) -> None:
    x, indices, time = node.input(0), node.input(1), emit.time
    is_nd = node.op_type == "GatherND"
    if is_nd and (node.get("batch_dims") or shape_of(indices)[-1] != 1):
        return
    axis = 0 if is_nd else node.get("axis") % rank_of(x)
    if axis not in time.axes_of(x) or (formula := formulas.of(indices)) is None:
        return
    last = formulas.inward(shape_of(x)[axis]) - 1
    if (free := _unclamped(formula.dim, last)) is None:
        return
    before, after = (_excess(each) for each in (-free, free - last))
    if before is None or after is None or not (is_nd or before or after):
        return
    time.assumptions.add(shape_of(x)[axis] - 1)
    pads = [n * (at == axis) for n in (before, after) for at in range(rank_of(x))]
    padded = emit("Pad", x, pads, mode="edge") if before or after else x
    moved = emit.spelled(formulas, Formula(formula.axes, free + before), indices)
    moved = emit.squeeze(moved, -1) if is_nd else moved
    emit.editor.replace(node.outputs[0], emit("Gather", padded, moved, axis=axis))


def _unclamped(index: Dim, last: Dim) -> Dim | None:
    """What gives `index` when it is clamped to the frames."""
    free = index
    while isinstance(free, dims.Binary) and free.kind != "//":
        limit = 0 if free.kind == "max" else last
        if limit not in (free.left, free.right):
            return None
        free = free.right if free.left == limit else free.left
    return free if dims.at_most(0, index) and dims.at_most(index, last) else None


def _excess(dim: Dim) -> int | None:
    """The least number that `dim` is proved never to pass, and at least 0."""
    least = bisect_left(range(_WIDEST), True, key=lambda n: dims.at_most(dim, n))
    return least if dims.at_most(dim, least) else None
