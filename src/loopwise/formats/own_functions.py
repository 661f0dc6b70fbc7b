"""Function bodies for operators whose results are sized by data, and that the standard gives none.

Each packs the chosen places at the front of a tensor of fixed size, and slices it at their count.
The count then ends a stage of the program, as any other computed size does.
"""

from collections.abc import Callable

import onnx
import onnx.parser

from loopwise.graph import Node

# From `mask`, of any shape, to `chosen`: the flat places at which it is true.
_CHOSEN = """
    zero = Constant<value_int=0>()
    one = Constant<value_int=1>()
    first = Constant<value_ints=[0]>()
    second = Constant<value_ints=[1]>()
    size = Size(mask)
    length = Unsqueeze(size, first)
    flat = Reshape<allowzero=1>(mask, length)
    ones = Cast<to=7>(flat)
    count = ReduceSum(ones)
    before = CumSum<exclusive=1>(ones, zero)
    slots = Where(flat, before, count)
    places = Range(zero, size, one)
    room = Add(length, one)
    blank = Expand(zero, room)
    packed = ScatterElements(blank, slots, places)
    chosen = Slice(packed, first, count)
"""


def _non_zero(_: Node) -> str:
    return f"""(x) => (y) {{
        mask = Cast<to=9>(x)
        {_CHOSEN}
        shape = Shape(x)
        sizes = Max(shape, one)
        rank = Size(shape)
        axes = Range(zero, rank, one)
        rows = Unsqueeze(axes, second)
        is_later = Less(rows, axes)
        factors = Where(is_later, sizes, one)
        strides = ReduceProd(factors, second)
        periods = Unsqueeze(sizes, second)
        steps = Div(chosen, strides)
        y = Mod(steps, periods)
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
    return f"(x, mask) => (y) {{ {_CHOSEN} {taken} }}"


OWN_FUNCTIONS: dict[str, Callable[[Node], str]] = {"NonZero": _non_zero, "Compress": _compress}


def own_function(node: Node) -> onnx.FunctionProto | None:
    if node.schema is None or node.op_type not in OWN_FUNCTIONS:
        return None
    text = OWN_FUNCTIONS[node.op_type](node)
    return onnx.parser.parse_function(f'<domain: "", opset_import: ["": 18]> {node.op_type} {text}')
