"""Reading and checking the operands and attributes of a node."""

from collections.abc import Iterable, Sequence

import numpy as np

from loopwise.graph import Array, Dim, Node, Shape, Symbol, Value, dims
from loopwise.ops.base import Invalid, Undetermined


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Invalid(reason)


def shape_of(value: Value, rank: int | None = None, *, at_least: int = 0) -> Shape:
    if value.shape is None:
        raise Undetermined
    if rank is not None and len(value.shape) != rank:
        raise Invalid(f"{value} must have {rank} dimensions")
    if len(value.shape) < at_least:
        raise Invalid(f"{value} must have at least {at_least} dimensions")
    return value.shape


def rank_of(value: Value) -> int:
    return len(shape_of(value))


def fixed(size: Dim) -> int:
    if not isinstance(size, int):
        raise Undetermined
    return size


def unknown_shape(rank: int) -> Shape:
    return tuple(Symbol() for _ in range(rank))


def dim_array(items: Iterable[Dim]) -> Array:
    elements = list(items)
    return np.array(elements, np.int64 if dims.static(elements) is not None else object)


def dim_list(node: Node, name: str, slot: int) -> Shape | None:
    """A list that old opsets give as an attribute and new ones as an operand; None if absent."""
    if name in node.attributes:
        return tuple(node.attributes[name])
    value = node.optional(slot)
    if value is None:
        return None
    content = value.content if value.weights is None else value.array
    if content is None:
        raise Undetermined
    return tuple(content.reshape(-1).tolist())


def int_list(node: Node, name: str, slot: int) -> tuple[int, ...] | None:
    items = dim_list(node, name, slot)
    numbers = dims.static(items)
    if items is not None and numbers is None:
        raise Undetermined
    return numbers


def axis_index(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Invalid(f"axis {axis} does not exist in {rank} dimensions")
    return axis % rank


def axis_indexes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    result = tuple(axis_index(axis, rank) for axis in axes)
    require(len(set(result)) == len(result), "it names an axis twice")
    return result


def agree(node: Node, left: Dim, right: Dim, what: str) -> Dim:
    """The one size that two dimensions must have for the node to be valid."""
    if not node.context.equal(left, right) and _is_settled(node, left - right):
        raise Invalid(f"{what} must be equal, but are {left} and {right}")
    return right if isinstance(right, int) else left


def require_shape(node: Node, value: Value | None, shape: Shape) -> None:
    if value is not None and value.shape is not None:
        for actual, expected in zip(shape_of(value, len(shape)), shape, strict=True):
            if actual != expected:
                agree(node, actual, expected, f"the sizes of {value} and of {list(shape)}")


def require_single(node: Node, *values: Value | None) -> None:
    for value in values:
        if value and value.shape is not None:
            agree(node, dims.product(value.shape), 1, f"the number of elements in {value} and 1")


def require_order(node: Node, low: Dim, high: Dim, reason: str) -> None:
    if not node.context.at_most(low, high) and _is_settled(node, high - low):
        raise Invalid(reason)


def _is_settled(node: Node, dim: Dim) -> bool:
    """Whether a condition on `dim` that could not be established is really false."""
    assumptions = node.context.assumptions
    return dims.symbols(dim) <= (assumptions.example.keys() if assumptions else frozenset())


def broadcast(node: Node, shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            rank = max(len(shape), len(result))
            padded = ((1,) * (rank - len(each)) + each for each in (result, shape))
            result = tuple(_broadcast_dim(node, *pair) for pair in zip(*padded, strict=True))
    return result


def _broadcast_dim(node: Node, left: Dim, right: Dim) -> Dim:
    if left == 1 or right == 1:
        return left * right
    if node.context.equal(left, right):
        return right if isinstance(right, int) else left
    if _is_settled(node, left - right):
        # A symbol that happens to be 1 is compiled as the constant, by the caller's next attempt.
        raise Invalid(f"sizes {left} and {right} do not broadcast")
    if isinstance(left, int) or isinstance(right, int):
        return left if isinstance(left, int) else right
    return node.context.broadcasts.of(left, right) if node.context.assumptions is None else Symbol()


def require_broadcast_to(node: Node, value: Value | None, shape: Shape) -> None:
    if value is not None and value.shape is not None:
        if len(value.shape) > len(shape):
            raise Invalid(f"{value} does not broadcast to {list(shape)}")
        for size, whole in zip(value.shape[::-1], shape[::-1], strict=False):
            if size not in (1, whole):
                agree(node, size, whole, f"the sizes of {value} and of {list(shape)}")
