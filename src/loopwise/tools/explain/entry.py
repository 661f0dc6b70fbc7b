"""`explain`: compiles and runs a model as a user would, while a recorder listens."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from loopwise import pipeline
from loopwise.errors import FeedError, LoopwiseError, ModelError, OptionError, UnsupportedError
from loopwise.frontends.snapshot import path_of
from loopwise.frontends.sources import ModelSource
from loopwise.jit.mixed import ReferenceWarning, sections_of
from loopwise.jit.model import compile
from loopwise.jit.streaming import stream
from loopwise.limits import model_in_memory
from loopwise.options import Names, Options, Precision, Shapes
from loopwise.pass_runner import observed
from loopwise.runtime.feeds import Input, checked_feeds
from loopwise.runtime.stream import Stream
from loopwise.streaming import ChunkModel, Request, to_chunks
from loopwise.targets.native import native_target
from loopwise.tools.explain.context import streaming_of
from loopwise.tools.explain.data import Explanation
from loopwise.tools.explain.findings import findings
from loopwise.tools.explain.measuring import measure
from loopwise.tools.explain.recorder import Recorder
from loopwise.tools.explain.records import FeedSummary, Streaming
from loopwise.tools.explain.states import state_advice
from loopwise.tools.made_up import complete, first_that_runs

Feeds = dict[str, Any]
Run = Callable[[], object]


@model_in_memory
def explain(
    model: ModelSource,
    feeds: Mapping[str, Any] | None = None,
    *,
    time: Mapping[str, int] | None = None,
    chunk: int | None = None,
    hop: int | None = None,
    state: Mapping[str, str] | None = None,
    capacity: int | None = None,
    inputs: Names = None,
    outputs: Names = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
    precision: Precision = "float32",
    seconds: float = 1.0,
) -> Explanation:
    """What the passes do to `model`, and where the time of a run on one thread goes.

    It is timed for about `seconds` on `feeds`; those that are missing are made up. With `time`,
    `chunk`, `hop` or `state`, a run is one steady push of its stream.
    """
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise OptionError(f"`seconds` must be a number from 0 up; it is {seconds!r}.")
    request = Request(time, chunk, hop, state, capacity)
    options = Options.of(
        shapes, constants, skip, preserve, inputs=inputs, outputs=outputs, precision=precision
    )
    given = {} if feeds is None else feeds
    chunks, refusal = _analyse_stream(model, request, options)
    if chunks is None and request == Request():
        refusal = state_advice(pipeline.load(model, options)) or refusal
    streaming = streaming_of(chunks) if chunks else None
    is_stream = request != Request() and (chunks is not None or bool(state))
    keywords: dict[str, Any] = {
        "inputs": options.inputs,
        "outputs": options.outputs,
        "shapes": options.shapes,
        "constants": options.constants,
        "skip": options.skip,
        "preserve": options.preserve,
        "precision": options.precision,
        "threads": 1,
        "seed": 0,
        "cache": False,  # The passes must run, and no other process should get code with probes.
    }
    recorder = Recorder(is_stream)
    with observed(recorder), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ReferenceWarning)
        if is_stream:
            keywords.update(time=time, chunk=chunk, hop=hop, state=state, capacity=capacity)
            opened = stream(model, **keywords)
            fed = _one_push(opened.inputs, given, request, chunks, options)
            if state and capacity:
                run: Run = partial(_push_or_restart, opened, fed)
                run()
            else:
                run = _steady_push(opened, fed, None if state else chunks)
        else:
            compiled = compile(model, **keywords)
            axes = _evident_time(streaming)
            fed = first_that_runs(compiled.run, compiled.inputs, given, axes)
            run = partial(compiled.run, fed)
        timing = measure(run, recorder.builds, seconds)
    is_mixed = any(each.category is ReferenceWarning for each in caught)
    parts = sections_of(pipeline.load(model, options)) if is_mixed else []
    machine, stages, kernels = findings(timing.tallies, native_target())
    return Explanation(
        model=Path(path_of(model) or "model").name,
        feeds=tuple(FeedSummary(name, _type(x), name not in given) for name, x in fed.items()),
        is_stream=is_stream,
        seconds=timing.seconds,
        machine=machine,
        passes=tuple(recorder.front.passes),
        stages=stages,
        reference_stages=tuple(str(part) for part in parts if not part.is_native),
        kernels=kernels,
        streaming=streaming,
        why_no_stream=refusal,
    )


def _type(feed: Any) -> str:
    is_array = isinstance(feed, np.ndarray | np.generic)
    return f"{feed.dtype}{list(feed.shape)}" if is_array else type(feed).__name__


def _analyse_stream(
    model: ModelSource, request: Request, options: Options
) -> tuple[ChunkModel | None, str | None]:
    """The model in chunks, or why there is none."""

    def cut(options: Options) -> ChunkModel:
        graph = pipeline.prepare(model, options, for_stream=True)
        graph = pipeline.without_defaults(graph, request.state or ())
        rest = options.applied()
        return to_chunks(graph, replace(request, open_size=1), rest)

    try:
        return cut(options), None
    except UnsupportedError as error:
        return None, str(error)
    except (OptionError, ModelError) as error:
        if isinstance(error, OptionError) and request != Request() and not request.state:
            raise
        if options.shapes and request == Request():
            # Fixing the length of the run to be timed hides which axis is time.
            try:
                return cut(replace(options, shapes={})), None
            except LoopwiseError as other:
                return None, str(other)
        return None, str(error)


def _evident_time(streaming: Streaming | None) -> Mapping[str, int]:
    """An axis along which frames never meet may just as well be a batch."""
    if streaming and any(y.context != 0 or y.lookahead for y in streaming.outputs):
        return streaming.time_axes
    return {}


def _one_push(
    inputs: Sequence[Input],
    given: Mapping[str, Any],
    request: Request,
    chunks: ChunkModel | None,
    options: Options,
) -> Feeds:
    if request.state or chunks is None:
        # A whole number, such as a sample rate, holds for all steps.
        held = [i._replace(shape=()) if _is_setting(i) else i for i in inputs]
        return complete(held, given, {each.name: 0 for each in inputs}, request.chunk or 1)
    fed = complete(inputs, given, chunks.inputs, chunks.chunk)
    fed = checked_feeds(fed, inputs, options.constants)
    for name, axis in chunks.inputs.items():
        if not fed[name].shape[axis]:
            raise FeedError(f'The feed for "{name}" has no frames.\n  Give a chunk, or no feed.')
        fed[name] = fed[name].take(range(chunks.chunk), axis, mode="wrap")
    return fed


def _is_setting(stacked: Input) -> bool:
    return stacked.dtype.kind in "biu" and len(stacked.shape or ()) == 1


def _push_or_restart(opened: Stream, fed: Feeds) -> None:
    """The same feeds may not fit a cache that has grown."""
    try:
        opened.push(fed)
    except FeedError:
        opened.reset()
        opened.push(fed)


def _steady_push(opened: Stream, fed: Feeds, chunks: ChunkModel | None) -> Run:
    longest = chunks and chunks.lengths.maximum
    room = longest // chunks.chunk if chunks and longest else math.inf
    warmup = int(min(chunks.warmup + 1 if chunks else 1, room - 1))
    for _ in range(warmup):
        opened.push(fed)
    if room == math.inf:
        return partial(opened.push, fed)
    current, left = opened, 0

    def push_within_limit() -> None:
        nonlocal current, left
        if not left:
            current, left = opened.fork(), int(room - warmup)
        current.push(fed)
        left -= 1

    return push_within_limit
