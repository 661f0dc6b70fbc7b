"""Decides when a model is compiled, and for which sizes.

The first run specializes on its sizes. When others follow, those that changed become run-time
sizes, so that further lengths cost no compile. The later stages of such a variant do not wait for
their own sizes to change.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from loopwise.errors import LoopwiseError, UnsupportedError
from loopwise.jit.orders import Code, ModelOutline, Order, general_order
from loopwise.jit.recipe import Recipe
from loopwise.jit.stages import Outdated, Run, Staged
from loopwise.runtime.executable import Binding, Executable, element_sizes
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.graph import Graph
    from loopwise.jit.compiling import OrderCompiler

_MOST_VARIANTS = 16
_REFUSED = "refused"  # In the cache, in place of code for run-time sizes that the model forbids.

Variant = Executable | Staged


class Variants:
    """The code that has been compiled for one recipe. Fixed inputs have theirs from the start."""

    def __init__(self, recipe: Recipe, compile_stage: Callable[[Recipe], Run]) -> None:
        self.recipe, self.sizes_vary = recipe, recipe.options.sizes_vary
        self.supplier = _Supplier(recipe, compile_stage)
        self.compiled: list[tuple[Variant, Order]] = []  # With the run that each was made for.
        outline = recipe.recall("outline", lambda: self.supplier.compiler.outline())
        if isinstance(outline, UnsupportedError):
            raise outline
        self.outline = outline
        required = {each.name: each.shape for each in outline.inputs if not each.is_optional}
        known = {name: fixed for name, s in required.items() if (fixed := _fixed(s)) is not None}
        if len(known) == len(required) and known.keys().isdisjoint(
            [*outline.deciding, *outline.elements]
        ):
            self.compile(Order(known | ({outline.key: (2,)} if outline.key else {}), {}, {}))

    def bind(self, feeds: Mapping[str, Array]) -> Binding:
        for variant, _ in self.compiled:
            if binding := variant.bind(feeds):
                return binding
        values = {
            name: array.copy()
            for name, array in feeds.items()
            if name in self.outline.deciding and array.size <= self.outline.content_limit
        }
        shapes = {name: array.shape for name, array in feeds.items() if name not in values}
        elements = {name: element_sizes(feeds[name]) for name in self.outline.elements}
        binding = self.compile(Order(shapes, elements, values)).bind(feeds)
        assert binding is not None
        return binding

    def compile(self, exact: Order) -> Variant:
        """Code that fits the run which `exact` describes, and more if more is likely to come."""
        earlier = [order for _, order in self.compiled if order.is_like(exact)]
        examples, sizes, variant = [*earlier, exact], (exact.shapes, exact.elements), None
        if self.sizes_vary:
            variant = self._general(examples, self.outline)
            self.sizes_vary = variant is not None
        if not variant and any((seen.shapes, seen.elements) != sizes for seen in earlier):
            # If this fails, fixed sizes either work, or give the message in plain numbers.
            variant = self._general(examples, None)
        if not variant and not earlier and self._has_met_others(sizes):
            variant = self._general(examples, self.outline)
        variant = variant or self.supplier.cached(exact) or self.supplier.fresh(exact)
        self.compiled.append((variant, exact))
        del self.compiled[:-_MOST_VARIANTS]
        return variant

    def _has_met_others(self, sizes: object) -> bool:
        """Whether an earlier process began this later stage with other sizes, as is usual."""
        return self.recipe.is_later_stage and self.recipe.recall("first", lambda: sizes) != sizes

    def _general(self, examples: list[Order], outline: ModelOutline | None) -> Variant | None:
        order, exact = general_order(examples, outline), examples[-1]
        # Code that was tuned for sizes within a factor of four will do, if it fits.
        scale = [] if self.recipe.is_later_stage else [n.bit_length() // 2 for n in order.example]
        similar = "similar", order._replace(example=()), scale
        other: Order | None = self.recipe.load(similar)
        if other and (variant := self.supplier.cached(other)):
            first = variant.first if isinstance(variant, Staged) else variant
            if first.fits(exact.shapes, exact.elements):
                return variant
        if self.recipe.load((_REFUSED, order)):
            return None
        try:
            variant = self.supplier.cached(order) or self.supplier.fresh(order)
        except LoopwiseError:
            self.recipe.store((_REFUSED, order), True)
            return None
        self.recipe.store(similar, order)
        return variant


def _fixed(shape: tuple[int | str, ...] | None) -> tuple[int, ...] | None:
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    return sizes if sizes == shape else None


@dataclass(eq=False)
class _Supplier:
    """Turns orders into variants, from the cache or from the compiler."""

    recipe: Recipe
    compile_stage: Callable[[Recipe], Run]

    @cached_property
    def compiler(self) -> OrderCompiler:
        from loopwise.jit.compiling import OrderCompiler

        return OrderCompiler(self.recipe)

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

    def _build(self, order: Order) -> tuple[Code, Graph | None]:
        code, later = self.compiler.build(order)
        self.recipe.store(order, code)
        return code, later

    def _variant(self, code: Code, later: Graph | None) -> Variant:
        if code.handover is None or later is None:
            return code.executable
        return Staged(code.executable, code.handover, self._later_stage(code, lambda: later))

    def _later_stage(self, code: Code, graph: Callable[[], Graph]) -> Run:
        recipe = self.recipe.part(code.identity, graph, sizes_vary=bool(code.order.example))
        return self.compile_stage(replace(recipe, is_later_stage=True))
