"""Ways to damage a model file. Each takes the content and a `random.Random`."""

import re

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from onnx import defs, numpy_helper

_INTEGERS = (0, 0, 1, 1, -1, -1, 2, 3, 4, 7, -2, -5, 64, 1000, 65536, 10**6)
_INTEGERS += (2**31 - 1, 2**31, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63))
_REALS = (0.0, -1.0, 0.5, 1e-30, 1e9, 1e30, float("nan"), float("inf"), float("-inf"))
_OPERATORS = sorted({schema.name for schema in defs.get_all_schemas() if not schema.domain})
_TOKEN = re.compile(rb"-?\d+(?:\.\d+)?(?:e-?\d+)?|[A-Za-z_]\w*|[^\s\w]")


def damage_bytes(data, choose):
    at, count = choose.randrange(len(data)), choose.choice((1, 1, 1, 2, 4, 30))
    other = choose.randrange(len(data))
    middle = choose.choice(
        (
            b"",
            bytes([data[at] ^ 1 << choose.randrange(8)]) + data[at + 1 : at + count],
            choose.randbytes(count),
            choose.choice((b"\0", b"\xff", b"\x7f")) * count,
            data[other : other + count],
            data[at : at + count] * 2,
        )
    )
    return data[: at + 1] if choose.random() < 0.05 else data[:at] + middle + data[at + count :]


def damage_text(data, choose):
    """Changes one token, mostly for another of its kind."""
    tokens = list(_TOKEN.finditer(data))
    tokens = [t for t in tokens if not re.fullmatch(rb"-?\d+\.\d{4,}.*", t[0])] or tokens
    token = choose.choice(tokens)
    if choose.random() < 0.1:
        new = choose.choice((b"", token[0] * 2, token[0] * 5000, choose.choice(tokens)[0]))
    elif token[0][-1:].isdigit() and not token[0][:1].isalpha():
        new = str(choose.choice(_REALS if b"." in token[0] else _INTEGERS)).encode()
    else:
        new = choose.choice([t for t in tokens if t[0][:1].isupper() == token[0][:1].isupper()])[0]
    return data[: token.start()] + new + data[token.end() :]


def _messages(root):
    found = [root]
    for message in found:
        for field, content in message.ListFields():
            if field.message_type:
                found += content if field.is_repeated else [content]
    return found


def damage_fields(data, choose):
    """Changes one field of one message, so that the file still parses."""
    model = onnx.ModelProto.FromString(data)
    messages = _messages(model)
    kinds = (onnx.NodeProto, onnx.AttributeProto, onnx.TensorProto, object)
    kind = choose.choice(kinds)
    message = choose.choice([each for each in messages if isinstance(each, kind)] or messages)
    if isinstance(message, onnx.TensorProto) and choose.random() < 0.7:
        _damage_elements(message, choose)
    elif isinstance(message, onnx.NodeProto) and choose.random() < 0.4:
        _add_attribute(message, choose)
    else:
        present = [field for field, _ in message.ListFields() if field.name != "name"]
        fields = present if present and choose.random() < 0.85 else message.DESCRIPTOR.fields
        _damage_field(message, choose.choice(list(fields)), messages, choose)
    return model.SerializeToString()


def _damage_elements(tensor, choose):
    array = numpy_helper.to_array(tensor).copy()
    if choose.random() < 0.3 or not array.size:
        shapes = (), (0,), (1,), (array.size + 1,), (1, *array.shape), array.shape[::-1]
        array = np.resize(array, choose.choice(shapes))
    else:
        number = np.array(choose.choice(_REALS if array.dtype.kind == "f" else _INTEGERS))
        array.flat[choose.randrange(array.size)] = number.astype(array.dtype)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _add_attribute(node, choose):
    name, formal = choose.choice(sorted(defs.get_schema(node.op_type).attributes.items()))
    attribute = next((a for a in node.attribute if a.name == name), None) or node.attribute.add()
    attribute.name, attribute.type = name, int(formal.type)
    attribute.i, attribute.f = choose.choice(_INTEGERS), choose.choice(_REALS)
    attribute.ints[:] = choose.choices(_INTEGERS, k=choose.choice((0, 1, 2, 4)))


def _damage_field(message, field, messages, choose):
    def scalar():
        if field.type == FieldDescriptor.TYPE_STRING:
            nodes = [each for each in messages if isinstance(each, onnx.NodeProto)]
            names = [name for node in nodes for name in (*node.input, *node.output)]
            return choose.choice(_OPERATORS if field.name == "op_type" else [*names, "", "%s\n\0"])
        if field.type == FieldDescriptor.TYPE_BYTES:
            return choose.choice((b"", b"\xff", b"linear", b"SAME_UPPER", b"ab,b->", b"reverse"))
        if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
            return choose.choice(_REALS)
        is_code = field.type != FieldDescriptor.TYPE_INT64 or field.name == "version"
        return choose.randrange(30) if is_code else choose.choice(_INTEGERS)

    if not field.is_repeated:
        if field.message_type or choose.random() < 0.15:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, scalar())
        return
    items = getattr(message, field.name)
    if items and choose.random() < 0.3:
        del items[choose.randrange(len(items))]
    elif field.message_type:
        items.append(choose.choice([m for m in messages if m.DESCRIPTOR is field.message_type]))
    elif items and choose.random() < 0.8:
        items[choose.randrange(len(items))] = scalar()
    else:
        items.append(scalar())
