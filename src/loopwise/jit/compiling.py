"""The compiler's side of the JIT: outlines a recipe, and compiles its orders."""

from collections.abc import Iterable

import numpy as np

from loopwise import pipeline
from loopwise.errors import ModelError
from loopwise.graph import Assumptions, Dim, Editor, Graph, Symbol, Value, dims
from loopwise.graph.core import CONTENT_LIMIT
from loopwise.graph.inputs import declared_inputs
from loopwise.jit.orders import Code, ModelOutline, Order
from loopwise.jit.recipe import Recipe
from loopwise.jit.stages import Handover
from loopwise.pass_runner import compiling
from loopwise.recurrence import end_stage
from loopwise.recurrence.draws import KEY, add_key_input, needs_key
from loopwise.recurrence.ranges import can_count
from loopwise.recurrence.stages import MOST_SIZES
from loopwise.rewrite.deciding import deciding_inputs, model_switches
from loopwise.rewrite.expansion import NeedsReference
from loopwise.runtime.fingerprint import digest


class OrderCompiler:
    """A graph holds the weights that passes have computed, so none is kept past a compile."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._kept: Graph | None = None

    @compiling()
    def outline(self) -> ModelOutline | NeedsReference:
        """A refusal is returned, not raised, so that the cache keeps it too."""
        try:
            graph, key = self._prepared()
        except NeedsReference as refusal:
            return NeedsReference(*refusal.args)  # Without the frames, which hold the graph.
        self._kept = graph
        return self.outline_of(graph, key)

    @staticmethod
    def outline_of(graph: Graph, key: str | None) -> ModelOutline:
        numbers: dict[Dim, int] = {}

        def labels(sizes: Iterable[Dim]) -> tuple[int | None, ...]:
            return tuple(
                None if isinstance(n, int) else numbers.setdefault(n, len(numbers)) for n in sizes
            )

        integers = {value.name for value in graph.inputs if value.dtype in ("int32", "int64")}
        sizing, elements = integers & deciding_inputs(graph).keys(), {}
        for value in graph.inputs:
            count = dims.product(value.shape) if value.shape is not None else None
            if value.known is not None:
                elements[value.name] = labels(m for n in value.known.flat for m in (n, -n))
            elif value.name in sizing and isinstance(count, int) and 0 < count <= MOST_SIZES:
                elements[value.name] = labels(Symbol() for _ in range(2 * count))
        # Other integers, and the operands of a Range, end a stage as computed values do.
        deciding = deciding_inputs(graph, {n for n in graph.members if can_count(n, graph)})
        for value in graph.inputs:
            if value.name in elements or (value.name in integers and not dims.static(value.shape)):
                deciding.pop(value.name, None)
        deciding |= model_switches(graph)
        return ModelOutline(
            tuple(each for each in declared_inputs(graph) if each.name != key),
            tuple(port.name for port in graph.ports),
            key,
            {name: str(node) for name, node in deciding.items()},
            CONTENT_LIMIT,
            {value.name: labels(value.shape or ()) for value in graph.inputs},
            elements,
        )

    @compiling()
    def build(self, order: Order) -> tuple[Code, Graph | None]:
        """The code of the first stage, and the graph of the later one."""
        graph, order = self.narrowed(order)
        stage = end_stage(graph)
        first = order.code_for(pipeline.compile_graph(graph, self._recipe.options))
        if not stage:
            return Code(order, first, None, ""), None
        handover = Handover([value.name for value in stage.graph.inputs], stage.outputs)
        facts = order, first.code, first.weights, first.inputs, first.outputs, handover
        identity = digest(facts) if self._recipe.cache else ""
        return Code(order, first, handover, identity), stage.graph

    def single_step(self, order: Order) -> Order | None:
        """The order for one token, if the model appends its input to a cache as a decoder does.

        The sign is an output of the size `new`, with another of the size `past + new` or with a
        fed offset.
        """
        graph = self._specialized(self._prepared()[0], order, slices_fit=True)
        assumptions = _assumptions(graph)
        sizes, example = {n for y in graph.outputs for n in y.shape or ()}, assumptions.example
        fed = {~size for each in order.elements.values() for size in each[::2]}
        offsets = {symbol for at, symbol in enumerate(example) if at in fed}
        for new in (symbol for symbol in example if symbol in sizes and symbol not in offsets):
            pasts = {past for past in example if past is not new and past + new in sizes} or offsets
            if pasts and example[new] > 1 and not end_stage(graph):
                conditions = assumptions.nonnegative
                ones = {n for n in example if n is new or {n - new, new - n} <= conditions.keys()}
                # The past takes the rest of the tokens, so that a mask over both keeps its size.
                grown = {past: example[past] + example[new] - 1 for past in pasts}
                moved = {**example, **grown, **dict.fromkeys(ones, 1)}
                step = order._replace(example=tuple(moved.values()))
                return step.with_fixed({at for at, n in enumerate(example) if n in ones})
        return None

    def _prepared(self) -> tuple[Graph, str | None]:
        """The graph, and the name of the input that was added for its random operators."""
        graph = self._recipe.prepared()
        if not needs_key(graph):
            return graph, None
        add_key_input(graph)
        return graph, KEY

    def narrowed(self, order: Order, *, offsets_fit: bool = False) -> tuple[Graph, Order]:
        """The graph for `order`, made again if the model turns out to allow fewer sizes.

        It may force a size, as of channels that a file leaves open. Or it may rely on a slice at
        a fed offset having its full length, which is then as a rule a constant. With
        `offsets_fit`, such slices are taken to lie within their data wherever they do now.
        """
        source, self._kept = self._kept or self._prepared()[0], None
        has_offsets = any(size < 0 for sizes in order.elements.values() for size in sizes)
        try:
            graph = self._specialized(source, order, has_offsets and offsets_fit)
            slices_fit = has_offsets and (offsets_fit or _relies_on_clamps(graph))
        except ModelError:
            if not order.example:
                raise
            graph, slices_fit = self._specialized(source, order, slices_fit=True), True
        pinned = _pinned_sizes(graph)
        if pinned or slices_fit != _assumptions(graph).slices_fit:
            graph = self._specialized(source, order := order.with_fixed(pinned), slices_fit)
        return graph, order

    def _specialized(self, source: Graph, order: Order, slices_fit: bool = False) -> Graph:
        graph = source.clone() if order.elements else source
        symbols = [Symbol("n") for _ in order.example]

        def dimensions(sizes: Iterable[int]) -> dims.Shape:
            return tuple(n if n >= 0 else symbols[~n] for n in sizes)

        for value in graph.inputs:
            if value.name in order.elements:
                _set_elements(graph, value, dimensions(order.elements[value.name]))
        shapes = {name: dimensions(shape) for name, shape in order.shapes.items()}
        example = dict(zip(symbols, order.example, strict=True))
        options = self._recipe.options
        return pipeline.specialize(graph, options, shapes, order.values, example, slices_fit)


def _assumptions(graph: Graph) -> Assumptions:
    assert graph.context.assumptions is not None
    return graph.context.assumptions


def _relies_on_clamps(graph: Graph) -> bool:
    conditions = _assumptions(graph).nonnegative
    atoms = (atom for dim in conditions if -dim in conditions for atom in dims.atoms(dim))
    return any(isinstance(atom, dims.Binary) and atom.kind != "//" for atom in atoms)


def _pinned_sizes(graph: Graph) -> set[int]:
    """The run-time sizes of which the graph allows only one value."""
    assumptions = _assumptions(graph)
    return {
        at
        for at, (symbol, size) in enumerate(assumptions.example.items())
        if size - symbol in assumptions.nonnegative
        and (not size or symbol - size in assumptions.nonnegative)
    }


def _set_elements(graph: Graph, value: Value, sizes: dims.Shape) -> None:
    """Make the integers of an input known, given their `element_sizes`."""
    numbers = [plus - minus for plus, minus in zip(sizes[::2], sizes[1::2], strict=True)]
    value.known = known = np.array(numbers, object).reshape(dims.static(value.shape))
    if dims.static(numbers) is not None:
        value.known = None
        Editor(graph).replace(value, Value.constant(known.astype(value.dtype), value.name))
