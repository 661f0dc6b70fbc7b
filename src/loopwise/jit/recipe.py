"""`Recipe`: a model and its options, and the way to what the cache holds of them.

Modules on the warm path import `onnx` and the compiler only inside the functions that a miss calls.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from loopwise.frontends.snapshot import Snapshot
from loopwise.options import Options
from loopwise.runtime.cache import Cache
from loopwise.runtime.fingerprint import digest
from loopwise.targets.host import available_cores

if TYPE_CHECKING:
    from loopwise.frontends.sources import ModelSource
    from loopwise.graph import Graph

T = TypeVar("T")

# All other options are part of each key. Code that has the seed compiled in adds it itself.
_UNKEYED = ("cache", "seed", "threads")


@dataclass(frozen=True, eq=False)
class Recipe:
    read: Callable[[], Graph]  # Gives the model, before the options are applied.
    options: Options
    cache: Cache | None
    identity: str  # A digest of all that `read` gives.
    snapshot: Snapshot | None = None  # A user's model has one, and a part of it none.
    is_later_stage: bool = False

    @staticmethod
    def of(model: ModelSource | Snapshot, options: Options) -> Recipe:
        cache, identity = Cache.chosen(options.cache), ""
        snapshot = model if isinstance(model, Snapshot) else _take_snapshot(model, cache)
        if cache and (data := snapshot.data()) is not None:
            identity = digest((data, snapshot.form, snapshot.subsampling, snapshot.external))
        read = partial(_read, snapshot)
        return Recipe(read, options, cache if identity else None, identity, snapshot)

    def part(self, label: object, read: Callable[[], Graph], **changes: Any) -> Recipe:
        """The recipe of a graph that is made from this one. `label` tells it from the others."""
        options = replace(self.options.applied(), **changes)
        return Recipe(read, options, self.cache, digest(self._key(label)) if self.cache else "")

    def prepared(self, *, for_stream: bool = False) -> Graph:
        """A new graph, to which the options' shapes and constants have been applied."""
        from loopwise import pipeline

        return pipeline.prepare(self.read(), self.options, for_stream=for_stream)

    def recall(self, label: object, make: Callable[[], T]) -> T:
        """The result of `make`, which `label` tells from all else that is made from this recipe."""
        return self.cache.recall(self._key(label), make) if self.cache else make()

    def load(self, label: object) -> Any:
        return self.cache.load(self._key(label)) if self.cache else None

    def store(self, label: object, content: object) -> None:
        if self.cache:
            self.cache.store(self._key(label), content)

    def _key(self, label: object) -> object:
        options, cores = self.options, available_cores()
        keyed = [getattr(options, f.name) for f in fields(options) if f.name not in _UNKEYED]
        machine = min(options.threads or cores, cores), os.environ.get("LOOPWISE_TARGET") or None
        return self.identity, keyed, machine, label


def _read(model: ModelSource | Snapshot) -> Graph:
    from loopwise.frontends.sources import load_graph

    return load_graph(model)


def _take_snapshot(model: ModelSource, cache: Cache | None) -> Snapshot:
    if bare := Snapshot.of(model):
        key = "external data", bare.form, bare.content
        extents = partial(cache.recall, key, bare.extents) if cache else bare.extents
        if snapshot := bare.with_external_data(extents):
            return snapshot
    from loopwise.frontends.onnx.writer import write_model
    from loopwise.recurrence import resolve_delays

    # What is compiled is then exactly what the key covers, and what a pickle holds.
    graph = _read(model)
    resolve_delays(graph)
    return Snapshot(write_model(graph))
