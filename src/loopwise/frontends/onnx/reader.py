"""Reads ONNX's messages into graphs."""

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx
from onnx import AttributeProto

from loopwise import limits
from loopwise.errors import ModelError, UnsupportedError
from loopwise.frontends.onnx.indexes import widen_indexes
from loopwise.frontends.onnx.schemas import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    as_text,
    find_schema,
    plain_attribute,
    standard_domain,
)
from loopwise.frontends.onnx.tensors import Outside, dtype_of, read_sparse_weights, read_weights
from loopwise.frontends.onnx.upgrades_to_7 import TO_OPSET_7
from loopwise.graph import Context, Dim, Graph, Node, Port, Symbol, Value
from loopwise.graph.core import OWN_PREFIX, RANK_GAP

# Exporters write these for "any size". Other names share a symbol, as a hint of which axes go
# together. Whatever computes with sizes first puts symbols of its own in their place.
_ANONYMOUS_DIMS = frozenset({"", "?", "-1", "None", "none", "unk", "unknown", "dynamic"})
_REEXPORT = "\n  The model is not valid ONNX; export it again."


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {standard_domain(entry.domain): entry.version for entry in imports}


def read_model(model: onnx.ModelProto, outside: Outside = None) -> Graph:
    """The graph of `model`, which it refers to but never changes. Opsets below 7 become 7."""
    context = Context(read_opsets(model.opset_import), find_schema, model)
    is_old = context.opsets.get("", OLDEST_OPSET) < OLDEST_OPSET
    if not 1 <= context.opsets.get("", 1) <= NEWEST_OPSET:
        raise UnsupportedError(
            f"The model uses opset {context.opset}; opsets 1 to {NEWEST_OPSET} can be read.\n  "
            + ("Export it again." if is_old else "Upgrade onnx.")
        )
    if is_old and model.functions:
        raise UnsupportedError(
            f"Cannot read a model of opset {context.opset} that has functions of its own.\n  "
            "Inline them with onnx.inliner, or export it with a newer opset."
        )
    graph = Reader(context, outside, overridable=model.ir_version >= 4).graph(model.graph)
    if is_old:
        TO_OPSET_7.apply(graph)
    return graph


class _ValueScope:
    def __init__(self, outer: "_ValueScope | None", captures: dict[str, Value]) -> None:
        """`captures` collects the values of `outer` that the subgraphs of one node read."""
        self.values: dict[str, Value] = {}
        self.captured: dict[str, Value] = {}
        self.outer, self.captures = outer, captures

    def define(self, value: Value) -> Value:
        if not isinstance(value.name, str):
            raise ModelError(f"The name {value.name!r} is not UTF-8 text.{_REEXPORT}")
        if value.name and self.values.setdefault(value.name, value) is not value:
            raise ModelError(f'"{value.name}" is defined twice.{_REEXPORT}')
        return value

    def find(self, name: str) -> Value | None:
        value = self.values.get(name) or self.captured.get(name)
        if value is None and self.outer and (outer := self.outer.find(name)):
            self.captures[name] = outer
            value = self.captured[name] = Value(name)
        return value

    def require(self, name: str, reader: object) -> Value:
        value = self.find(name)
        if value is None:
            raise ModelError(f'{reader} reads "{name}", which nothing defines.{_REEXPORT}')
        return value


