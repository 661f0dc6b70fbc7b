"""Finds the outputs that attention reads as its cache, so that they are stored only once.

    present = Concat(past, new);  scores = MatMul(q, Transpose(present))

Other outputs are copies of what their readers use, which leaves the compiler free to choose its
layout. A cache is mostly old and read just once, so that copy would cost more than it saves.
"""

from collections.abc import Iterator

from loopwise.graph import Dim, Graph, Node, Symbol, Value, dims
from loopwise.kernel import views
from loopwise.kernel.builder import Builder
from loopwise.kernel.tensors import Buffer, Role, Tensor
from loopwise.ops import definition
from loopwise.ops.control import Conditional
from loopwise.ops.operands import shape_of
from loopwise.ops.reshaping import Reshaping, Transpose

_UPDATES = ("Concat", "TensorScatter", "ScatterND", "ScatterElements")
_LONGEST_CHAIN = 12
_DEEPEST_STACK = 6


class AttendedCaches:
    """The caches of a graph, and the places in its outputs where they are to lie."""

    def __init__(self, graph: Graph, build: Builder) -> None:
        self._build = build
        self.homes: dict[Value, Tensor] = {}
        self.outputs: dict[str, Buffer] = {}  # Those that hold a cache.
        self.lengths: set[Symbol] = set()  # The run-time sizes that count the keys held.
        for value, port in zip(graph.outputs, graph.ports, strict=True):
            if value.dtype is not None and value.shape is not None:
                output = Buffer(value.dtype, value.shape, Role.OUTPUT, port.name)
                if self._place(value, output, 0):
                    self.outputs[port.name] = output

    def _place(self, value: Value, home: Tensor, depth: int) -> bool:
        """Whether `value` is a cache, or is put together from some. It ends up in `home`."""
        node = value.producer
        if node is None or value in self.homes or value.shape is None or depth > _DEEPEST_STACK:
            return False
        products = list(_products(value, 0))
        if products and _is_update(value):
            self.homes[value] = home
            for product in products:
                keys = (*value.shape, *shape_of(product.input(1)))
                rows = shape_of(product.input(0))[:-1]
                self.lengths |= dims.all_symbols(keys) - dims.all_symbols(rows)
            return True
        parts = parts_of(self._build, node, value, home)
        found = [self._place(*part, depth + 1) for part in parts]
        if any(found) and node.op_type == "If":
            self.homes[value] = home
        return any(found)


def parts_of(
    build: Builder, node: Node, value: Value, home: Tensor
) -> Iterator[tuple[Value, Tensor]]:
    """What `value` is made of, each with its own place. Some models stack their caches."""
    if node.op_type == "If":
        sides = (side for side in Conditional.branches(node) if side.fault is None)
        yield from ((side.outputs[node.outputs.index(value)], home) for side in sides)
    elif any(x is None or x.shape is None for x in node.inputs):
        return
    elif isinstance(definition(node), Reshaping) and home.shape == value.shape:
        yield node.input(0), views.reshape(build, home, shape_of(node.input(0)))
    elif node.op_type == "Transpose":
        back = sorted(range(home.rank), key=Transpose.perm(node).__getitem__)
        yield node.input(0), views.transpose(build, home, back)
    elif node.op_type == "Concat":
        axis = node.get("axis") % home.rank
        start: Dim = 0
        for part in filter(None, node.inputs):
            yield part, views.cut(build, home, axis, start, shape_of(part)[axis])
            start += shape_of(part)[axis]


def _moves_data(node: Node) -> bool:
    op = definition(node)
    return bool(op and op.moves_data)


def _is_update(value: Value) -> bool:
    """Whether `value` is new data joined to something that was fed, or a part of that."""
    pending, is_joined = [value], False
    for each in pending:
        node = each.producer
        if node is None and not each.weights and is_joined:
            return True
        if node and len(pending) < _LONGEST_CHAIN:
            is_joined |= node.op_type in _UPDATES
            if node.op_type == "Concat":
                pending += filter(None, node.inputs)
            elif node.op_type in (*_UPDATES, "Pad") or _moves_data(node):
                pending.append(node.input(0))
    return False


def _products(value: Value, depth: int) -> Iterator[Node]:
    """The products with computed data that read `value`, however it is rearranged."""
    for node, slot in value.uses:
        if node.op_type in ("MatMul", "Einsum"):
            if [x and x.shape is not None and not x.weights for x in node.inputs] == [True, True]:
                yield node
        elif slot == 0 and depth < _LONGEST_CHAIN and _moves_data(node):
            for result in node.outputs:
                yield from _products(result, depth + 1)
