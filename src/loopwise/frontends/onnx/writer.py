"""Writes graphs as ONNX's messages. What graphs do not model is copied from the source model."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, helper

from loopwise.frontends.onnx.schemas import as_text, standard_domain
from loopwise.frontends.onnx.tensors import write_weights
from loopwise.graph import Dim, Graph, Node, Symbol, Value, Weights
from loopwise.graph.core import OWN_PREFIX

_DEFAULT_IR_VERSION = 10
_MODELLED_IN_GRAPH = ("node", "initializer", "sparse_initializer", "input", "output", "value_info")

Store: TypeAlias = Callable[[Weights, onnx.TensorProto], None]


def write_model(graph: Graph, store: Store = write_weights) -> onnx.ModelProto:
    """`store` fills in each initializer."""
    model = onnx.ModelProto()
    origin = graph.context.origin
    if origin is None:
        model.ir_version, model.producer_name = _DEFAULT_IR_VERSION, "loopwise"
    else:
        _copy_fields(origin, model, ("graph",))
    # From version 4, initializers need not be inputs.
    model.ir_version = max(model.ir_version, 4)
    # A transform may bring in operators of a domain that the model did not import.
    domains = {node.domain: 1 for each in graph.walk() for node in each.members if node.domain}
    missing = domains | graph.context.opsets
    for entry in model.opset_import:
        entry.version = missing.pop(standard_domain(entry.domain), entry.version)
    model.opset_import.extend(helper.make_opsetid(*item) for item in missing.items())
    _Writer(graph, store).graph(graph, model.graph, _NameScope())
    return model


def count_copies(graph: Graph, *, is_root: bool) -> int:
    """How many Identity nodes it takes to give each output of `graph` a name of its own."""
    writer, scope = _Writer(Graph(graph.context), write_weights), _NameScope()
    writer.root = graph if is_root else writer.root
    writer.names = {value: value.name for value in graph.inputs + graph.captures}
    return len(writer.name_outputs(graph, onnx.GraphProto(), scope))


def _copy_fields(source: Any, target: Any, excluded: Collection[str]) -> None:
    for field, content in source.ListFields():
        if field.name in excluded:
            continue
        if field.type == field.TYPE_STRING and isinstance(content, bytes):
            setattr(target, field.name, as_text(content))
        elif isinstance(content, str | bytes | int | float):
            setattr(target, field.name, content)
        else:
            getattr(target, field.name).MergeFrom(content)


def declare(value: Value, info: onnx.ValueInfoProto, named: Collection[Dim] = ()) -> None:
    """Fill in the type of `value`, as far as it is known. Only symbols in `named` are written."""
    if value.dtype is not None:
        sizes = (dim if isinstance(dim, int) or dim in named else None for dim in value.shape or ())
        shape = None if value.shape is None else list(map(_declared_dim, sizes))
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        info.type.CopyFrom(helper.make_tensor_type_proto(code, shape))


def _declared_dim(dim: object) -> int | str | None:
    if isinstance(dim, Symbol) and dim.name != "?":
        return dim.name
    return dim if isinstance(dim, int) else None


def write_attribute(node: Node, name: str, proto: AttributeProto) -> None:
    """Write an attribute that holds no graph."""
    content = node.attributes[name]
    if isinstance(content, Weights):
        proto.name, proto.type = name, AttributeProto.TENSOR
        write_weights(content, proto.t)
    elif isinstance(content, bytes):
        proto.ParseFromString(content)
    else:
        kind = node.schema.origin.attribute_types.get(name) if node.schema else None
        proto.CopyFrom(helper.make_attribute(name, content, attr_type=kind))


def _narrow(value: Value, info: onnx.ValueInfoProto, *, rename: bool) -> bool:
    """Add to a declaration what is known of the shape. Returns whether that was anything."""
    if value.shape is None or not info.type.HasField("tensor_type"):
        return False
    tensor, before = info.type.tensor_type, info.SerializeToString()
    if not tensor.HasField("shape"):
        tensor.shape.SetInParent()
        tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in value.shape)
    if len(tensor.shape.dim) == len(value.shape):
        for declared, dim in zip(tensor.shape.dim, map(_declared_dim, value.shape), strict=True):
            if isinstance(dim, int):
                declared.dim_value = dim
            elif dim is not None and rename:
                declared.dim_param = dim
    return info.SerializeToString() != before


class _NameScope:
    """The names in use in one graph and in those around it."""

    def __init__(self, outer: "_NameScope | None" = None) -> None:
        self.own: set[str] = set()
        self.outer = outer

    def __contains__(self, name: str) -> bool:
        return name in self.own or (self.outer is not None and name in self.outer)


class _Writer:
    def __init__(self, root: Graph, store: Store) -> None:
        self.root = root
        self.store = store
        self.is_narrowed = False  # An input is declared more exactly than it was.
        # The name of any other symbol could be one that an input has, and claim them equal.
        self.input_sizes = {size for value in root.inputs for size in value.shape or ()}
        self.names: dict[Value, str] = {}
        self.serial = 0
        self.reserved: set[str] = set()
        for graph in root.walk():
            self.reserved.update(port.name for port in graph.ports)
            self.reserved.update(value.name for value in graph.inputs + graph.spare)
            for node in graph.members:
                self.reserved.update(value.name for value in node.outputs)
                self.reserved.update(value.name for value in node.inputs if value)

    def _claim(self, wish: str, taken: _NameScope) -> str:
        """`wish` if it is free in this scope, else a name that the whole model lacks."""
        name = wish
        while not name or name in taken or (name != wish and name in self.reserved):
            self.serial += 1
            name = f"{wish or 'v'}_{self.serial}"
        taken.own.add(name)
        return name

    def graph(self, graph: Graph, proto: onnx.GraphProto, outer: _NameScope) -> None:
        if graph.origin is not None:
            _copy_fields(graph.origin, proto, _MODELLED_IN_GRAPH)
        proto.name = graph.name or "graph"
        nodes, taken = graph.nodes(), _NameScope(outer)
        for value in graph.inputs:
            self.names[value] = self._claim(value.name, taken)
            self._describe(value, value.origin, self.names[value], proto.input.add())
            if graph is self.root and _narrow(value, proto.input[-1], rename=True):
                self.is_narrowed = True
        copies = self.name_outputs(graph, proto, taken)

        read = [value for node in (*nodes, graph.sink) for value in node.inputs if value]
        sources = {*graph.inputs, *graph.captures}
        constants = dict.fromkeys(v for v in graph.spare + read if not v.producer)
        stored = dict(graph.defaults)
        stored.update((v, v.weights) for v in constants if v.weights and v not in sources)
        local = [*stored, *(value for node in nodes for value in node.outputs)]
        for value in local:
            if value not in self.names and (value.name or value.uses or not _is_optional(value)):
                self.names[value] = self._claim(value.name, taken)
        for value, weights in stored.items():
            _write_initializer(weights, self.names[value], proto, self.store)
        for value in local:
            if value.origin is not None and value not in sources and value in self.names:
                self._describe(value, value.origin, self.names[value], proto.value_info.add())

        node_names = _NameScope()
        for node in nodes:
            written = proto.node.add()
            self._node(node, written, taken)
            if node.name:
                written.name = self._claim(node.name, node_names)
        proto.node.extend(helper.make_node("Identity", [self.names[v]], [n]) for v, n in copies)

    def name_outputs(
        self, graph: Graph, proto: onnx.GraphProto, taken: _NameScope
    ) -> list[tuple[Value, str]]:
        """Give each output its port's name. Returns those that need an Identity to get it."""
        copies = []
        given: dict[str, Value] = {}
        port_names = {port.name for port in graph.ports}
        for value, port in zip(graph.outputs, graph.ports, strict=True):
            name = port.name
            is_kept = value.name != name and value.name in graph.context.preserve
            if is_kept and value not in self.names and value.name not in port_names:
                self.names[value] = self._claim(value.name, taken)
            is_named = self.names.get(value) == name or given.get(name) is value
            if not (is_named and graph is self.root):
                name = self._claim(name, taken)
                if value in self.names:
                    copies.append((value, name))
                else:
                    self.names[value] = name
            given[name] = value
            self._describe(value, port.origin, name, proto.output.add())
            if self.is_narrowed and graph is self.root:
                _narrow(value, proto.output[-1], rename=False)
        return copies

    def _describe(self, value: Value, origin: Any, name: str, info: onnx.ValueInfoProto) -> None:
        if origin is None:
            declare(value, info, self.input_sizes)
        else:
            info.CopyFrom(origin)
        info.name = name

    def _node(self, node: Node, proto: onnx.NodeProto, taken: _NameScope) -> None:
        if node.origin is not None and not node.attributes:
            proto.CopyFrom(node.origin)
            del proto.input[:], proto.output[:]
        elif node.origin is not None:
            _copy_fields(node.origin, proto, ("input", "output", "attribute"))
        proto.op_type = node.op_type
        if node.domain:
            proto.domain = node.domain
        proto.input.extend([self.names[value] if value else "" for value in node.operands])
        proto.output.extend([self.names.get(value, "") for value in node.outputs])
        if not node.attributes:
            return
        for subgraph in node.subgraphs:
            for inner, outer in zip(subgraph.captures, node.captures, strict=True):
                self.names[inner] = self.names[outer]
        origins = {a.name: a for a in node.origin.attribute} if node.origin is not None else {}
        for name in node.attributes:
            if name in origins or not name.startswith(OWN_PREFIX):
                self._attribute(node, name, origins.get(name), proto.attribute.add(), taken)
            elif all(entry.key != name for entry in proto.metadata_props):
                proto.metadata_props.add(key=name, value="1")

    def _attribute(
        self, node: Node, name: str, origin: Any, proto: AttributeProto, taken: _NameScope
    ) -> None:
        content = node.attributes[name]
        items = content if isinstance(content, tuple) else (content,)
        is_nested = bool(items) and isinstance(items[0], Graph | Weights)
        if origin is not None and (not is_nested or origin.type == AttributeProto.SPARSE_TENSOR):
            proto.CopyFrom(origin)
            return
        if origin is not None:
            _copy_fields(origin, proto, ("t", "tensors", "g", "graphs"))
        if isinstance(content, Graph):
            proto.name, proto.type = name, AttributeProto.GRAPH
            self.graph(content, proto.g, taken)
        elif is_nested and isinstance(content, tuple):
            for item in content:
                if isinstance(item, Graph):
                    self.graph(item, proto.graphs.add(), taken)
                else:
                    write_weights(item, proto.tensors.add())
        else:
            write_attribute(node, name, proto)


def _is_optional(value: Value) -> bool:
    """Whether a result may be left unnamed, which tells a runtime not to compute it."""
    node = value.producer
    if node is None or node.schema is None:
        return node is not None
    formal = node.schema.origin.schema.outputs
    option = formal[min(node.outputs.index(value), len(formal) - 1)].option
    return bool(option == onnx.defs.OpSchema.FormalParameterOption.Optional)


def _write_initializer(weights: Weights, name: str, graph: onnx.GraphProto, store: Store) -> None:
    if isinstance(weights.origin, onnx.SparseTensorProto):
        sparse = graph.sparse_initializer.add()
        sparse.CopyFrom(weights.origin)
        sparse.values.name = name
    else:
        tensor = graph.initializer.add()
        store(weights, tensor)
        tensor.name = name
