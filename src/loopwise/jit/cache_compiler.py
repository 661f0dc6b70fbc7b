"""Compiles the steps of a model whose caches a stream keeps, for any number of tokens held."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from loopwise import pipeline
from loopwise.errors import FeedError, ModelError, OptionError
from loopwise.graph import Graph, dims
from loopwise.graph.inputs import declared_inputs
from loopwise.graph.types import BOOL
from loopwise.jit.compiling import OrderCompiler
from loopwise.jit.orders import Fixing, ModelOutline, Order, general_order
from loopwise.jit.recipe import Recipe
from loopwise.jit.step_compiler import StepCompiler, step_outline
from loopwise.pass_runner import compiling
from loopwise.recurrence.draws import needs_key
from loopwise.recurrence.stages import find_cut, is_sized_throughout
from loopwise.rewrite.specialize import fix_constants
from loopwise.runtime.feeds import Feeds
from loopwise.runtime.step_caches import CacheProgram, StateStart, past_capacity
from loopwise.schedule.step import SCATTERS
from loopwise.streaming.growth import state_starts

_HELD = -1  # The label of each axis that grows.


class CacheCompiler(OrderCompiler):
    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        super().__init__(recipe)
        self._request, self._capacity = request, int(request["capacity"])

    def step(self) -> tuple[Graph, dict[str, str]]:
        """A new graph, and its pairs of state."""
        return StepCompiler(self._recipe, self._request).step

    def _prepared(self) -> tuple[Graph, None]:
        return self.step()[0], None

    def _source(self) -> Graph:
        """The graph that the next compile will start from. It is not to be changed."""
        self._kept = self._kept or self._prepared()[0]
        return self._kept

    @cached_property
    def _pairs(self) -> dict[str, str]:
        self._kept, pairs = self.step()
        return pairs

    def interface(self) -> tuple[Any, ...]:
        """The attributes of a `CacheSource` that come from the model."""
        pairs, graph = self._pairs, self._source()
        inputs = {each.name: each for each in declared_inputs(graph)}
        states = {name: inputs[name] for name in self._request["state"]}
        for name in (name for name, state in states.items() if state.shape is None):
            raise OptionError(f'The shape of "{name}" is not known.\n  Give it in `shapes`.')
        declared, blank = step_outline(graph, pairs)
        if not declared or not blank:
            raise OptionError(f"`state` leaves the model no {'output' if declared else 'input'}.")
        outline = self.outline_of(graph, None)
        # The sides of an If may differ in what they do with a cache, so each gets its own code.
        switches = {
            node.input(0).name: str(node)
            for node in graph.members
            if node.op_type == "If"
            and node.input(0) in graph.inputs
            and node.input(0).dtype == BOOL
        }
        outline = outline._replace(deciding={**outline.deciding, **switches})
        scatters = any(node.op_type in SCATTERS for each in graph.walk() for node in each.members)
        return pairs, declared, blank, states, outline, scatters

    def starts(self, ones: Mapping[str, tuple[bool, ...]], values: Feeds) -> dict[str, StateStart]:
        pairs = self._pairs
        graph = pipeline.without_defaults(self._source(), ones, pairs)
        fix_constants(graph, values)
        fed = {name: flags for name, flags in ones.items() if name not in values}
        return state_starts(graph, pairs, fed, self._capacity)

    @compiling()
    def compiled(
        self,
        exact: Order,
        outline: ModelOutline,
        starts: Mapping[str, StateStart],
        unstacked: frozenset[str],
    ) -> CacheProgram | None:
        """None if a step needs Python: for fresh random keys, or for shapes that depend on data."""
        pairs, source = self._pairs, self._source()
        if needs_key(source):
            return None
        try:
            graph, order = self.narrowed(_opened(exact, outline, starts), offsets_fit=True)
        except ModelError:  # Fixed sizes either work, or give the message in plain numbers.
            try:
                graph, order = self.narrowed(exact)
            except ModelError as error:
                raise _misfit(exact, starts, error) from error
        del source
        if not all(map(is_sized_throughout, graph.members)) or find_cut(graph)[1]:
            return None
        assert graph.context.assumptions is not None
        example = graph.context.assumptions.example
        nexts = {port.name: y for port, y in zip(graph.ports, graph.outputs, strict=True)}
        growing = [(name, axis) for name, start in starts.items() for axis in start.growing]
        lengths = set()
        for name, axis in growing:
            for size in (nexts[pairs[name]].shape or ())[axis : axis + 1]:
                lengths.add(length := int(dims.evaluate(size, example)))
                if (length := max(length, exact.shapes[name][axis])) > self._capacity:
                    raise past_capacity(name, length, self._capacity)
        # A mask over the cache comes without the axis of steps, but is new at each. Code that reads
        # no state is for a first step, and runs just once.
        is_repeated = any(start.is_updated for start in starts.values())
        timeless = {
            name
            for name in unstacked & order.shapes.keys()
            if is_repeated
            and not (lengths & {*exact.shapes[name][-1:]} and order.shapes[name][-1] < 0)
        }
        executable, layout = pipeline.compile_step(
            graph, self._recipe.options, pairs, self._capacity, timeless
        )
        tokens = (
            (name, axis)
            for name, shape in order.shapes.items()
            if name not in pairs and name not in unstacked
            for axis, size in enumerate(shape)
            if size < 0
        )
        return CacheProgram(
            order.code_for(executable),
            *layout,
            tuple(each for each in growing if each[0] in layout.replaced),
            tuple(tokens),
        )


def _opened(exact: Order, outline: ModelOutline, starts: Mapping[str, StateStart]) -> Order:
    """All open sizes but 1 become run-time ones, except those that give a cache its strides."""
    labels, longer = dict(outline.shapes), dict(exact.shapes)
    fixed: set[int | None] = set()
    for name, start in starts.items():
        if name in longer and start.is_updated and len(start.growing) < 2:
            fixed |= {n for axis, n in enumerate(labels[name]) if axis not in start.growing}
            axes = range(len(longer[name]))
            labels[name] = tuple(_HELD if axis in start.growing else None for axis in axes)
            longer[name] = tuple(n + (axis in start.growing) for axis, n in enumerate(longer[name]))
    labels = {name: tuple(None if n in fixed else n for n in own) for name, own in labels.items()}
    examples = [exact._replace(shapes=longer), exact]
    return general_order(examples, outline._replace(shapes=labels), Fixing.ONES)


def _misfit(exact: Order, starts: Mapping[str, StateStart], error: ModelError) -> FeedError:
    name = next((name for name, start in starts.items() if start.growing), next(iter(starts)))
    return FeedError(
        f'These feeds do not fit the state, in which "{name}" has the shape '
        f"{list(exact.shapes.get(name, ()))}.\n  {error}"
    )
