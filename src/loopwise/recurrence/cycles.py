"""Which parts of a loop's body depend on their own past."""

from collections import defaultdict
from typing import TypeAlias

from loopwise.graph import Node, Value, dims
from loopwise.graph.components import strong_components
from loopwise.recurrence.form import Recurrence

Vertex: TypeAlias = Node | Value  # A node of the body, or a state.


class Cycles:
    """The strongly connected components of a body, in which each state reads its next value.

    A value that cannot be stacked over time, because its type is not known or its shape may vary,
    ties its producer and its readers into one component too.
    """

    def __init__(self, loop: Recurrence) -> None:
        self.updates = loop.updates
        self.sources: dict[Vertex, list[Vertex]] = defaultdict(list)
        outer = (*loop.body.inputs, *loop.body.captures)
        steady = {s for value in outer for size in value.shape or () for s in dims.symbols(size)}
        vertices: list[Vertex] = [*loop.body.nodes(), *self.updates]
        for vertex in vertices:
            for value in self.operands(vertex):
                source = self.vertex_of(value)
                if source is None:
                    continue
                self.sources[vertex].append(source)
                shape = value.shape
                is_typed = value.dtype is not None and shape is not None
                if not is_typed or any(not dims.symbols(size) <= steady for size in shape or ()):
                    self.sources[source].append(vertex)
        self.components = strong_components(vertices, self.sources.__getitem__)
        self.place = {v: at for at, component in enumerate(self.components) for v in component}

    def operands(self, vertex: Vertex) -> list[Value]:
        if isinstance(vertex, Value):
            return [self.updates[vertex]]
        return [value for value in vertex.inputs if value]

    def vertex_of(self, value: Value) -> Vertex | None:
        return value if value in self.updates else value.producer

    def is_on_cycle(self, node: Node) -> bool:
        return len(self.components[self.place[node]]) > 1

    def feeds_back(self, value: Value, reader: Node) -> bool:
        """Whether `value` depends on what `reader` gave at an earlier step."""
        source = self.vertex_of(value)
        return source in self.place and self.place[source] == self.place.get(reader)
