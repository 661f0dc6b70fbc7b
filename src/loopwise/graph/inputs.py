"""Describes the inputs of a graph to the runtime, which knows no graphs."""

from loopwise.graph.core import Graph
from loopwise.graph.dims import Shape
from loopwise.runtime.feeds import CONTAINER, Input


def declared_inputs(graph: Graph) -> tuple[Input, ...]:
    return tuple(
        Input(
            value.name,
            CONTAINER if value.dtype is None else value.dtype,
            _declared(value.shape),
            value in graph.defaults,
        )
        for value in graph.inputs
    )


def _declared(shape: Shape | None) -> tuple[int | str, ...] | None:
    return None if shape is None else tuple(n if isinstance(n, int) else str(n) for n in shape)
