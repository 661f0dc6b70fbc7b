"""Function bodies for operators whose results are sized by data, and that the standard gives none.

Each packs the chosen places at the front of a tensor of fixed size, and slices it at their count.
The count then ends a stage of the program, as any other computed size does.
"""

from collections.abc import Callable

import onnx
import onnx.parser

from loopwise.graph import Node
from loopwise.graph.types import BOOL, CODE_OF_DTYPE

_NUMBERS = """
    zero = Constant<value_int=0>()
    one = Constant<value_int=1>()
    first = Constant<value_ints=[0]>()
    second = Constant<value_ints=[1]>()
"""
# From `mask`, of any shape, to `chosen`: the flat places at which it is true, each in the position
# that `before` gives it.
_PACKED = """
    size = Size(mask)
    length = Unsqueeze(size, first)
    flat = Reshape<allowzero=1>(mask, length)
    ones = Cast<to=7>(flat)
    count = ReduceSum(ones)
    {before}
    slots = Where(flat, before, count)
    places = Range(zero, size, one)
    room = Add(length, one)
    blank = Expand(zero, room)
    packed = ScatterElements(blank, slots, places)
    chosen = Slice(packed, first, count)
"""
_CHOSEN = _PACKED.format(before="before = CumSum<exclusive=1>(ones, zero)")
# From `chosen` to `coordinates` in `mask`, with a row for each axis.
_COORDINATES = """
    shape = Shape(mask)
    sizes = Max(shape, one)
    rank = Size(shape)
    axes = Range(zero, rank, one)
    rows = Unsqueeze(axes, second)
    is_later = Less(rows, axes)
    factors = Where(is_later, sizes, one)
    strides = ReduceProd(factors, second)
    periods = Unsqueeze(sizes, second)
    steps = Div(chosen, strides)
    coordinates = Mod(steps, periods)
"""
# An attribute of ours, on the call that a body makes of its own operator. That call is lowered.
INNER_CALL = "__turns"


def _non_zero(_: Node) -> str:
    return f"(x) => (coordinates) {{ {_NUMBERS} mask = Cast<to=9>(x) {_CHOSEN} {_COORDINATES} }}"


def _non_max_suppression(node: Node) -> str:
    before = """
        earlier = CumSum<exclusive=1>(ones, zero)
        grid = Shape(mask)
        table = Reshape<allowzero=1>(earlier, grid)
        last = Constant<value_ints=[2]>()
        in_earlier_classes = Slice(table, first, second, last)
        positions = Add(in_earlier_classes, turns)
        before = Reshape<allowzero=1>(positions, length)
    """
    form = f"{INNER_CALL}=1, center_point_box={node.get('center_point_box')}"
    return f"""(boxes, scores, limit, overlap, least) => (y) {{
        {_NUMBERS}
        turns = NonMaxSuppression<{form}>(boxes, scores, limit, overlap, least)
        mask = GreaterOrEqual(turns, zero)
        {_PACKED.format(before=before)}
        {_COORDINATES}
        y = Transpose(coordinates)
    }}"""


def _unique(node: Node) -> str | None:
    """Sorts the rows, which are single elements if there is no axis, and keeps each run's first."""
    x, axis = node.input(0), node.get("axis")
    keys = "Cast<to=2>" if x.dtype == BOOL else "Identity"
    if axis is None:
        ordering = f"""
            total = Size(x)
            line = Unsqueeze(total, first)
            source = Reshape<allowzero=1>(x, line)
            numbers = Range(zero, total, one)
            keys = {keys}(source)
            in_order, order = TopK<largest=0>(keys, line)
            lines = Unsqueeze(in_order, second)
        """
    elif x.rank is None or not -x.rank <= axis < x.rank:
        return None
    else:
        axis %= x.rank
        ordering = f"""
            source = Identity(x)
            turned = Transpose<perm={[axis, *(at for at in range(x.rank) if at != axis)]}>(x)
            table = Flatten(turned)
            keys = {keys}(table)
            line = Shape<end=1>(keys)
            total = Squeeze(line)
            widths = Shape<start=1>(keys)
            width = Squeeze(widths)
            numbers = Range(zero, total, one)
            last = Sub(width, one)
            order = Loop(width, "", numbers) <body = by_column (i, go, old) => (again, new) {{
                again = Identity(go)
                place = Sub(last, i)
                column = Gather<axis=1>(keys, place)
                entries = Gather(column, old)
                in_order, moves = TopK<largest=0>(entries, line)
                new = Gather(old, moves)
            }}>
            lines = Gather(keys, order)
        """
    arranging = """
        kinds = Shape(firsts)
        indices, arrangement = TopK<largest=0>(firsts, kinds)
        counts = Gather(lengths, arrangement)
        ascending, renumbering = TopK<largest=0>(arrangement, kinds)
        inverse = Gather(renumbering, groups)
    """
    as_sorted = "indices = Identity(firsts) counts = Identity(lengths) inverse = Identity(groups)"
    return f"""(x) => (y, indices, inverse, counts) {{
        {_NUMBERS}
        {ordering}
        previous = Sub(numbers, one)
        above = Gather(lines, previous)
        same = Equal(lines, above)
        is_number = Equal(lines, lines)
        was_number = Equal(above, above)
        has_number = Or(is_number, was_number)
        unequal = Not(same)
        differs = And(unequal, has_number)
        changes = Cast<to=6>(differs)
        row_changes = ReduceSum<keepdims=0>(changes, second)
        is_new = Cast<to=9>(row_changes)
        is_first = Equal(numbers, zero)
        mask = Or(is_new, is_first)
        {_CHOSEN}
        firsts = Gather(order, chosen)
        bounds = Concat<axis=0>(chosen, line)
        bound_count = Shape(bounds)
        ends = Slice(bounds, second, bound_count)
        lengths = Sub(ends, chosen)
        so_far = Add(before, ones)
        runs = Sub(so_far, one)
        groups = ScatterElements(numbers, order, runs)
        {as_sorted if node.get("sorted") else arranging}
        y = Gather<axis={axis or 0}>(source, indices)
    }}"""


def _compress(node: Node) -> str:
    axis = node.get("axis")
    flattened = """
        total = Size(x)
        line = Unsqueeze(total, first)
        elements = Reshape<allowzero=1>(x, line)
        y = Gather(elements, chosen)
    """
    taken = flattened if axis is None else f"y = Gather<axis={axis}>(x, chosen)"
    return f"(x, mask) => (y) {{ {_NUMBERS} {_CHOSEN} {taken} }}"


OWN_FUNCTIONS: dict[str, Callable[[Node], str | None]] = {
    "Compress": _compress,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "Unique": _unique,
}


def has_own_function(node: Node) -> bool:
    is_listed = node.op_type in OWN_FUNCTIONS and node.schema is not None
    return is_listed and INNER_CALL not in node.attributes


def own_function(node: Node) -> onnx.FunctionProto | None:
    if not has_own_function(node) or node.input(0).dtype not in CODE_OF_DTYPE:
        return None
    if (text := OWN_FUNCTIONS[node.op_type](node)) is None:
        return None
    return onnx.parser.parse_function(f'<domain: "", opset_import: ["": 18]> {node.op_type} {text}')
