"""Widens the int32 indexes that PyTorch writes where the standard takes only int64.

ScatterND(x, int32 at, y)    =>    ScatterND(x, Cast(at, int64), y)
"""

from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.graph import DType, Editor, Graph, Value, Weights
from loopwise.graph.types import CODE_OF_DTYPE, INT64

_TAKE_ONLY_INT64 = ("GatherND", "ScatterND")


def widen_indexes(root: Graph) -> None:
    """Indexes of unknown type get a Cast too, which later passes drop if it does nothing."""
    outer: dict[Value, Value] = {}
    for graph in root.walk():
        for node in list(graph.members):
            for body in node.subgraphs if node.captured else ():
                outer.update(zip(body.captures, node.captures, strict=True))
            if node.op_type in _TAKE_ONLY_INT64 and node.schema:
                dtype = _element_type(node.input(1), outer)
                if dtype is None or dtype.name == "int32":
                    editor = Editor(graph)
                    cast = editor.add("Cast", [node.input(1)], {"to": CODE_OF_DTYPE[INT64]})
                    editor.set_input(node, 1, cast.outputs[0])


def _element_type(value: Value, outer: dict[Value, Value]) -> DType | None:
    """Follows `value` back through the operators whose results have the type of an operand."""
    while value.dtype is None:
        node = value.producer
        if value in outer:
            value = outer[value]
            continue
        if node is None or node.schema is None or node.subgraphs:
            return None
        if isinstance(stored := node.attributes.get("value"), Weights):
            return stored.dtype
        if node.op_type == "Cast":
            return dtype_of(node.get("to"))
        schema = node.schema.origin.schema
        result = schema.outputs[min(node.outputs.index(value), len(schema.outputs) - 1)]
        if result.types == {"tensor(int64)"}:
            return INT64
        pairs = zip(node.inputs, schema.inputs, strict=False)
        alike = next((x for x, formal in pairs if x and formal.type_str == result.type_str), None)
        if alike is None:
            return None
        value = alike
    return value.dtype
