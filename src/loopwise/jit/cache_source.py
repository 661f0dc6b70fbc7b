"""Gives a stream with caches its code, from the disk cache or else from the compiler."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from loopwise.api import pickles
from loopwise.jit.orders import ModelOutline, exact_order
from loopwise.jit.recipe import Recipe
from loopwise.jit.runner import Runner
from loopwise.runtime.cache_stream import CacheStream
from loopwise.runtime.feeds import Feeds, Input
from loopwise.runtime.fingerprint import digest
from loopwise.runtime.step_caches import MOST_PROGRAMS, CacheProgram, StateStart
from loopwise.runtime.step_stream import checked_state

if TYPE_CHECKING:
    from loopwise.jit.cache_compiler import CacheCompiler


class CacheSource:
    pairs: dict[str, str]
    declared: dict[str, Input]
    blank: Feeds
    states: dict[str, Input]
    _outline: ModelOutline
    _scatters: bool

    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        """`request` holds the keywords of a `Request`."""
        self.recipe, self.request, self.constants = recipe, request, recipe.options.constants
        self._label = request, recipe.options.seed  # The seed is compiled in.
        interface = recipe.recall((self._label, "interface"), lambda: self._compiler.interface())
        self.pairs, self.declared, self.blank, self.states, self._outline, self._scatters = (
            interface
        )
        self.capacity = int(request["capacity"])
        self._starts: dict[str, dict[str, StateStart]] = {}
        # By the kind of step, and how many earlier ones of that kind did not fit.
        self._programs: dict[tuple[str, int], CacheProgram | None] = {}

    @cached_property
    def _compiler(self) -> CacheCompiler:
        from loopwise.jit.cache_compiler import CacheCompiler

        return CacheCompiler(self.recipe, self.request)

    def has_caches(self) -> bool:
        """If not, and only the batch is open, a plain stream of steps does better."""
        inputs = (*self.declared.values(), *self.states.values())
        is_open = any(x.shape is None or str in map(type, x.shape[1:]) for x in inputs)
        if is_open or self._scatters or self._outline.elements:
            return True
        return any(start.growing for start in self._starts_for(None).values())

    def _kind(self, arrays: Feeds) -> tuple[dict[str, tuple[bool, ...]], Feeds]:
        """Which sizes of the feeds are 1, and the values that are compiled in."""
        fed = (name for name in self.declared if name in arrays)
        ones = {name: tuple(size == 1 for size in arrays[name].shape) for name in fed}
        return ones, dict(sorted(exact_order(arrays, self._outline).values.items()))

    def _starts_for(self, feeds: Feeds | None) -> dict[str, StateStart]:
        ones, values = self._kind(feeds or {})
        if feeds is None:
            ones = {
                name: tuple(isinstance(n, str) for n in x.shape or ()) for name, x in self._fed()
            }
        if (kind := digest((ones, values))) not in self._starts:
            make = lambda: self._compiler.starts(ones, values)  # noqa: E731
            starts = self.recipe.recall((self._label, "starts", kind), make)
            self._starts = _recent(self._starts) | {kind: starts}
            return starts
        return self._starts[kind]

    def _fed(self) -> Iterator[tuple[str, Input]]:
        return ((name, x) for name, x in self.declared.items() if not x.is_optional)

    def start(self, feeds: Feeds | None) -> Feeds:
        shapes = {
            name: tuple(n if isinstance(n, int) else 1 for n in x.shape or ())
            for name, x in self._fed()
        } | {name: x.shape for name, x in (feeds or {}).items()}
        return {name: start.array(shapes) for name, start in self._starts_for(feeds).items()}

    def growing(self, feeds: Feeds) -> Iterator[tuple[str, int]]:
        starts = self._starts_for(feeds).items()
        return ((name, axis) for name, start in starts for axis in start.growing)

    def programs(
        self, feeds: Feeds, states: Feeds, unstacked: frozenset[str], /, *, is_first: bool
    ) -> Iterator[CacheProgram]:
        known = filter(None, list(self._programs.values()))
        for program in sorted(known, key=lambda each: each.executable.size_count):
            if is_first or not program.has_ones(feeds):
                yield program
        arrays, fresh = feeds | states, list[CacheProgram | None]()
        kind = digest((self._kind(arrays), sorted(unstacked)))

        def compiled() -> list[CacheProgram | None]:
            exact, starts = exact_order(arrays, self._outline), self._starts_for(feeds)
            fresh.append(self._compiler.compiled(exact, self._outline, starts, unstacked))
            return fresh

        for attempt in count():
            key, found = (kind, attempt), self._programs.get((kind, attempt))
            if key not in self._programs:
                (found,) = [None] if fresh else self.recipe.recall((self._label, key), compiled)
                self._programs = _recent(self._programs) | {key: found}
                yield from filter(None, [found])
            if found is None:
                return

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.recipe.part(self._label, lambda: self._compiler.step()[0]))

    def run_plainly(self, arrays: Feeds) -> Feeds:
        return self._runner.run(arrays)

    def reduced(self, states: Feeds, blank: Feeds) -> pickles.Reduced:
        record: pickles.Record = {"request": self.request, "states": states, "blank": blank}
        return pickles.reduced("cache stream", self.recipe, **record)

    @staticmethod
    def _restored(
        recipe: Recipe, request: Mapping[str, Any], states: Feeds, blank: Feeds
    ) -> CacheStream:
        source = CacheSource(recipe, request)
        if not states.keys() <= source.pairs.keys():
            raise pickles.misfit("it has states that the model lacks")
        named = {name: x for name, x in states.items() if name in source.states}
        checked = checked_state(named, source.states.values())
        return CacheStream(source, states | checked, {name: blank[name] for name in source.blank})


def _recent(table: dict[Any, Any]) -> dict[Any, Any]:
    return dict(list(table.items())[-MOST_PROGRAMS:])
