"""A model and its recordings, checked against each other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loopwise import pipeline
from loopwise.cli.arrays import assign_files, load_arrays
from loopwise.cli.audio.layout import AudioLayout, layout_of
from loopwise.cli.audio.recording import Recording, is_recording
from loopwise.errors import FeedError
from loopwise.graph import Graph
from loopwise.options import Options
from loopwise.runtime.feeds import as_scalar
from loopwise.runtime.memory import Array
from loopwise.streaming.request import require_among
from loopwise.streaming.steps import require_state_pairs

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
    graph: Graph  # With the options applied.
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
        return pipeline.load(self.model, Options.of(**self.shaped(length)))

    def blocks(self, size: int, padding: int = 0) -> Iterator[tuple[int, Arrays]]:
        """How many samples have been read, and the next of each input as [channels, time]."""
        dtypes = {value.name: np.dtype(value.dtype) for value in self.graph.inputs}
        readers = [each.blocks(size, dtypes[name]) for name, each in self.recordings.items()]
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
    graph = pipeline.load(model, Options.of(**keywords))
    require_state_pairs(graph, wishes.state)
    inputs = [value for value in graph.inputs if value.name not in wishes.state]
    names = [value.name for value in inputs]
    feeds: dict[str, Any] = assign_files(files, names, _load)
    for option, named in (("FEEDS", feeds), ("time", wishes.time)):
        for name in named:
            require_among(name, names, option, "input")
    for value in inputs:
        if value.name not in feeds and value not in graph.defaults:
            raise FeedError(
                f"No feed was given for {value}.\n  Feed it a file, fix it with --constants "
                f"{value.name}=VALUE or, if it is state, use --state {value.name}=OUTPUT."
            )
    recordings = {name: feed for name, feed in feeds.items() if isinstance(feed, Recording)}
    arrays = {name: feed for name, feed in feeds.items() if name not in recordings}
    arrays |= {v.name: as_scalar(arrays[v.name], v.shape) for v in inputs if v.name in arrays}
    _require_alike(*recordings.values())
    in_steps = bool(wishes.state or wishes.hop)
    layouts = {
        value.name: layout_of(graph, value, recordings[value.name], wishes.time, in_steps)
        for value in inputs
        if value.name in recordings
    }
    job = Job(model, keywords, wishes, graph, recordings, arrays, layouts)
    _require_rate(job.first, arrays | keywords["constants"])
    return job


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