class Reader:
    def __init__(self, context: Context, outside: Outside, overridable: bool = False) -> None:
        self.context = context
        self.outside = outside
        self.overridable = overridable
        self.symbols: dict[str, Symbol] = {}

    def graph(self, proto: onnx.GraphProto, scope: _ValueScope | None = None) -> Graph:
        is_root = scope is None
        scope = scope or _ValueScope(None, {})
        graph = Graph(self.context, as_text(proto.name))
        graph.origin = proto
        stored = {t.name: read_weights(t, self.outside) for t in proto.initializer}
        for sparse in proto.sparse_initializer:
            stored[sparse.values.name] = read_sparse_weights(sparse, self.outside)
        for info in proto.input:
            if info.name in stored and not self.overridable:
                continue
            value = scope.define(self._declared_value(info, is_root))
            graph.inputs.append(value)
            if info.name in stored:
                graph.defaults[value] = stored.pop(info.name)
        graph.spare = [scope.define(Value.constant(w, name)) for name, w in stored.items()]

        # All results are defined first, because files are not always in topological order.
        protos = list(proto.node)
        results = [[scope.define(Value(name)) for name in node.output] for node in protos]
        nodes = [self._node(graph, scope, *pair) for pair in zip(protos, results, strict=True)]
        _append_in_order(graph, nodes)

        for info in proto.value_info:
            described = scope.values.get(info.name)
            if described and described.origin is None:
                described.origin = info
        for info in proto.output:
            graph.add_output(scope.require(info.name, "The graph's output"), Port(info.name, info))
        if is_root:
            widen_indexes(graph)
        return graph

    def _declared_value(self, info: onnx.ValueInfoProto, trust_shape: bool) -> Value:
        value = Value(info.name)
        value.origin = info
        tensor = info.type.tensor_type
        value.dtype = dtype_of(tensor.elem_type)
        if trust_shape and tensor.HasField("shape"):
            value.shape = tuple(map(self._dim, tensor.shape.dim))
            limits.check_shape(f'The input "{info.name}"', value.shape)
        return value

    def _dim(self, proto: onnx.TensorShapeProto.Dimension) -> Dim:
        if proto.HasField("dim_value") and proto.dim_value >= 0:
            return int(proto.dim_value)
        if proto.dim_param in _ANONYMOUS_DIMS:
            return Symbol()
        return self.symbols.setdefault(proto.dim_param, Symbol(as_text(proto.dim_param)))

    def _node(
        self, graph: Graph, scope: _ValueScope, proto: onnx.NodeProto, results: list[Value]
    ) -> Node:
        if not isinstance(proto.op_type, str):
            raise ModelError(f"The operator name {proto.op_type!r} is not UTF-8 text.{_REEXPORT}")
        name, domain = as_text(proto.name), standard_domain(proto.domain)
        node = Node(graph, proto.op_type, (), results, {}, name, domain)
        node.origin = proto
        names = list(proto.input)
        if node.schema and (objection := node.schema.origin.objection(proto, names)):
            raise ModelError(f"{node} is malformed: {objection}.{_REEXPORT}")
        node.inputs = [scope.require(name, node) if name else None for name in names]
        if proto.attribute:
            self._read_attributes(node, proto.attribute, scope)
        for entry in proto.metadata_props:
            if (key := as_text(entry.key)).startswith(OWN_PREFIX):
                node.attributes = {**node.attributes, key: 1}
        return node

    def _read_attributes(
        self, node: Node, protos: Sequence[AttributeProto], outer: _ValueScope
    ) -> None:
        captures: dict[str, Value] = {}
        scopes: dict[Graph, _ValueScope] = {}

        def subgraph(proto: onnx.GraphProto) -> Graph:
            scope = _ValueScope(outer, captures)
            graph = self.graph(proto, scope)
            scopes[graph] = scope
            return graph

        def attribute(proto: AttributeProto) -> Any:
            match proto.type:
                case AttributeProto.TENSOR:
                    return read_weights(proto.t, self.outside)
                case AttributeProto.TENSORS:
                    return tuple(read_weights(tensor, self.outside) for tensor in proto.tensors)
                case AttributeProto.SPARSE_TENSOR:
                    return read_sparse_weights(proto.sparse_tensor, self.outside)
                case AttributeProto.GRAPH:
                    return subgraph(proto.g)
                case AttributeProto.GRAPHS:
                    return tuple(map(subgraph, proto.graphs))
            plain = plain_attribute(proto)
            return proto.SerializeToString() if plain is None else plain

        node.attributes = {as_text(proto.name): attribute(proto) for proto in protos}
        node.inputs += captures.values()
        node.captured = len(captures)
        for graph, scope in scopes.items():
            graph.captures = [scope.captured.get(name) or Value(name) for name in captures]


def _append_in_order(graph: Graph, nodes: list[Node]) -> None:
    for position, node in enumerate(nodes):
        node.rank = position * RANK_GAP
    if any(earlier.rank >= node.rank for node in nodes for earlier in node.predecessors()):
        sorter = TopologicalSorter({node: list(node.predecessors()) for node in nodes})
        try:
            nodes = list(sorter.static_order())
        except CycleError as error:
            cycle = " -> ".join(map(str, error.args[1][:12]))
            raise ModelError(
                f"The graph has a cycle: {cycle}.\n  "
                "ONNX graphs have none; write a recurrence with Scan or Loop."
            ) from None
    for node in nodes:
        graph.append(node)
