"""The compiler's side of the JIT: outlines a recipe, and compiles its orders."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from loopwise import pipeline
from loopwise.graph import Dim, Editor, Graph, Symbol, Value, dims
from loopwise.graph.core import CONTENT_LIMIT
from loopwise.graph.inputs import declared_inputs
from loopwise.jit.orders import Code, ModelOutline, Order
from loopwise.jit.recipe import Recipe
from loopwise.jit.stages import Handover
from loopwise.pass_runner import compiling
from loopwise.recurrence import end_stage
from loopwise.recurrence.draws import KEY, add_key_input, needs_key
from loopwise.rewrite.deciding import deciding_inputs
from loopwise.rewrite.expansion import NeedsReference
from loopwise.runtime.fingerprint import digest


class OrderCompiler:
    """A graph holds two more copies of the weights, so none is kept past its first compile."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._kept: Graph | None = None

    def outline(self) -> ModelOutline | NeedsReference:
        """A refusal is returned, not raised, so that the cache keeps it too."""
        try:
            graph, key = self._prepared()
        except NeedsReference as refusal:
            return NeedsReference(*refusal.args)  # Without the frames, which hold the graph.
        self._kept = graph
        numbers: dict[Dim, int] = {}

        def labels(sizes: Iterable[Dim]) -> tuple[int | None, ...]:
            return tuple(
                None if isinstance(n, int) else numbers.setdefault(n, len(numbers)) for n in sizes
            )

        elements = {
            value.name: labels(signed for n in value.known.flat for signed in (n, -n))
            for value in graph.inputs
            if value.known is not None
        }
        return ModelOutline(
            tuple(each for each in declared_inputs(graph) if each.name != key),
            tuple(port.name for port in graph.ports),
            key,
            frozenset(deciding_inputs(graph) - elements.keys()),
            CONTENT_LIMIT,
            {value.name: labels(value.shape or ()) for value in graph.inputs},
            elements,
        )

    @compiling()
    def build(self, order: Order) -> tuple[Code, Graph | None]:
        """The code of the first stage, and the graph of the later one."""
        graph, options = self._specialized(order), self._recipe.options
        stage = end_stage(graph)
        first = pipeline.compile_graph(graph, options)
        slots = tuple(s._replace(elements=order.elements.get(s.name, ())) for s in first.inputs)
        first = replace(first, inputs=slots, fixed=order.values)
        if not stage:
            return Code(order, first, None, ""), None
        handover = Handover([value.name for value in stage.graph.inputs], stage.outputs)
        facts = order, first.code, first.weights, first.inputs, first.outputs, handover
        identity = digest(facts) if self._recipe.cache else ""
        return Code(order, first, handover, identity), stage.graph

    def _prepared(self) -> tuple[Graph, str | None]:
        """The graph, and the name of the input that was added for its random operators."""
        graph = self._recipe.prepared()
        if not needs_key(graph):
            return graph, None
        add_key_input(graph)
        return graph, KEY

    def _specialized(self, order: Order) -> Graph:
        graph, self._kept = self._kept or self._prepared()[0], None
        symbols = [Symbol("n") for _ in order.example]

        def dimensions(sizes: Iterable[int]) -> dims.Shape:
            return tuple(n if n >= 0 else symbols[~n] for n in sizes)

        for value in graph.inputs:
            if value.name in order.elements:
                _set_elements(graph, value, dimensions(order.elements[value.name]))
        shapes = {name: dimensions(shape) for name, shape in order.shapes.items()}
        example = dict(zip(symbols, order.example, strict=True))
        return pipeline.specialize(graph, self._recipe.options, shapes, order.values, example)


def _set_elements(graph: Graph, value: Value, sizes: dims.Shape) -> None:
    """Make the integers of an input known, given their `element_sizes`."""
    numbers = [plus - minus for plus, minus in zip(sizes[::2], sizes[1::2], strict=True)]
    value.known = known = np.array(numbers, object).reshape(dims.static(value.shape))
    if dims.static(numbers) is not None:
        value.known = None
        Editor(graph).replace(value, Value.constant(known.astype(value.dtype), value.name))
