"""Values, nodes and graphs. To change a graph that is in use, go through an `Editor`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from loopwise.graph.context import Context, Schema
from loopwise.graph.dims import Shape
from loopwise.graph.types import Array, DType, TensorType, Weights

RANK_GAP = 1 << 20  # Room for nodes that edits put between two neighbours.
CONTENT_LIMIT = 128  # The most elements that inference tracks in one value.
# The schema of Delay, whose first operand may come from a node that is ordered after it.
DELAY = Schema(1, {"steps": 1, "direction": "past"}, lambda _: None)

# Starts the name of an attribute that is a flag for the compiler. Files hold it as metadata.
OWN_PREFIX = "loopwise."


class Value:
    """A tensor: an input, a constant, a capture from an outer graph, or the result of a node."""

    __slots__ = ("dtype", "known", "name", "origin", "producer", "shape", "uses", "weights")

    def __init__(
        self, name: str = "", dtype: DType | None = None, shape: Shape | None = None
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = shape
        self.producer: Node | None = None
        self.uses: dict[tuple[Node, int], None] = {}
        self.weights: Weights | None = None  # Set if the value is the same in every run.
        self.known: Array | None = None  # Elements as dimensions, if some of them are symbolic.
        self.origin: Any = None

    @staticmethod
    def constant(data: Weights | Array, name: str = "") -> Value:
        weights = data if isinstance(data, Weights) else Weights.of(data)
        value = Value(name, weights.dtype, weights.shape)
        value.weights = weights
        return value

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def array(self) -> Array | None:
        """The elements, if they are the same in every run."""
        return None if self.weights is None else self.weights.array

    @property
    def content(self) -> Array | None:
        """The elements of a small tensor, as numbers or as an object array of dimensions."""
        if self.weights is not None and math.prod(self.weights.shape) <= CONTENT_LIMIT:
            return self.weights.array
        return self.known

    @property
    def readers(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses))

    def learn_from(self, other: Value) -> None:
        """Take over all that is known of a value with the same elements."""
        self.dtype, self.shape = other.dtype, other.shape
        self.weights, self.known = other.weights, other.known

    def copy(self) -> Value:
        twin = Value(self.name)
        twin.learn_from(self)
        twin.origin = self.origin
        return twin

    def __repr__(self) -> str:
        return f'"{self.name}" ({self.type})' if self.name else str(self.type)


class Node:
    """One use of an operator. Its attributes never change; a rewrite makes a new node.

    Subgraphs are closed. What they read from outside comes last in `inputs`, `captured` values
    in all, and each subgraph lists as many `captures` in the same order.
    """

    __slots__ = (
        "attributes",
        "captured",
        "domain",
        "graph",
        "inputs",
        "name",
        "op_type",
        "origin",
        "outputs",
        "rank",
        "schema",
    )

    def __init__(
        self,
        graph: Graph,
        op_type: str,
        inputs: Iterable[Value | None],
        outputs: Iterable[Value],
        attributes: Mapping[str, Any],
        name: str = "",
        domain: str = "",
        captured: int = 0,
    ) -> None:
        self.graph = graph
        self.op_type = op_type
        self.domain = domain
        self.name = name
        self.inputs = list(inputs)
        self.outputs = tuple(outputs)
        self.attributes = attributes
        self.captured = captured
        self.schema: Schema | None = graph.context.schema(op_type, domain)
        self.origin: Any = None
        self.rank = 0  # Greater than that of every node that it reads from.
        for value in self.outputs:
            value.producer = self

    @property
    def context(self) -> Context:
        return self.graph.context

    @property
    def version(self) -> int:
        """The opset in which this form of the operator first appeared."""
        return self.schema.version if self.schema else 0

    @property
    def operands(self) -> list[Value | None]:
        return self.inputs[: len(self.inputs) - self.captured]

    @property
    def captures(self) -> list[Value]:
        return [value for value in self.inputs[len(self.inputs) - self.captured :] if value]

    @property
    def subgraphs(self) -> list[Graph]:
        found = []
        for attribute in self.attributes.values():
            if isinstance(attribute, Graph):
                found.append(attribute)
            elif isinstance(attribute, tuple) and attribute and isinstance(attribute[0], Graph):
                found.extend(attribute)
        return found

    def input(self, slot: int) -> Value:
        """An operand that the operator requires."""
        value = self.inputs[slot]
        assert value is not None
        return value

    def optional(self, slot: int) -> Value | None:
        return self.inputs[slot] if slot < len(self.inputs) - self.captured else None

    def get(self, name: str, fallback: Any = None) -> Any:
        """An attribute; else its default in the standard; else `fallback`."""
        if name in self.attributes:
            return self.attributes[name]
        return self.schema.defaults.get(name, fallback) if self.schema else fallback

    @property
    def is_delay(self) -> bool:
        return self.schema is DELAY

    def predecessors(self) -> Iterator[Node]:
        """The nodes that must come first. What a Delay delays need not: it may close a cycle."""
        inputs = self.inputs[1:] if self.schema is DELAY else self.inputs
        return (value.producer for value in inputs if value and value.producer)

    def successors(self) -> Iterator[Node]:
        return (
            node
            for value in self.outputs
            for node, slot in value.uses
            if slot or node.schema is not DELAY
        )

    def __repr__(self) -> str:
        if self.name:
            return f'{self.op_type} "{self.name}"'
        result = next((value.name for value in self.outputs if value.name), "")
        return f'{self.op_type} (giving "{result}")' if result else self.op_type


@dataclass(frozen=True, slots=True)
class Port:
    """An output's name and declaration, which stay while edits change the value behind it."""

    name: str
    origin: Any = None
    is_decisive: bool = False  # A later stage lets its last bits decide something.


