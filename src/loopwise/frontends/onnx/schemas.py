"""The standard's operator schemas, and the check of a node against them."""

from functools import cache, lru_cache
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto, defs, helper

from loopwise.graph import DType, Schema

OLDEST_OPSET = 7
NEWEST_OPSET: int = defs.onnx_opset_version()


def as_text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def standard_domain(name: str) -> str:
    """The default domain has two spellings."""
    return "" if name == "ai.onnx" else as_text(name)


def plain_attribute(proto: AttributeProto) -> Any:
    """An attribute made of numbers or text as a Python value. Any other kind is None."""
    match proto.type:
        case AttributeProto.INT:
            return proto.i
        case AttributeProto.INTS:
            return tuple(proto.ints)
        case AttributeProto.FLOAT:
            return proto.f
        case AttributeProto.FLOATS:
            return tuple(proto.floats)
        case AttributeProto.STRING:
            return proto.s.decode(errors="surrogateescape")
        case AttributeProto.STRINGS:
            return tuple(text.decode(errors="surrogateescape") for text in proto.strings)
    return None


class Rules:
    """The parts of a schema that nodes are checked against, copied out of C++ once."""

    def __init__(self, schema: defs.OpSchema) -> None:
        self.schema = schema
        self.inputs = range(schema.min_input, schema.max_input + 1)
        self.outputs = range(schema.min_output, schema.max_output + 1)
        attributes: dict[str, Any] = schema.attributes
        self.attribute_types = {name: int(a.type) for name, a in attributes.items()}
        self.required = [name for name, a in schema.attributes.items() if a.required]
        optional = defs.OpSchema.FormalParameterOption.Optional
        self.optional_inputs = {i for i, p in enumerate(schema.inputs) if p.option == optional}

    def objection(self, node: onnx.NodeProto, inputs: list[str]) -> str | None:
        """What is wrong with the form of `node`, if anything."""
        if len(inputs) not in self.inputs:
            return f"it cannot take {len(inputs)} inputs"
        if len(node.output) not in self.outputs:
            return f"it cannot give {len(node.output)} outputs"
        for slot, name in enumerate(inputs):
            if not name and slot not in self.optional_inputs:
                return f"its input {slot} is required, but left empty"
        missing = list(self.required)
        for attribute in node.attribute:
            expected = self.attribute_types.get(attribute.name)
            if expected is None and not str(attribute.name).startswith("__"):
                return f'it has no attribute "{attribute.name}" in this opset'
            if expected is not None and expected != attribute.type:
                kind = AttributeProto.AttributeType.Name(expected)
                return f'its attribute "{attribute.name}" must be of type {kind}'
            if attribute.name in missing:
                missing.remove(attribute.name)
        return f'its attribute "{missing[0]}" is missing' if missing else None

    def type_objection(self, dtypes: tuple[DType | None, ...]) -> str | None:
        """What is wrong with the element types of the operands, as far as they are known."""
        formal = self.schema.inputs
        chosen: dict[str, DType] = {}
        for slot, dtype in enumerate(dtypes):
            if dtype is None:
                continue
            parameter = formal[min(slot, len(formal) - 1)]
            name = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()
            if f"tensor({name})" not in parameter.types:
                return f'its input "{parameter.name}" cannot be {dtype} in this opset'
            if parameter.is_homogeneous and chosen.setdefault(parameter.type_str, dtype) != dtype:
                return f"it mixes {chosen[parameter.type_str]} with {dtype}"
        return None


@cache
def find_schema(op_type: str, opset: int) -> Schema | None:
    if not defs.has(op_type, opset, ""):
        return None
    schema = defs.get_schema(op_type, opset, "")
    defaults = {name: plain_attribute(a.default_value) for name, a in schema.attributes.items()}
    given = {name: default for name, default in defaults.items() if default is not None}
    rules = Rules(schema)
    return Schema(schema.since_version, given, lru_cache(256)(rules.type_objection), rules)
