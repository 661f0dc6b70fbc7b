"""A model and its recordings, checked against each other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from loopwise.cli.arrays import assign_files, load_arrays
from loopwise.cli.audio.layout import AudioLayout
from loopwise.cli.audio.recording import Recording, is_recording
from loopwise.errors import FeedError
from loopwise.jit.recipe import Recipe
from loopwise.options import Options
from loopwise.runtime.feeds import Input, as_scalar
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.graph import Graph

Arrays = dict[str, Array]

_RATE_NAMES = ("sr", "sample_rate", "sampling_rate")


class Wishes(NamedTuple):
    """What the flags ask for."""

    time: Mapping[str, int]
    chunk: int | None
    hop: int | None
    state: Mapping[str, str]
    pads: bool
    out: Path | None
    encoding: str | None
    capacity: int | None = None


@dataclass(frozen=True)
class Job:
    """A model, with the recordings and the other arrays that it is fed."""

    model: Path
    keywords: Mapping[str, Any]  # Those of `compile`.
    wishes: Wishes
    recipe: Recipe
    inputs: Mapping[str, Input]  # Those that are not state.
    outputs: Sequence[str]  # Likewise.
    recordings: Mapping[str, Recording]
    arrays: Arrays
    layouts: Mapping[str, AudioLayout]

    @property
    def first(self) -> Recording:
        return next(iter(self.recordings.values()))

    @property
    def axes(self) -> dict[str, int]:
        return {name: layout.time_axis for name, layout in self.layouts.items()}

    def shaped(self, length: int | None = None) -> dict[str, Any]:
        """The keywords, with every size fixed. That of time stays open if `length` is None."""
        shapes: dict[str, Any] = {name: array.shape for name, array in self.arrays.items()}
        for name, layout in self.layouts.items():
            shapes[name] = layout.shape if length is None else layout.with_length(length)
        return {**self.keywords, "shapes": {**self.keywords["shapes"], **shapes}}

    def load(self, length: int | None = None) -> Graph:
        return _loaded(self.recipe, Options.of(**self.shaped(length)))

    def load_as_declared(self) -> Graph:
        return _loaded(self.recipe, self.recipe.options)

    def blocks(self, size: int, padding: int = 0) -> Iterator[tuple[int, Arrays]]:
        """How many samples have been read, and the next of each input as [channels, time]."""
        readers = [x.blocks(size, self.inputs[name].dtype) for name, x in self.recordings.items()]
        done = 0
        for blocks in zip(*readers, strict=True):
            done += len(blocks[0])
            if done == self.first.length and padding:
                blocks = tuple(np.pad(block, [(0, padding), (0, 0)]) for block in blocks)
            yield done, {name: b.T for name, b in zip(self.recordings, blocks, strict=True)}

    def feeds(self, samples: Arrays) -> Arrays:
        return self.arrays | {name: self.layouts[name].arrange(x) for name, x in samples.items()}


def prepare_job(
    model: Path, files: Sequence[str], keywords: Mapping[str, Any], wishes: Wishes
) -> Job:
    recipe = Recipe.of(model, Options.of(**keywords))
    inputs, outputs = recipe.recall(("audio ports", wishes.state), lambda: _ports(recipe, wishes))
    feeds: dict[str, Any] = assign_files(files, list(inputs), _load)
    recordings = {name: feed for name, feed in feeds.items() if isinstance(feed, Recording)}
    _require_alike(*recordings.values())
    channels = {name: each.channels for name, each in recordings.items()}
    label = "audio layouts", list(feeds), channels, wishes.time, wishes.state, bool(wishes.hop)
    layouts = recipe.recall(label, lambda: _layouts(recipe, wishes, list(feeds), recordings))
    arrays = {
        name: as_scalar(feed, inputs[name].shape)
        for name, feed in feeds.items()
        if name not in recordings
    }
    job = Job(model, keywords, wishes, recipe, inputs, outputs, recordings, arrays, layouts)
    _require_rate(job.first, arrays | keywords["constants"])
    return job


def _loaded(recipe: Recipe, options: Options) -> Graph:
    from loopwise import pipeline

    return pipeline.load(recipe.read(), options)


def _ports(recipe: Recipe, wishes: Wishes) -> tuple[dict[str, Input], list[str]]:
    from loopwise.graph.inputs import declared_inputs
    from loopwise.streaming.steps import require_state_pairs

    graph = _loaded(recipe, recipe.options)
    require_state_pairs(graph, wishes.state)
    inputs = {x.name: x for x in declared_inputs(graph) if x.name not in wishes.state}
    return inputs, [port.name for port in graph.ports if port.name not in wishes.state.values()]


def _layouts(
    recipe: Recipe, wishes: Wishes, fed: Sequence[str], recordings: Mapping[str, Recording]
) -> dict[str, AudioLayout]:
    from loopwise.cli.audio.axes import layout_of, require_feeds

    graph = _loaded(recipe, recipe.options)
    require_feeds(graph, fed, wishes.time, wishes.state)
    in_steps = bool(wishes.state or wishes.hop)
    return {
        value.name: layout_of(graph, value, recordings[value.name], wishes.time, in_steps)
        for value in graph.inputs
        if value.name in recordings
    }


def _load(path: Path) -> Any:
    return Recording(path) if is_recording(path) else load_arrays(path)


def _require_alike(first: Recording, *others: Recording) -> None:
    for other in others:
        if (other.rate, other.length) != (first.rate, first.length):
            raise FeedError(
                f'"{first.path}" has {first.length} samples at {first.rate} Hz, and '
                f'"{other.path}" has {other.length} at {other.rate} Hz.\n'
                "  Resample or cut them until they are alike."
            )


def _require_rate(recording: Recording, values: Mapping[str, Any]) -> None:
    for name in _RATE_NAMES:
        given = np.asarray(values.get(name, ()))
        if given.size == 1 and given.dtype.kind in "iu" and given.item() != recording.rate:
            raise FeedError(
                f'"{recording.path}" is at {recording.rate} Hz, but "{name}" is {given.item()}.\n'
                "  Resample the file, or give the model its rate."
            )
