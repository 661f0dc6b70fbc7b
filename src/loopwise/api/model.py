"""`compile` and `Model`."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any

from loopwise import pipeline
from loopwise.api.feeds import checked_feeds, declared_inputs, run_failure
from loopwise.api.mixed import Mixed
from loopwise.api.stages import Run
from loopwise.api.variants import Variants
from loopwise.errors import FeedError
from loopwise.graph import dims
from loopwise.options import CycleDetection, Names, Options, Shapes
from loopwise.recurrence.draws import KEY, add_key_input, key_of, needs_key
from loopwise.rewrite.expansion import NeedsReference
from loopwise.runtime.executable import Binding
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.formats.sources import ModelSource

# Bindings for recent shapes are kept, each with its arena, up to these limits.
_MOST_BINDINGS = 8
_MOST_IDLE_BYTES = 64 << 20


class Model:
    """A compiled model. It never changes what it computes, and threads may share it."""

    def __init__(self, model: ModelSource, options: Options) -> None:
        try:
            graph, is_native = pipeline.prepare(model, options), True
        except NeedsReference:
            graph, is_native = pipeline.load(model, options), False
        self._constants = options.constants
        self._lock = threading.Lock()
        self._bindings: list[Binding] = []
        self._call: Callable[[Any], Any] = lambda _: None
        self.inputs = declared_inputs(graph)
        self.output_names: tuple[str, ...] = tuple(port.name for port in graph.ports)
        if not is_native:
            self._call = Mixed(graph, options, _compile_stage).run
            return
        self._seed, self._calls = options.seed, None
        if needs_key(graph):
            add_key_input(graph)
            self._calls = count()
        self._variants = Variants(graph, options, _compile_stage)
        required = {v.name: dims.static(v.shape) for v in graph.inputs if v not in graph.defaults}
        known = {name: shape for name, shape in required.items() if shape is not None}
        if len(known) == len(required) and self._variants.deciding.isdisjoint(required):
            self._variants.compile(known, {})

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the model's order. They belong to the caller."""
        results: dict[str, Array] = self._call(feeds)
        return results if type(results) is dict else self._run_checked(feeds)

    def _run_checked(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """The way for new shapes, unusual arrays, busy arenas, random draws and errors."""
        feeds = checked_feeds(given, self.inputs, self._constants)
        if self._calls is not None:
            # A fresh seed for each call keeps forked processes from drawing alike.
            seed = secrets.randbits(64) if self._seed is None else self._seed
            feeds[KEY] = key_of(seed, next(self._calls))
        try:
            for binding in tuple(self._bindings):
                if (results := binding.call(feeds)) is not None:
                    break
            else:
                with self._lock:
                    binding = self._variants.bind(feeds)
                results = binding.call(feeds)
        except MemoryError:
            raise FeedError(
                "There is not enough free memory for a run on these shapes.\n"
                "  Feed a shorter input or a smaller batch."
            ) from None
        self._remember(binding)
        if not isinstance(results, dict):
            raise run_failure(binding.messages, results)
        return results

    def _remember(self, binding: Binding) -> None:
        kept, idle_bytes = [binding], 0
        for other in self._bindings:
            idle_bytes += other.arena_bytes * (other is not binding)
            if other is not binding and idle_bytes <= _MOST_IDLE_BYTES:
                kept.append(other)
        self._bindings, self._call = kept[:_MOST_BINDINGS], binding.call

    def __repr__(self) -> str:
        inputs = ", ".join(f"{each.name}: {each}" for each in self.inputs)
        return f"<loopwise.Model ({inputs}) -> ({', '.join(self.output_names)})>"


def _compile_stage(stage: ModelSource, options: Options) -> Run:
    return Model(stage, replace(options, shapes={}, constants={})).run


def compile(
    model: ModelSource,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
    threads: int | None = None,
    seed: int | None = None,
    cycle_detection: CycleDetection = "incremental",
) -> Model:
    """Compile `model` to native code: at once if all shapes are known, else on the first run.

    `shapes` fixes or names input dimensions, `constants` fixes the values of inputs, `skip` turns
    off passes by name, and `preserve` keeps nodes and values from being rewritten. `threads` is an
    upper limit. `cycle_detection` is how in-place choices are proved safe.
    `seed` makes the sequence of random draws the same in each model that is compiled with it.
    """
    return Model(
        model, Options.of(shapes, constants, skip, preserve, threads, cycle_detection, seed)
    )
