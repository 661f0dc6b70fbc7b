"""`Runner`: runs the graph of a recipe on feeds of any shape."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from loopwise.jit.recipe import Recipe
from loopwise.jit.variants import Outline, Variants
from loopwise.limits import run_in_memory
from loopwise.runtime.executable import Binding, Executable
from loopwise.runtime.feeds import checked_feeds, declared_inputs, run_failure
from loopwise.runtime.forking import RenewedLock
from loopwise.runtime.keys import key_of
from loopwise.runtime.locking import locked
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.graph import Graph
    from loopwise.jit.mixed import Mixed

# Bindings for recent shapes are kept, each with its arena, up to these limits.
_MOST_BINDINGS = 8
_MOST_IDLE_BYTES = 64 << 20


class Runner:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._compiling, self._counting = RenewedLock(), RenewedLock()
        self._bindings: list[Binding] = []
        self._call: Callable[[Any], Any] = lambda _: None
        self._calls = 0  # Of a model that draws random numbers.
        self._mixed: Mixed | None = None
        graph = _Preparation(recipe)
        outline = recipe.recall("outline", graph.outline)
        if not isinstance(outline, Outline):
            from loopwise.jit import mixed

            self._mixed = whole = mixed.Mixed(recipe, Runner)
            self.inputs, self.output_names, self._call = whole.inputs, whole.output_names, whole.run
            return
        self.inputs, self.output_names, self._key = outline[:3]
        self._variants = Variants(recipe, outline, graph.take, lambda stage: Runner(stage).run)
        required = {each.name: each.shape for each in self.inputs if not each.is_optional}
        known = {name: fixed for name, s in required.items() if (fixed := _fixed(s)) is not None}
        if len(known) == len(required) and outline.deciding.isdisjoint(required):
            self._variants.compile(known | ({self._key: (2,)} if self._key else {}), {})

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the model's order. They belong to the caller."""
        results: dict[str, Array] = self._call(feeds)
        return results if type(results) is dict else self._run_checked(feeds)

    @run_in_memory
    def _run_checked(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """The way for new shapes, unusual arrays, busy arenas, random draws and errors."""
        options = self._recipe.options
        feeds = checked_feeds(given, self.inputs, options.constants)
        if self._key:
            # A fresh seed for each call keeps forked processes from drawing alike.
            seed = int.from_bytes(os.urandom(8)) if options.seed is None else options.seed
            feeds[self._key] = key_of(seed, locked(self._counting.lock, self._count_call))
        for binding in tuple(self._bindings):
            if (results := binding.call(feeds)) is not None:
                break
        else:
            # Twice, as a variant from the cache may turn out to need replacing.
            for _ in range(2):
                binding = locked(self._compiling.lock, lambda: self._variants.bind(feeds))
                if (results := binding.call(feeds)) is not None:
                    break
        self._remember(binding)
        if not isinstance(results, dict):
            raise run_failure(binding.messages, results)
        return results

    def _count_call(self) -> int:
        """The number of calls before this one."""
        self._calls += 1
        return self._calls - 1

    def _remember(self, binding: Binding) -> None:
        kept, idle_bytes = [binding], 0
        for other in self._bindings:
            idle_bytes += other.arena_bytes * (other is not binding)
            if other is not binding and idle_bytes <= _MOST_IDLE_BYTES:
                kept.append(other)
        self._bindings, self._call = kept[:_MOST_BINDINGS], binding.call

    def _executables(self) -> list[Executable]:
        """Those compiled so far that each make a whole run, given only the feeds."""
        if self._mixed or self._key:
            return []
        return [each for each, _ in self._variants.compiled if isinstance(each, Executable)]

    def _drawing(self) -> list[Runner]:
        """The runners whose counts of calls decide the next random draws."""
        if self._mixed:
            return [runner for stage in self._mixed.stages for runner in stage._drawing()]
        return [self] if self._key else []


def _fixed(shape: tuple[int | str, ...] | None) -> tuple[int, ...] | None:
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    return sizes if sizes == shape else None


class _Preparation:
    """A graph holds two more copies of the weights, so none is kept past its first compile."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.kept: Graph | None = None
        self.has_added_key = False

    def outline(self) -> Outline | str:
        from loopwise.graph.core import CONTENT_LIMIT
        from loopwise.recurrence.draws import KEY
        from loopwise.rewrite.deciding import deciding_inputs
        from loopwise.rewrite.expansion import NeedsReference

        try:
            self.kept = graph = self.take()
        except NeedsReference:
            return "needs onnx.reference"
        key = KEY if self.has_added_key else None
        numbers: dict[object, int] = {}
        spellings = {
            value.name: tuple(
                None if isinstance(dim, int) else numbers.setdefault(dim, len(numbers))
                for dim in value.shape or ()
            )
            for value in graph.inputs
        }
        return Outline(
            tuple(each for each in declared_inputs(graph) if each.name != key),
            tuple(port.name for port in graph.ports),
            key,
            frozenset(deciding_inputs(graph)),
            CONTENT_LIMIT,
            spellings,
        )

    def take(self) -> Graph:
        from loopwise.recurrence.draws import add_key_input, needs_key

        graph, self.kept = self.kept, None
        if graph is None:
            graph = self.recipe.prepared()
            self.has_added_key = needs_key(graph)
            if self.has_added_key:
                add_key_input(graph)
        return graph
