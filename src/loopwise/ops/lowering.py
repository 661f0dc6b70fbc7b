"""Lowers a graph, node by node, to the tensor language."""

from collections.abc import Sequence

import numpy as np

from loopwise.errors import UnsupportedError
from loopwise.graph import Array, DType, Graph, Node, Value, dims
from loopwise.graph.types import CODE_OF_DTYPE, STORED_BITS
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, constant, view
from loopwise.kernel.scalar import Const, Scalar, as_scalar, select
from loopwise.kernel.small_weights import from_bfloat16
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.base import Undetermined, definition


def lower_graph(graph: Graph, build: Builder, arguments: Sequence[Tensor | None]) -> list[Tensor]:
    """The outputs of `graph`, given its inputs and then its captures."""
    given = zip(graph.inputs + graph.captures, arguments, strict=True)
    tensors = {value: tensor for value, tensor in given if tensor and not _is_known(value)}

    def tensor_of(value: Value) -> Tensor:
        if value not in tensors:
            tensors[value] = known_tensor(value, build)
        return tensors[value]

    for node in graph.nodes():
        if all(_is_known(value) for value in node.outputs):
            continue
        op = definition(node)
        assert op is not None
        _require_native(node)
        build.origin = str(node)
        try:
            results = op.lower(node, build, *(value and tensor_of(value) for value in node.inputs))
        except Undetermined:
            raise _data_dependent(node) from None
        for value, tensor in zip(
            node.outputs, [results] if isinstance(results, Tensor) else results, strict=False
        ):
            if home := build.homes.get(value):
                build.store(home, tensor)
                tensor = home
            # Later nodes were checked against the inferred spelling of this shape.
            assert value.shape is not None
            same = tensor.shape == value.shape
            tensors[value] = tensor if same else view(value.shape, tensor.__getitem__)
    return [tensor_of(value) for value in graph.outputs]


def require_native_type(value: Value, user: object) -> DType:
    if value.dtype is None or value.dtype not in CODE_OF_DTYPE:
        raise UnsupportedError(rare_type_message(value, user))
    return value.dtype


def rare_type_message(value: Value, user: object) -> str:
    return (
        f"Cannot compile {user}: {value} is not a tensor of ordinary numbers.\n  "
        "Strings, sequences and number types that NumPy lacks have no native code."
    )


def _require_native(node: Node) -> None:
    assumptions = node.context.assumptions
    sizes = assumptions.example.keys() if assumptions else frozenset()
    for value in node.outputs:
        if value.shape is None or any(not dims.symbols(dim) <= sizes for dim in value.shape):
            raise _data_dependent(node)
        require_native_type(value, node)


def _data_dependent(node: Node) -> UnsupportedError:
    return UnsupportedError(
        f"Cannot compile {node}: the shape of its result depends on computed data.\n  "
        "Fix the inputs that decide it with `constants`, or split the model at this node."
    )


def _is_known(value: Value) -> bool:
    return value.weights is not None or value.known is not None


def known_tensor(value: Value, build: Builder) -> Tensor:
    if value.array is not None and value.array.dtype.name in STORED_BITS:
        return _stored_weights(value.array)
    dtype = require_native_type(value, "a constant")
    if value.known is None:
        assert value.array is not None
        return constant(value.array)
    return views.reshape(build, _dimension_list(value.known, dtype, build), value.known.shape)


def _stored_weights(array: Array) -> Tensor:
    """The same numbers in a type that has native code, with no copy."""
    name, raw = array.dtype.name, constant(array.view(f"u{array.itemsize}"))
    bits = STORED_BITS[name]

    def element(at: Position) -> Scalar:
        if name == "bfloat16":
            return from_bfloat16(raw[at])
        code, sign = raw[at] & (1 << bits) - 1, 1 << bits - 1
        return code if name.startswith("u") else (code ^ sign).to(np.dtype(np.int8)) - sign

    return view(array.shape, element)


def _dimension_list(known: Array, dtype: DType, build: Builder) -> Tensor:
    def element(at: Position) -> Scalar:
        result: Scalar = Const(0, dtype)
        for position, item in enumerate(known.flat):
            number = as_scalar(item, dtype) if isinstance(item, dims.Expr) else Const(item, dtype)
            result = (
                select(as_scalar(at[0]).equals(position), number, result) if position else number
            )
        return result

    return build.compute((known.size,), element)
