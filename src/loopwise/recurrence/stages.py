"""Ends a stage of a program where a shape depends on computed data.

n = ReduceSum(lengths); y = Range(0, n)    =>    n = ReduceSum(lengths)  |  y = Range(0, n)

In the next stage, `n` is an input whose elements are `known` as dimensions, as a shape's are. That
stage is then a model like any other, which is compiled for all its sizes.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from loopwise.graph import Context, Editor, Graph, Node, Port, Symbol, Value, dims
from loopwise.graph.core import CONTENT_LIMIT, Twins, copy_node
from loopwise.graph.types import BOOL, INT64
from loopwise.ops import definition
from loopwise.ops.decisions import decisive_values
from loopwise.ops.emitter import Emitter
from loopwise.rewrite.dead_code import remove_dead_code

MOST_SIZES = 16  # A deciding value of more integers than this is compiled in, as real numbers are.


@dataclass(frozen=True, slots=True)
class NextStage:
    """The rest of a program. Its inputs are named after the last stage's inputs and outputs."""

    graph: Graph
    outputs: list[str]  # Of the whole. Each comes from this stage if it has one of that name.


def is_sized(value: Value, context: Context) -> bool:
    """Whether the shape follows from the shapes of the inputs."""
    given = context.assumptions.example.keys() if context.assumptions else frozenset()
    return value.shape is not None and all(dims.symbols(size) <= given for size in value.shape)


def is_sized_throughout(node: Node) -> bool:
    """Whether `is_sized` holds for the results of `node`, and for all values of its subgraphs."""
    bodies = [body for body in node.subgraphs if body.fault is None]
    nodes = [node, *(inner for body in bodies for inner in body.members)]
    return all(is_sized(value, node.context) for each in nodes for value in each.outputs)


def stale_nodes(graph: Graph) -> int:
    """How many nodes lack a size, although a rewrite has since given them all that decides it."""
    return sum(
        not all(is_sized(value, graph.context) for value in node.outputs)
        and all(is_sized(value, graph.context) for value in node.inputs if value)
        and all(value.content is not None for value in op.static_values(node) if value)
        for node in graph.members
        if (op := definition(node)) and not node.subgraphs
    )


def find_cut(graph: Graph) -> tuple[dict[Node, None], dict[Value, None]]:
    """The nodes that cannot be sized before others have run, and the values that they wait for."""
    later: dict[Node, None] = {}
    deciding: dict[Value, None] = {}
    for node in graph.nodes():
        unknown = _unknown_operands(node)
        if (
            unknown
            or any(source in later for source in node.predecessors())
            or not all(is_sized(value, graph.context) for value in node.outputs)
        ):
            later[node] = None
            deciding.update((value, None) for value in unknown if value.producer not in later)
    return later, deciding


def end_stage(graph: Graph) -> NextStage | None:
    """Cut from `graph` all that cannot be sized before it has run, and give that as a graph."""
    later, deciding = find_cut(graph)
    if not deciding:
        return None
    stage = _StageCutter(graph, later, deciding).stage()
    remove_dead_code(graph)
    return stage


def _unknown_operands(node: Node) -> list[Value]:
    """The operands that the compiler must know, and could if it ended a stage at them."""
    op = definition(node)
    wanted = op.static_values(node) if op else []
    if node.op_type in ("Loop", "If") and not is_sized_throughout(node):
        wanted += node.inputs[:1]  # The limit, or the condition.
    for body in node.subgraphs if node.attributes else ():
        needed = {value for inner in body.members for value in _unknown_operands(inner)}
        wanted += [o for i, o in zip(body.captures, node.captures, strict=True) if i in needed]
    return [
        value
        for value in wanted
        if value
        and value.content is None
        and (shape := dims.static(value.shape)) is not None
        and math.prod(shape) <= CONTENT_LIMIT
        and (_is_size(value) or value.producer)
    ]


def _is_size(value: Value) -> bool:
    count = math.prod(dims.static(value.shape) or ())
    return value.dtype in ("int32", "int64", "bool") and 0 < count <= MOST_SIZES


class _StageCutter:
    def __init__(self, graph: Graph, later: dict[Node, None], deciding: dict[Value, None]) -> None:
        self.graph, self.later, self.deciding = graph, later, deciding
        self.rest = Graph(replace(graph.context, assumptions=None, sizes=set()), graph.name)
        self.names = {value: value.name for value in graph.inputs}
        self.taken = {*self.names.values(), *(port.name for port in graph.ports)}
        self.twins = Twins()
        self.decisive = decisive_values(graph)

    def stage(self) -> NextStage:
        graph, rest = self.graph, self.rest
        outputs = list(zip(graph.outputs, graph.ports, strict=True))
        graph.clear_outputs()
        for value, port in outputs:
            if value.producer not in self.later:
                graph.add_output(value, port)
        nodes = self._nodes()
        editor = Editor(rest)
        for node in sorted(nodes, key=lambda node: node.rank):
            for value in filter(None, node.inputs):
                if (value.producer or not value.weights) and value not in self.twins:
                    self.twins[value] = self._receive(value)
            editor.insert(copy_node(node, rest, self.twins))
        for value, port in outputs:
            if value.producer in self.later:
                rest.add_output(self.twins[value], port)
        for node in self.later:
            graph.unlink(node)
        return NextStage(rest, [port.name for _, port in outputs])

    def _nodes(self) -> set[Node]:
        """The nodes of the next stage. It repeats arithmetic on shapes, to see through it too."""
        nodes, pending = set(self.later), list(self.later)
        while pending:
            for value in pending.pop().inputs:
                source = value.producer if value and value.content is not None else None
                if source and source not in nodes:
                    nodes.add(source)
                    pending.append(source)
        return nodes

    def _fresh(self, wish: str) -> str:
        name = wish or "value"
        while name in self.taken:
            name = f"{wish or 'value'}.{len(self.taken)}" + "_" * name.count(".")
        self.taken.add(name)
        return name

    def _receive(self, value: Value) -> Value:
        """The next stage's counterpart of a value of this one."""
        is_size = value in self.deciding and _is_size(value)
        if is_size and value.dtype == BOOL:  # Only integers are sizes.
            count = self._input(Emitter(self.graph).cast(value, INT64), is_size)
            return Emitter(self.rest)("Greater", count, 0)
        return self._input(value, is_size)

    def _input(self, value: Value, is_size: bool) -> Value:
        if value not in self.names:
            self.names[value] = self._fresh(value.name)
            self.graph.add_output(value, Port(self.names[value], None, value in self.decisive))
        self.rest.inputs.append(twin := Value(self.names[value]))
        twin.dtype, twin.shape, twin.known = value.dtype, value.shape, value.known
        if is_size:
            shape = dims.static(value.shape) or ()
            signed = [Symbol() - Symbol() for _ in range(math.prod(shape))]
            twin.known = np.array(signed, object).reshape(shape)
        return twin
