"""A model and its recordings, checked against each other."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loopwise import pipeline
from loopwise.cli.audio.layout import AudioLayout, layout_of
from loopwise.cli.audio.recording import Recording
from loopwise.errors import FeedError
from loopwise.graph import Graph
from loopwise.options import Options
from loopwise.runtime.memory import Array

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Job:
    """A model, with the recordings and the other arrays that it is fed."""

    model: Path
    keywords: Mapping[str, Any]  # Those of `compile`.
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


class Wishes(NamedTuple):
    """What the flags ask for."""

    time: Mapping[str, int]
    chunk: int | None
    hop: int | None
    state: Mapping[str, str]
    pads: bool
    writes_audio: bool


def prepare_job(
    model: Path,
    keywords: Mapping[str, Any],
    graph: Graph,
    recordings: Mapping[str, Recording],
    arrays: Arrays,
    wishes: Wishes,
) -> Job:
    first, *others = recordings.values()
    for other in others:
        if (other.rate, other.length) != (first.rate, first.length):
            raise FeedError(
                f'"{first.path}" has {first.length} samples at {first.rate} Hz, and '
                f'"{other.path}" has {other.length} at {other.rate} Hz.\n'
                "  Resample or cut them until they are alike."
            )
    in_steps = bool(wishes.state or wishes.hop)
    layouts = {
        value.name: layout_of(graph, value, recordings[value.name], wishes.time, in_steps)
        for value in graph.inputs
        if value.name in recordings
    }
    return Job(model, keywords, graph, recordings, arrays, layouts)
