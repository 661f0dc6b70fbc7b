"""`NativeRunner`: runs the native code of a recipe on feeds of any shape."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from loopwise.errors import UnsupportedError
from loopwise.jit.recipe import Recipe
from loopwise.jit.variants import Variants
from loopwise.limits import run_in_memory
from loopwise.runtime.executable import Binding
from loopwise.runtime.feeds import Feeds, checked_feeds, run_failure
from loopwise.runtime.forking import RenewedLock
from loopwise.runtime.keys import key_of
from loopwise.runtime.locking import locked
from loopwise.runtime.memory import Array
from loopwise.runtime.outputs import Targets

# Bindings for recent shapes are kept, each with its arena, up to these limits.
_MOST_BINDINGS = 8
_MOST_IDLE_BYTES = 64 << 20


class NativeRunner:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._compiling, self._counting = RenewedLock(), RenewedLock()
        self._bindings: list[Binding] = []
        self._call: Callable[[Any], Any] = lambda _: None
        self._calls = 0  # Of a model that draws random numbers.
        self._key: str | None = None
        try:
            self._variants = Variants(recipe, lambda stage: NativeRunner(stage).run)
            self.inputs, self.output_names, self._key = self._variants.outline[:3]
        except UnsupportedError as refusal:
            if not self._recover(refusal):
                raise

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the model's order. They belong to the caller."""
        call = self._call
        try:
            results: dict[str, Array] = call(feeds)
            return results if type(results) is dict else self._run_checked(feeds)
        except UnsupportedError as refusal:
            if self._call is call and not self._recover(refusal):  # Another thread may have.
                raise
        return self.run(feeds)

    def _run_into(self, feeds: Mapping[str, Any], targets: Targets) -> dict[str, Array]:
        """As `run`, but a result may be the array that `targets` has for it, filled in place."""
        call, latest = self._call, self._bindings[:1]
        # Only code with large outputs takes targets. The latest run shows whether this is such.
        if not (targets and latest and latest[0].call_into and latest[0].call is call):
            return self.run(feeds)
        try:
            return self._run_checked(feeds, targets)
        except UnsupportedError as refusal:
            if self._call is call and not self._recover(refusal):
                raise
        return self.run(feeds)

    @run_in_memory
    def warm(self, feeds: Mapping[str, Any]) -> None:
        """Compile now for every size that the model leaves open, so that no later run has to.

        `feeds` should be typical: the code is tuned for their sizes, and run once on them.
        """
        call = self._call
        try:
            self._warm(feeds)
        except UnsupportedError as refusal:
            if self._call is call and not self._recover(refusal):
                raise
            self.warm(feeds)

    def _warm(self, given: Mapping[str, Any]) -> Feeds:
        """Gives the results, which draw nothing from the seeded sequence."""
        feeds = checked_feeds(given, self.inputs, self._recipe.options.constants)
        feeds |= {self._key: key_of(0, 0)} if self._key else {}
        # Only a run shows what the later stages are given, and so gets them compiled.
        results: Feeds = {}
        for binding in locked(self._compiling.lock, lambda: self._variants.warm(feeds)):
            if (outcome := binding.call(feeds)) is None:  # A variant from the cache was replaced.
                return self._warm(given)
            if not isinstance(outcome, dict):
                raise run_failure(binding.messages, outcome)
            results = outcome
        return results

    def _recover(self, refusal: UnsupportedError) -> bool:
        """Whether `_call` is now another way to run what the compiler has refused."""
        return False

    @run_in_memory
    def _run_checked(
        self, given: Mapping[str, Any], targets: Targets | None = None
    ) -> dict[str, Array]:
        """A run with new shapes, unusual arrays, a busy arena, random draws or an error."""
        options, is_kept = self._recipe.options, True
        feeds = checked_feeds(given, self.inputs, options.constants)
        if self._key:
            # A fresh seed for each call keeps forked processes from drawing alike.
            seed = int.from_bytes(os.urandom(8)) if options.seed is None else options.seed
            feeds[self._key] = key_of(seed, locked(self._counting.lock, self._count_call))

        def call(binding: Binding) -> dict[str, Array] | int | None:
            into = binding.call_into
            return into(feeds, targets) if into and targets else binding.call(feeds)

        for binding in tuple(self._bindings):
            if (results := call(binding)) is not None:
                break
        else:
            # Twice, as a variant from the cache may turn out to need replacing.
            for _ in range(2):
                binding, is_kept = locked(self._compiling.lock, lambda: self._variants.bind(feeds))
                if (results := call(binding)) is not None:
                    break
        if is_kept:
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
