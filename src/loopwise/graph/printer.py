"""A graph as text, for people and for tests."""

import math
from typing import Any

from loopwise.errors import printable
from loopwise.graph.core import Graph, Value

_INLINE_ELEMENTS = 8


def format_graph(graph: Graph) -> str:
    return "\n".join(map(printable, _GraphPrinter().lines(graph, "graph")))


class _GraphPrinter:
    def __init__(self) -> None:
        self.numbers: dict[Value, int] = {}

    def name(self, value: Value | None) -> str:
        if value is None:
            return "_"
        weights = value.weights
        if weights and not value.producer and math.prod(weights.shape) <= _INLINE_ELEMENTS:
            return str(weights.array.tolist())
        return f"%{value.name or self.numbers.setdefault(value, len(self.numbers))}"

    def declare(self, values: list[Value] | tuple[Value, ...]) -> str:
        return ", ".join(f"{self.name(value)}: {value.type}" for value in values)

    def lines(self, graph: Graph, title: str) -> list[str]:
        lines = [f"{title}({self.declare(graph.inputs + graph.captures)}):"]
        for node in graph.nodes():
            arguments = [self.name(value) for value in node.inputs]
            nested: list[str] = []
            for key, attribute in sorted(node.attributes.items()):
                if isinstance(attribute, Graph):
                    nested += self.lines(attribute, key)
                else:
                    arguments.append(f"{key}={_format_attribute(attribute)}")
            operator = f"{node.domain}.{node.op_type}".lstrip(".")
            lines.append(f"  {self.declare(node.outputs)} = {operator}({', '.join(arguments)})")
            lines += [f"    {line}" for line in nested]
        return [*lines, f"  return {', '.join(map(self.name, graph.outputs))}"]


def _format_attribute(attribute: Any) -> str:
    if isinstance(attribute, tuple):
        return f"[{', '.join(map(_format_attribute, attribute))}]"
    return f"{attribute:g}" if isinstance(attribute, float) else repr(attribute)
