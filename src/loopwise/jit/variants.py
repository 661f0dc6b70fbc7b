"""Decides when a model is compiled, and for which shapes.

The first run specializes on its shapes. When others follow, the dimensions that changed become
run-time sizes, so that further lengths cost no compile. The later stages of such a variant
do not wait for their own sizes to change.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from loopwise.errors import LoopwiseError
from loopwise.jit.recipe import Recipe
from loopwise.jit.stages import Handover, Outdated, Run, Staged
from loopwise.runtime.executable import Binding, Executable
from loopwise.runtime.feeds import Input
from loopwise.runtime.fingerprint import digest
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.graph import Graph

_MOST_VARIANTS = 16
_REFUSED = "refused"  # In the cache, in place of code for run-time sizes that the model forbids.

Shapes = dict[str, tuple[int, ...]]
Variant = Executable | Staged


class Outline(NamedTuple):
    """What is known of a model before any code is made."""

    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]
    key: str | None  # The input that random operators need.
    deciding: frozenset[str]  # Inputs whose values are compiled in,
    content_limit: int  # up to this many elements.
    spellings: dict[str, tuple[int | None, ...]]  # Equal for open sizes that have the same name.


class Order(NamedTuple):
    """What one compile is for."""

    shapes: Shapes  # `~k` stands for run-time size `k`.
    values: Mapping[str, Array]
    example: tuple[int, ...]  # Of the run-time sizes.


class Code(NamedTuple):
    order: Order
    executable: Executable
    handover: Handover | None
    identity: str  # Later stages may follow any first one of the same identity.


class Variants:
    def __init__(
        self,
        recipe: Recipe,
        outline: Outline,
        graph: Callable[[], Graph],
        compile_stage: Callable[[Recipe], Run],
    ) -> None:
        """`graph` gives the prepared model, and is called only if the cache lacks something."""
        self.recipe, self.outline = recipe, outline
        self.sizes_vary = recipe.options.sizes_vary
        self.compiler = _Compiler(recipe, graph, compile_stage)
        self.compiled: list[tuple[Variant, Shapes]] = []  # With the shapes that each was made for.

    def bind(self, feeds: Mapping[str, Array]) -> Binding:
        for executable, _ in self.compiled:
            if binding := executable.bind(feeds):
                return binding
        values = {
            name: array.copy()
            for name, array in feeds.items()
            if name in self.outline.deciding and array.size <= self.outline.content_limit
        }
        shapes = {name: array.shape for name, array in feeds.items() if name not in values}
        binding = self.compile(shapes, values).bind(feeds)
        assert binding is not None
        return binding

    def compile(self, shapes: Shapes, values: Mapping[str, Array]) -> Variant:
        ranks = {name: len(shape) for name, shape in shapes.items()}
        earlier = [s for _, s in self.compiled if {n: len(each) for n, each in s.items()} == ranks]
        examples, variant, exact = [*earlier, shapes], None, Order(shapes, values, ())
        if self.sizes_vary:
            variant = self._general(examples, values, self.outline.spellings)
            self.sizes_vary = variant is not None
        if not variant and any(seen != shapes for seen in earlier):
            # If this fails, fixed shapes either work, or give the message in plain numbers.
            variant = self._general(examples, values, {})
        if not variant and not earlier and self._has_met_other_sizes(shapes):
            variant = self._general(examples, values, self.outline.spellings)
        variant = variant or self.compiler.cached(exact) or self.compiler.fresh(exact)
        self.compiled.append((variant, shapes))
        del self.compiled[:-_MOST_VARIANTS]
        return variant

    def _has_met_other_sizes(self, shapes: Shapes) -> bool:
        """In an earlier process. Sizes that come from data, as a later stage's do, rarely recur."""
        return self.recipe.is_later_stage and self.recipe.recall("first", lambda: shapes) != shapes

    def _general(
        self,
        examples: list[Shapes],
        values: Mapping[str, Array],
        spellings: Mapping[str, tuple[int | None, ...]],
    ) -> Variant | None:
        order, shapes = _order_for(examples, values, spellings), examples[-1]
        # Code that was tuned for sizes within a factor of four will do, if it fits.
        scale = [] if self.recipe.is_later_stage else [n.bit_length() // 2 for n in order.example]
        similar = "similar", order.shapes, values, scale
        other: Order | None = self.recipe.load(similar)
        if other and (variant := self.compiler.cached(other)):
            first = variant.first if isinstance(variant, Staged) else variant
            if first.fits(shapes, {}):
                return variant
        if self.recipe.load((_REFUSED, order)):
            return None
        try:
            variant = self.compiler.cached(order) or self.compiler.fresh(order)
        except LoopwiseError:
            self.recipe.store((_REFUSED, order), True)
            return None
        self.recipe.store(similar, order)
        return variant


def _order_for(
    examples: list[Shapes],
    values: Mapping[str, Array],
    spellings: Mapping[str, tuple[int | None, ...]],
) -> Order:
    """Dimensions that changed in step across `examples` become one run-time size."""
    sizes: dict[tuple[tuple[int, ...], int | None], int] = {}

    def dim(name: str, axis: int) -> int:
        history = tuple(each[name][axis] for each in examples)
        spelling = shape[axis] if (shape := spellings.get(name)) else None
        # A size of 1 may broadcast, and a 0 on a later axis is the sign of a carried number.
        is_plain = history[0] > 1 or history[0] == axis == 0
        if len(set(history)) == 1 and (spelling is None or not is_plain):
            return history[0]
        return ~sizes.setdefault((history, spelling), len(sizes))

    shapes = {
        name: tuple(dim(name, axis) for axis in range(len(shape)))
        for name, shape in examples[-1].items()
    }
    return Order(shapes, values, tuple(history[-1] for history, _ in sizes))


class _Compiler(NamedTuple):
    """Turns orders into variants."""

    recipe: Recipe
    graph: Callable[[], Graph]
    compile_stage: Callable[[Recipe], Run]

    def fresh(self, order: Order) -> Variant:
        return self._variant(*self._build(order))

    def cached(self, order: Order) -> Variant | None:
        code: Code | None = self.recipe.load(order)
        if code is None or code.handover is None:
            return code and code.executable

        @cache
        def later() -> Graph:
            """Graphs are not cached, so a miss in a later stage has this one compiled again."""
            again, graph = self._build(order)
            if graph and again.identity == code.identity:
                return graph
            if outdated := owner():
                outdated.successor = self._variant(again, graph)
            raise Outdated

        # The later stage starts with the first run, when `Outdated` can be dealt with.
        rest = cache(partial(self._later_stage, code, later))
        staged = Staged(code.executable, code.handover, lambda feeds: rest()(feeds))
        owner = weakref.ref(staged)
        return staged

    def _variant(self, code: Code, later: Graph | None) -> Variant:
        if code.handover is None or later is None:
            return code.executable
        return Staged(code.executable, code.handover, self._later_stage(code, lambda: later))

    def _later_stage(self, code: Code, graph: Callable[[], Graph]) -> Run:
        recipe = self.recipe.part(code.identity, graph, sizes_vary=bool(code.order.example))
        return self.compile_stage(replace(recipe, is_later_stage=True))

    def _build(self, order: Order) -> tuple[Code, Graph | None]:
        from loopwise import pipeline
        from loopwise.graph import Symbol
        from loopwise.recurrence import end_stage

        options, symbols = self.recipe.options, [Symbol("n") for _ in order.example]
        shapes = {
            name: tuple(n if n >= 0 else symbols[~n] for n in shape)
            for name, shape in order.shapes.items()
        }
        example = dict(zip(symbols, order.example, strict=True))
        graph = pipeline.specialize(self.graph(), options, shapes, order.values, example)
        stage = end_stage(graph)
        first = replace(pipeline.compile_graph(graph, options), fixed=order.values)
        code = Code(order, first, None, "")
        if stage:
            carriers = {name for names in stage.sizes.values() for name in names}
            passed = [value.name for value in stage.graph.inputs if value.name not in carriers]
            code = code._replace(handover=Handover(passed, stage.sizes, stage.outputs))
        if stage and self.recipe.cache:
            facts = order, first.code, first.weights, first.inputs, first.outputs, code.handover
            code = code._replace(identity=digest(facts))
        self.recipe.store(order, code)
        return code, stage.graph if stage else None
