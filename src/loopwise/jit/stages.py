"""Runs a program whose later stage is sized from the results of its first."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from loopwise.runtime.executable import Binding, Executable
from loopwise.runtime.memory import Array

Run = Callable[[Mapping[str, Any]], dict[str, Array]]


class Handover(NamedTuple):
    """What a later stage takes from the one before."""

    passed: list[str]  # Inputs and outputs of that stage.
    outputs: list[str]  # Of the whole. Each comes from the later stage if it has one of that name.


class Outdated(Exception):
    """A stage from the cache is not what the compiler gives now, so no new stage can follow it."""


@dataclass(eq=False)
class Staged:
    """A first stage, and the way to run all that follows it."""

    first: Executable
    handover: Handover
    run_rest: Run
    successor: "Executable | Staged | None" = None  # Set before `Outdated` is raised for this.

    def bind(self, feeds: Mapping[str, Array]) -> Binding | None:
        if self.successor:
            return self.successor.bind(feeds)
        binding = self.first.bind(feeds)
        if binding is None:
            return None
        run_first, (passed, outputs) = binding.call, self.handover

        def call(feeds: Any) -> dict[str, Array] | int | None:
            results = None if self.successor else run_first(feeds)
            if not isinstance(results, dict):
                return results
            at_hand = {**feeds, **results}
            try:
                results |= self.run_rest({name: at_hand[name] for name in passed})
            except Outdated:
                if not self.successor:
                    raise  # It is about an earlier stage.
                return None
            return {name: results[name] for name in outputs}

        return binding._replace(call=call, call_into=None)
