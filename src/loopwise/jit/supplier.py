"""Turns orders into code that runs: from the cache, or else from the compiler."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from loopwise.jit.orders import Code, Order
from loopwise.jit.recipe import Recipe
from loopwise.jit.stages import Outdated, Run, Staged
from loopwise.runtime.executable import Executable

if TYPE_CHECKING:
    from loopwise.graph import Graph
    from loopwise.jit.compiling import OrderCompiler

Variant = Executable | Staged


@dataclass(eq=False)
class Supplier:
    recipe: Recipe
    compile_stage: Callable[[Recipe], Run]

    @cached_property
    def compiler(self) -> OrderCompiler:
        from loopwise.jit.compiling import OrderCompiler

        return OrderCompiler(self.recipe)

    def fresh(self, order: Order) -> Variant:
        return self._variant(*self._build(order))

    def single_step(self, order: Order) -> Order | None:
        return self.recipe.recall(("step", order), lambda: [self.compiler.single_step(order)])[0]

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
        recipe = self.recipe.part(code.identity, graph)
        return self.compile_stage(replace(recipe, is_later_stage=True))