class Graph:
    """Nodes between inputs and outputs. Constants belong to no list: they live while in use."""

    __slots__ = (
        "captures",
        "context",
        "defaults",
        "fault",
        "inputs",
        "members",
        "name",
        "origin",
        "ports",
        "sink",
        "spare",
    )

    def __init__(self, context: Context, name: str = "") -> None:
        self.context = context
        self.name = name
        self.inputs: list[Value] = []
        self.captures: list[Value] = []
        self.defaults: dict[Value, Weights] = {}  # Of inputs that a run may leave out.
        self.spare: list[Value] = []  # Constants to write even if nothing reads them.
        self.members: dict[Node, None] = {}
        self.ports: list[Port] = []
        # The outputs are the inputs of this node, so they count as uses like any other.
        self.sink = Node(self, "<outputs>", (), (), {}, domain="loopwise")
        self.sink.rank = 1 << 62
        self.fault: str | None = None  # Why this branch cannot run on the shapes at hand.
        self.origin: Any = None

    @property
    def outputs(self) -> list[Value]:
        return [value for value in self.sink.inputs if value]

    def nodes(self) -> list[Node]:
        """A snapshot in topological order."""
        return sorted(self.members, key=lambda node: node.rank)

    def walk(self) -> Iterator[Graph]:
        """This graph, then those nested in it at any depth."""
        pending = [self]
        while pending:
            graph = pending.pop()
            yield graph
            for node in graph.members:
                if node.attributes:
                    pending.extend(node.subgraphs)

    def link(self, node: Node) -> None:
        """Make `node` a member at the rank that it has."""
        self.members[node] = None
        for slot, value in enumerate(node.inputs):
            if value:
                value.uses[node, slot] = None

    def unlink(self, node: Node) -> None:
        del self.members[node]
        for slot, value in enumerate(node.inputs):
            if value:
                del value.uses[node, slot]

    def append(self, node: Node) -> None:
        """Add a node whose operands are there. While none is removed, it comes last."""
        earlier = (each.rank for each in node.predecessors())
        node.rank = max(len(self.members) * RANK_GAP, *earlier, 0) + RANK_GAP
        self.link(node)

    def reorder(self, nodes: Iterable[Node]) -> None:
        """Rank all the members anew in a topological order, with room between them."""
        for position, node in enumerate(nodes, 1):
            node.rank = position * RANK_GAP

    def clear_outputs(self) -> None:
        for slot, value in enumerate(self.outputs):
            del value.uses[self.sink, slot]
        self.sink.inputs, self.ports = [], []

    def set_outputs(self, outputs: Iterable[tuple[Value, Port]]) -> None:
        self.clear_outputs()
        for value, port in outputs:
            self.add_output(value, port)

    def add_output(self, value: Value, port: Port) -> None:
        value.uses[self.sink, len(self.ports)] = None
        self.sink.inputs.append(value)
        self.ports.append(port)

    def clone(self, context: Context | None = None) -> Graph:
        """An independent copy that shares weights. By default its context is a copy too."""
        twin = Graph(context or replace(self.context, sizes=set()), self.name)
        twin.origin, twin.fault = self.origin, self.fault
        twins = Twins()
        twin.inputs = [twins[value] for value in self.inputs]
        twin.captures = [twins[value] for value in self.captures]
        twin.spare = [twins[value] for value in self.spare]
        twin.defaults = {twins[value]: weights for value, weights in self.defaults.items()}
        for node in self.nodes():
            twin.append(copy_node(node, twin, twins))
        twin.set_outputs(zip(map(twins.__getitem__, self.outputs), self.ports, strict=True))
        return twin


class Twins(dict[Value, Value]):
    """Maps values to their copies, and makes each copy when it is first asked for."""

    def __missing__(self, value: Value) -> Value:
        twin = self[value] = value.copy()
        return twin


def copy_node(node: Node, graph: Graph, twins: Twins) -> Node:
    """A copy of `node` for `graph`, not yet a member of it."""
    attributes = node.attributes
    if attributes and node.subgraphs:
        attributes = {name: _copy_attribute(item, graph) for name, item in attributes.items()}
    inputs: Sequence[Value | None] = [value and twins[value] for value in node.inputs]
    outputs = [twins[value] for value in node.outputs]
    twin = Node(
        graph, node.op_type, inputs, outputs, attributes, node.name, node.domain, node.captured
    )
    twin.schema, twin.origin = node.schema, node.origin
    return twin


def _copy_attribute(attribute: Any, graph: Graph) -> Any:
    if isinstance(attribute, tuple):
        return tuple(_copy_attribute(item, graph) for item in attribute)
    return attribute.clone(graph.context) if isinstance(attribute, Graph) else attribute
