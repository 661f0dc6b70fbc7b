"""The inputs of a graph: their symbols, and their description for the runtime."""

from loopwise.graph.core import Graph
from loopwise.graph.dims import Shape, Symbol
from loopwise.runtime.feeds import CONTAINER, Input


def separate_dimensions(graph: Graph) -> None:
    """Give each open axis of each input a symbol of its own, under the name that it has.

    A shared name is a hint, by which streams find time. No runtime holds the feeds to it.
    """
    for value in graph.inputs:
        value.shape = value.shape and tuple(
            dim if isinstance(dim, int) else Symbol(dim.name if isinstance(dim, Symbol) else "?")
            for dim in value.shape
        )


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
