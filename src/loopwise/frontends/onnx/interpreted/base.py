"""The registry of interpreted operators, and the form in which they get their attributes."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, defs

from loopwise.frontends.onnx.schemas import plain_attribute, standard_domain
from loopwise.frontends.onnx.tensors import read_weights
from loopwise.graph import Array, DType

ML = "ai.onnx.ml"
STRING: DType = np.dtype(object)
_LIST_TYPES: dict[int, DType] = {
    AttributeProto.INTS: np.dtype(np.int64),
    AttributeProto.FLOATS: np.dtype(np.float32),
    AttributeProto.STRINGS: STRING,
}


class Attributes(dict[str, Any]):
    """The attributes of one node, with the standard's defaults. Lists and tensors are arrays."""

    version = 0  # The opset in which this form of the operator first appeared.
    result_dtype: DType | None = None  # Of the first result, if the model's types show it.

    def __missing__(self, name: str) -> Any:
        raise ValueError(f'its attribute "{name}" is missing')

    def one_of(self, *names: str) -> Array:
        """The first of these lists that is given and not empty, else an empty one."""
        given = (self[name].ravel() for name in names if name in self and self[name].size)
        return next(given, np.zeros(0, np.int64))


# From a node's operands to its result, or to a tuple of them. Both raise ValueError on bad input.
Function: TypeAlias = Callable[..., Any]
Definition: TypeAlias = Callable[[Attributes], Function]

DEFINITIONS: dict[tuple[str, str], Definition] = {}


def defines(op_type: str, domain: str = "") -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        DEFINITIONS[domain, op_type] = definition
        return definition

    return register


def attributes_of(
    node: onnx.NodeProto, opset: int, result_dtype: DType | None = None
) -> Attributes:
    domain, attributes = standard_domain(node.domain), Attributes()
    schema = defs.get_schema(node.op_type, opset, domain)
    defaults = ((name, each.default_value) for name, each in schema.attributes.items())
    for name, proto in (*defaults, *((each.name, each) for each in node.attribute)):
        if proto.type == AttributeProto.TENSOR:
            attributes[name] = read_weights(proto.t, None).array
        elif proto.type in _LIST_TYPES:
            attributes[name] = np.array(plain_attribute(proto), _LIST_TYPES[proto.type])
        elif plain_attribute(proto) is not None:
            attributes[name] = plain_attribute(proto)
    attributes.version, attributes.result_dtype = schema.since_version, result_dtype
    return attributes


def require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def choice(name: Any, choices: Iterable[Any]) -> Any:
    require(name in choices, f'"{name}" is none of {list(choices)}')
    return name


def each_element(function: Callable[[Any], Any], x: Array, dtype: Any) -> Array:
    return np.array([function(item) for item in x.ravel().tolist()], dtype).reshape(x.shape)


def as_rows(x: Array) -> Array:
    """A matrix with a row for each sample. A vector is one sample."""
    require(x.ndim in (1, 2), f"it takes a vector or a matrix, not the shape {list(x.shape)}")
    return np.atleast_2d(x)
