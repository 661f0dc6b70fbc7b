"""Runs a program whose later stage is sized from the results of its first."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loopwise.recurrence.stages import NextStage, as_shape
from loopwise.runtime.executable import Binding, Executable
from loopwise.runtime.memory import Array

Run = Callable[[Mapping[str, Any]], dict[str, Array]]


@dataclass(frozen=True, slots=True)
class Staged:
    first: Executable
    stage: NextStage
    run_rest: Run

    def bind(self, feeds: Mapping[str, Array]) -> Binding | None:
        binding = self.first.bind(feeds)
        if binding is None:
            return None
        run_first, stage = binding.call, self.stage
        carriers = {name for names in stage.sizes.values() for name in names}
        passed = [value.name for value in stage.graph.inputs if value.name not in carriers]

        def call(feeds: Any) -> dict[str, Array] | int | None:
            results = run_first(feeds)
            if not isinstance(results, dict):
                return results
            at_hand = {**feeds, **results}
            given = {name: at_hand[name] for name in passed}
            for name, names in stage.sizes.items():
                given.update(zip(names, map(as_shape, map(int, at_hand[name].flat)), strict=True))
            results |= self.run_rest(given)
            return {name: results[name] for name in stage.outputs}

        return binding._replace(call=call)
