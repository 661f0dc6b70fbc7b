"""Separates the input's share of a sum from the state's, so that it can leave the loop.

Concat(x, h) @ w + b    =>    h @ w[n:] + (x @ w[:n] + b)
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import groupby

from loopwise.graph import Node, Value, dims
from loopwise.ops.emitter import Emitter
from loopwise.ops.operands import rank_of, shape_of
from loopwise.recurrence.cycles import Cycles
from loopwise.recurrence.form import Recurrence, drop_unused

_PRODUCTS = ("MatMul", "Gemm", "Conv")


def split_projections(loop: Recurrence) -> None:
    emit = Emitter(loop.body)
    _detach_addends(emit, loop)
    cycles = Cycles(loop)
    for node in loop.body.nodes():
        if node.op_type in _PRODUCTS and node.schema and _is_real(node):
            for slot in range(1 if node.op_type == "Conv" else 2):
                if total := _split_product(emit, cycles, node, slot):
                    emit.editor.replace(node.outputs[0], total)
                    break
    drop_unused(loop.body, loop.captures)
    _gather_addends(emit, Cycles(loop))
    drop_unused(loop.body, loop.captures)


def _detach_addends(emit: Emitter, loop: Recurrence) -> None:
    """A Gemm may add the state's product to the input's, and would so tie it to the cycle."""
    products = [node for node in loop.body.nodes() if node.op_type == "Gemm" and node.version >= 11]
    if not products:
        return
    cycles = Cycles(loop)
    for node in products:
        addend = node.optional(2)
        if addend and node.get("beta") == 1 and _is_real(node) and cycles.is_on_cycle(node):
            emit.editor.replace_node(node, [emit("Add", *emit.like(node, node.inputs[:2]), addend)])


def _is_real(node: Node) -> bool:
    values = [value for value in (*node.inputs, *node.outputs) if value]
    return all(v.shape is not None and v.dtype in ("float32", "float64") for v in values)


def _summed_axis(node: Node, slot: int) -> int:
    rank = rank_of(node.input(slot))
    if node.op_type == "Conv":
        return 1
    if node.op_type == "Gemm":
        return int(bool(node.get(("transA", "transB")[slot])) == bool(slot))
    return max(rank - 1 - slot, 0)


def _split_product(emit: Emitter, cycles: Cycles, node: Node, slot: int) -> Value | None:
    concat, weights = node.input(slot).producer, node.input(1 - slot)
    if concat is None or concat.op_type != "Concat" or not concat.schema:
        return None
    axis = concat.get("axis") % rank_of(node.input(slot))
    if axis != _summed_axis(node, slot) or node.get("group", 1) != 1:
        return None
    parts = [value for value in concat.inputs if value]
    runs = [(k, list(run)) for k, run in groupby(parts, lambda v: cycles.feeds_back(v, node))]
    sizes = dims.static(shape_of(part)[axis] for part in parts)
    if len(runs) == 1 or sizes is None or 0 in sizes or cycles.feeds_back(weights, node):
        return None
    terms: dict[bool, list[Value]] = {False: [], True: []}
    first: dims.Dim = 0
    for is_recurrent, run in runs:
        joined = emit.concat(run, axis)
        end = first + shape_of(joined)[axis]
        operands: list[Value | None] = [joined]
        operands.insert(1 - slot, emit.cut(weights, first, end, _summed_axis(node, 1 - slot)))
        if not is_recurrent and not terms[False]:
            operands += node.inputs[2:]
        elif node.op_type == "Gemm" and node.version < 11:
            return None  # Its bias is not optional.
        terms[is_recurrent] += emit.like(node, operands)
        first = end
    return reduce(partial(emit, "Add"), terms[False] + terms[True])


def _gather_addends(emit: Emitter, cycles: Cycles) -> None:
    """Regroup sums around a recurrent product, whose own order of addition is free anyway."""
    sums: dict[Value, tuple[Value, Value]] = {}  # The recurrent term, and the sum of all others.
    for node in emit.graph.nodes():
        if node.op_type != "Add" or not node.schema or not _is_real(node):
            continue
        is_recurrent: Callable[[Value], bool] = partial(cycles.feeds_back, reader=node)
        inner, other = sorted(
            (node.input(0), node.input(1)), key=lambda v: not (v in sums or is_recurrent(v))
        )
        if other in sums or is_recurrent(other):
            continue
        if inner in sums and len(inner.uses) == 1:
            product, rest = sums[inner]
            rest = emit("Add", rest, other)
            total = emit("Add", product, rest)
            emit.editor.replace(node.outputs[0], total)
            sums[total] = product, rest
        elif is_recurrent(inner) and inner.producer and inner.producer.op_type in _PRODUCTS:
            sums[node.outputs[0]] = inner, other
