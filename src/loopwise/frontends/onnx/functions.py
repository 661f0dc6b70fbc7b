"""The bodies of functions: those of the model itself, and those that the standard defines."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx
from onnx import AttributeProto

from loopwise.frontends.onnx.own_functions import has_own_function, own_function
from loopwise.frontends.onnx.reader import Reader, read_opsets
from loopwise.frontends.onnx.schemas import as_text
from loopwise.frontends.onnx.writer import declare, write_attribute
from loopwise.graph import Graph, Node


def function_body(node: Node) -> Graph | None:
    """What `node` stands for, with one input for each operand that it is given."""
    function = _local_function(node) or _standard_function(node) or own_function(node)
    if function is None:
        return None
    attributes = {default.name: default for default in function.attribute_proto}
    if node.schema:
        formal = node.schema.origin.schema.attributes
        attributes |= {name: a.default_value for name, a in formal.items() if a.default_value.type}
    attributes |= {attribute.name: attribute for attribute in call_of(node).attribute}
    given = [name for slot, name in enumerate(function.input) if node.optional(slot)]
    body = onnx.GraphProto(
        node=function.node,
        input=[onnx.ValueInfoProto(name=as_text(name)) for name in given],
        output=[onnx.ValueInfoProto(name=as_text(name)) for name in _outputs(node, function)],
    )
    _bind(body.node, attributes, set(function.input).difference(given))
    for inner in body.node:
        inner.name = f"{node.name or node.op_type}/{inner.name or inner.op_type}"
    opsets = node.context.opsets | read_opsets(function.opset_import)
    return Reader(replace(node.context, opsets=opsets), None).graph(body)


def _outputs(node: Node, function: onnx.FunctionProto) -> list[str]:
    """A body need not define an optional output that the call leaves out. Any value stands in."""
    defined = {*function.input, *(name for inner in function.node for name in inner.output)}
    pairs = zip(function.output, node.outputs, strict=False)
    return [name if name in defined or value.uses else function.output[0] for name, value in pairs]


def has_function_body(node: Node) -> bool:
    if _local_function(node) is not None or has_own_function(node):
        return True
    schema = node.schema and node.schema.origin.schema
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _local_function(node: Node) -> onnx.FunctionProto | None:
    model = node.context.origin
    if model is None or node.schema:
        return None
    key = (node.domain, node.op_type, node.origin.overload if node.origin is not None else "")
    return next((f for f in model.functions if (f.domain, f.name, f.overload) == key), None)


def _standard_function(node: Node) -> onnx.FunctionProto | None:
    if node.schema is None:
        return None
    schema = node.schema.origin.schema
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, node.context.opset)
        data = schema.get_function_with_opset_version(version)
    elif schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, node.context.opset)
        types = []
        for value in node.operands:
            info = onnx.ValueInfoProto()
            if value:
                declare(value, info)
            types.append(info.type.SerializeToString())
        call = call_of(node).SerializeToString()
        try:
            data = schema.get_context_dependent_function_with_opset_version(version, call, types)
        except (ValueError, RuntimeError):
            return None  # Its operands are of no type that the body can be built for.
    else:
        return None
    return onnx.FunctionProto.FromString(data) if data else None


def _nearest(versions: Iterable[int], opset: int) -> int:
    return min(versions, key=lambda version: (version > opset, abs(version - opset)))


def call_of(node: Node) -> onnx.NodeProto:
    proto = onnx.NodeProto(op_type=node.op_type)
    proto.input.extend(f"in{slot}" if value else "" for slot, value in enumerate(node.operands))
    proto.output.extend(
        f"out{slot}" if value.name or value.uses or not slot else ""
        for slot, value in enumerate(node.outputs)
    )
    if node.origin is not None:
        proto.attribute.extend(node.origin.attribute)
    else:
        for name in node.attributes:
            write_attribute(node, name, proto.attribute.add())
    return proto


def _bind(
    nodes: Iterable[onnx.NodeProto], attributes: Mapping[str, AttributeProto], absent: set[str]
) -> None:
    """Put the call's attributes in place of references, and blank the inputs that it omits."""
    for node in nodes:
        node.input[:] = ["" if name in absent else as_text(name) for name in node.input]
        for attribute in list(node.attribute):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in attributes:
                attribute.CopyFrom(attributes[reference])
                attribute.name = name
            elif reference:
                node.attribute.remove(attribute)
            else:
                for graph in (attribute.g, *attribute.graphs):
                    _bind(graph.node, attributes, absent)
