"""What the compiler finds out about a job. Answers are cached, so a warm run never imports it."""

from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from loopwise.cli.audio.job import Job
from loopwise.errors import LoopwiseError, ModelError, UnsupportedError
from loopwise.options import Options

P = ParamSpec("P")
T = TypeVar("T")


class ExactLengths(NamedTuple):
    """`streaming.Lengths` in plain numbers."""

    words: str
    short: frozenset[int]  # Those below `minimum`.
    minimum: int
    maximum: int | None
    multiple: int
    remainders: tuple[int, ...]

    def accepts(self, length: int) -> bool:
        if length < self.minimum:
            return length in self.short
        return length % self.multiple in self.remainders and length <= (self.maximum or length)

    def next_from(self, length: int) -> int | None:
        start = max(length, self.minimum)
        return next(filter(self.accepts, range(start, start + self.multiple)), None)


class FrameRate(NamedTuple):
    axis: int
    rate: Fraction  # Frames for each sample.


class Chunking(NamedTuple):
    """An offline model as a stream."""

    chunk: int
    lengths: ExactLengths
    outputs: dict[str, FrameRate]


def _remembered(ask: Callable[Concatenate[Job, P], T]) -> Callable[Concatenate[Job, P], T]:
    """An answer must not depend on the recordings' samples or length."""

    @wraps(ask)
    def recalled(job: Job, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        wishes = job.wishes._replace(pads=False, out=None, encoding=None)
        shapes = {name: array.shape for name, array in job.arrays.items()}
        label = "audio", ask.__name__, wishes, job.layouts, shapes, arguments, keywords
        return job.recipe.recall(label, lambda: [ask(job, *arguments, **keywords)])[0]

    return recalled


@_remembered
def require_request(job: Job, /, **keywords: Any) -> None:
    from loopwise.streaming import Request

    Request(chunk=job.wishes.chunk, capacity=job.wishes.capacity, **keywords)


@_remembered
def offline_cut(job: Job) -> Chunking | str:
    """The stream, or why there is none."""
    from loopwise.streaming import Request, to_chunks
    from loopwise.streaming.request import time_axes

    wishes = job.wishes
    timed = time_axes(job.load_as_declared(), {**wishes.time, **job.axes})
    for name in sorted(job.arrays.keys() & timed):
        return f'The model does not stream, because the array for "{name}" has time too.'
    try:
        request = Request(job.axes, wishes.chunk, capacity=wishes.capacity)
        model = to_chunks(job.load(), request, Options())
    except UnsupportedError as error:
        return str(error)
    exact = model.lengths
    short = frozenset(np.flatnonzero(exact.accepts(np.arange(exact.minimum))).tolist())
    lengths = ExactLengths(
        str(exact), short, exact.minimum, exact.maximum, exact.multiple, exact.remainders
    )
    outputs = {
        name: FrameRate(y.axis, Fraction(y.frames, model.chunk))
        for name, y in model.outputs.items()
    }
    return Chunking(model.chunk, lengths, outputs)


@_remembered
def window_rows(job: Job, hop: int) -> dict[str, int]:
    """How many rows one window gives of each output."""
    from loopwise.streaming import Request, to_chunks

    model = to_chunks(job.load(), Request(job.axes, hop=hop), Options())
    return {name: y.frames for name, y in model.outputs.items()}


@_remembered
def takes_length(job: Job, length: int) -> bool:
    """Whether the offline model has a result for this many samples."""
    from loopwise.graph import dims
    from loopwise.streaming.preparation import settle

    graph = job.load(length)
    try:
        settle(graph)
    except ModelError:
        return False
    return all(
        dims.static(value.shape) is None or all(value.shape or ()) for value in graph.outputs
    )


@_remembered
def output_timing(job: Job, name: str) -> FrameRate | None:
    """Of an output of the offline model, if it follows time on one axis."""
    from loopwise.streaming.errors import Refusal
    from loopwise.streaming.preparation import in_recent_opset, over_all_time

    with suppress(LoopwiseError, Refusal):
        graph, time = over_all_time(in_recent_opset(job.load()), job.axes, 1)
        value = graph.outputs[[port.name for port in graph.ports].index(name)]
        if len(axes := time.axes_of(value)) == 1 and value.shape:
            return FrameRate(axes[0], time.rate(value.shape[axes[0]]))
    return None
