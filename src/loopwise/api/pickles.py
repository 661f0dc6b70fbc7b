"""Pickles of models, sessions and streams. Every later release must open them.

A pickle names `restore` and holds one record of builtins and NumPy arrays, which docs/cache.md
describes. So `restore` keeps its name and module, and a change to the record needs a new version.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from loopwise.errors import LoopwiseError, UnsupportedError
from loopwise.frontends.snapshot import Snapshot
from loopwise.jit.recipe import Recipe
from loopwise.options import Options
from loopwise.runtime.memory import Array

VERSION = 3

Record: TypeAlias = dict[str, Any]
Reduced: TypeAlias = tuple[Callable[[Record], Any], tuple[Record]]

_CLASSES = {
    "model": ("jit.model", "Model"),
    "session": ("compat.session", "InferenceSession"),
    "chunk stream": ("jit.stream_sources", "ChunkSource"),
    "step stream": ("jit.stream_sources", "StepSource"),
    "cache stream": ("jit.cache_source", "CacheSource"),
}


def reduced(kind: str, recipe: Recipe, **state: object) -> Reduced:
    """`state` goes to the `_restored` of the kind's class."""
    snapshot, options = recipe.snapshot, recipe.options
    assert snapshot is not None
    if (data := snapshot.data()) is None:
        raise UnsupportedError(
            "Cannot pickle a model of over 2 GB that was given in memory.\n  "
            "Save it with external data, and pass its path."
        )
    record = {
        "version": VERSION,
        "kind": kind,
        "source": {
            "content": bytes(data),
            "form": snapshot.form,
            "subsampling": snapshot.subsampling,
            "external": {extent: bytes(part) for extent, part in snapshot.external.items()},
        },
        "options": {
            "shapes": options.shapes,
            "constants": options.constants,
            "skip": sorted(options.skip),
            "preserve": sorted(options.preserve),
            "cycle_detection": options.cycle_detection,
            "threads": options.threads,
            "seed": options.seed,
            "cache": bool(options.cache),  # A folder belongs to one machine.
            "inputs": options.inputs,
            "outputs": options.outputs,
            "precision": options.precision,
        },
        "state": state,
    }
    return restore, (_plain(record),)


def _plain(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {_plain(key): _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(map(_plain, item))
    if isinstance(item, str):
        return str.__str__(item)
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    return item


def restore(record: Record) -> Any:
    if (version := record.get("version")) not in range(1, VERSION + 1):
        raise UnsupportedError(
            f"The pickle has format version {version!r}, and this release of loopwise reads "
            f"versions up to {VERSION}.\n  Upgrade loopwise."
        )
    try:
        module, name = _CLASSES[record["kind"]]
        given = record["options"]
        sets: Record = {key: frozenset(given[key]) for key in ("skip", "preserve")}
        recipe = Recipe.of(Snapshot(**record["source"]), Options(**given | sets))
        if skip := recipe.options.skip:
            known = recipe.recall("known passes", lambda: _known_passes(skip))
            recipe = replace(recipe, options=replace(recipe.options, skip=known))
        kind = getattr(import_module(f"loopwise.{module}"), name)
        return kind._restored(recipe, **record["state"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise LoopwiseError(f"The pickle is damaged: {error!r}.\n  Make it again.") from error


def _known_passes(names: frozenset[str]) -> frozenset[str]:
    """A pass that has gone since the pickle was made needs no skipping."""
    from loopwise import pipeline

    return names & {*pipeline.PASSES, "all"}


def misfit(reason: str) -> LoopwiseError:
    return LoopwiseError(
        f"The pickled state does not fit the model as it now compiles: {reason}.\n  "
        "Open it with the release of loopwise that made it, or start afresh from the model."
    )


def require_alike(stored: Mapping[Any, Array], wanted: Mapping[Any, Array], what: str) -> None:
    """In their keys, element types and shapes."""
    old, new = (
        {key: f"{array.dtype.name}{list(array.shape)}" for key, array in arrays.items()}
        for arrays in (stored, wanted)
    )
    for key in old | new:
        if old.get(key) != new.get(key):
            was, now = old.get(key, "absent"), new.get(key, "absent")
            raise misfit(f'{what} "{key}" was {was}, and is now {now}')
