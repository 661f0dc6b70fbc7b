"""Keeps declared sizes that nothing proves away from the nodes of a rewritten graph.

ONNX Runtime's optimizer computes with declarations. A stale one may be harmless in the original,
and give a wrong result once a rewrite has made a Shape read that value.

t: float[1, 5] = Relu(x: float[1, T])    =>    t: float[1, ?] = Relu(x)
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace

import onnx

from loopwise.graph import Dim, Editor, Graph, Node, Symbol, Value

_Declared = onnx.TensorShapeProto.Dimension


def confine_declarations(root: Graph) -> None:
    """Call once `root` is inferred. Its inputs and outputs stay as they are declared."""
    names = _Names(root)
    for graph in root.walk():
        if graph.fault is None:
            _confine(graph, names, is_root=graph is root)


class _Names:
    """The sizes that each name of a dimension stands for."""

    def __init__(self, root: Graph) -> None:
        self.sizes: dict[str, set[Dim]] = {}
        self.moved: set[str] = set()  # Names that `shapes` gave to an axis, or took from one.
        for value in root.inputs:
            is_shaped = value.origin is not None and value.origin.type.tensor_type.shape.dim
            for declared, size in _pairs(value.origin if is_shaped else None, value):
                if isinstance(size, Symbol) and size.name != "?":
                    self.sizes.setdefault(size.name, set()).add(size)
                    if size.name != declared.dim_param:
                        self.moved |= {size.name, declared.dim_param} - {""}
                elif declared.dim_param:
                    self.sizes.setdefault(declared.dim_param, set()).add(size)

    def proves(self, declared: _Declared, size: Dim) -> bool:
        """A name that no input has stands for the first size that it is asked about."""
        if declared.dim_param:
            return size in self.sizes.setdefault(declared.dim_param, {size})
        return not declared.HasField("dim_value") or declared.dim_value in (size, -1)

    def follow(self, info: onnx.ValueInfoProto, value: Value) -> onnx.ValueInfoProto:
        """`info` without the claims that a name's new meaning would add to it."""
        result = deepcopy(info)
        for declared, size in _pairs(result, value):
            if declared.dim_param in self.moved:
                declared.ClearField("value")
                if isinstance(size, Symbol) and size in self.sizes.get(size.name, ()):
                    declared.dim_param = size.name
        return result


def _confine(graph: Graph, names: _Names, *, is_root: bool) -> None:
    for slot, (value, port) in enumerate(zip(graph.outputs, graph.ports, strict=True)):
        if port.origin is None:
            continue
        if names.moved:
            port = graph.ports[slot] = replace(port, origin=names.follow(port.origin, value))
        proofs = [names.proves(*pair) for pair in _pairs(port.origin, value)]
        if not all(proofs) and _has_new_readers(graph, value, port.name):
            _set_apart(graph, slot)
    inputs = [] if is_root else [value for value in graph.inputs if value.shape is not None]
    for value in dict.fromkeys([*inputs, *_local_values(graph)]):
        if value.origin is None:
            continue
        if value.producer and value.producer.schema is None:
            # Nothing else tells a runtime the shapes that a custom operator gives.
            value.origin = names.follow(value.origin, value)
        else:
            value.origin = _proved_part(value.origin, value, names)


def _local_values(graph: Graph) -> Iterator[Value]:
    outer = {*graph.inputs, *graph.captures}
    yield from graph.spare
    for node in (*graph.nodes(), graph.sink):
        yield from (v for v in node.inputs if v and not v.producer and v not in outer)
        yield from node.outputs


def _proved_part(info: onnx.ValueInfoProto, value: Value, names: _Names) -> onnx.ValueInfoProto:
    result = deepcopy(info)
    tensor = result.type.tensor_type
    if tensor.HasField("shape") and value.rank not in (None, len(tensor.shape.dim)):
        tensor.ClearField("shape")
    for declared, size in _pairs(result, value):
        if not names.proves(declared, size):
            declared.ClearField("value")
    return result


def _has_new_readers(graph: Graph, value: Value, name: str) -> bool:
    """Whether a node would read the output `name` that did not in the original."""

    def did_read(node: Node) -> bool:
        return node.origin is not None and (name in node.origin.input or bool(node.captured))

    if value in graph.inputs or value in graph.captures:
        return False  # The writer copies these anyway.
    readers = [node for node in value.readers if node is not graph.sink]
    return any(value.name != name or not did_read(node) for node in readers)


def _set_apart(graph: Graph, slot: int) -> None:
    editor, value = Editor(graph), graph.outputs[slot]
    (copy,) = editor.add("Identity", [value]).outputs
    copy.dtype, copy.shape = value.type
    editor.set_input(graph.sink, slot, copy)


def _pairs(info: onnx.ValueInfoProto | None, value: Value) -> Iterator[tuple[_Declared, Dim]]:
    """Each declared dimension with the inferred one, which is a new symbol if there is none."""
    if info is None:
        return ((_Declared(), size) for size in value.shape or ())
    declared = info.type.tensor_type.shape.dim
    if value.shape is None or len(value.shape) != len(declared):
        return ((each, Symbol()) for each in declared)
    return zip(declared, value.shape, strict=True)
