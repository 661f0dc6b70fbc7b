"""A native stream, or streaming ONNX, from an offline, fixed-window or one-step model."""

from collections.abc import Mapping
from typing import Any

import onnx

from loopwise import pipeline
from loopwise.api.chunk_stream import ChunkStream
from loopwise.api.step_stream import StepStream
from loopwise.api.stream import Stream
from loopwise.formats.sources import ModelSource, load_graph
from loopwise.formats.writer import write_model
from loopwise.options import CycleDetection, Names, Options, Shapes
from loopwise.recurrence.draws import add_key_state, needs_key
from loopwise.streaming import Request, streaming_graph, to_chunks
from loopwise.streaming.preparation import in_recent_opset


def stream(
    model: ModelSource,
    *,
    time: Mapping[str, int] | None = None,
    chunk: int | None = None,
    hop: int | None = None,
    state: Mapping[str, str] | None = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
    threads: int | None = None,
    seed: int | None = None,
    cycle_detection: CycleDetection = "incremental",
) -> Stream:
    """Compile `model` to take its input piece by piece, with exactly the offline result.

    The keywords are those of `to_streaming`. A model that cannot stream is refused at once.
    """
    request = Request(time, chunk, hop, state)
    options = Options.of(shapes, constants, skip, preserve, threads, cycle_detection, seed)
    graph = pipeline.prepare(model, options)
    if state and options.seed is not None and needs_key(graph):
        # Draws then follow the step's number, however the steps are divided among pushes.
        graph = in_recent_opset(graph)
        state = {**state, **add_key_state(graph, options.seed)}
    return StepStream(graph, state, options) if state else ChunkStream(graph, request, options)


def to_streaming(
    model: ModelSource,
    *,
    time: Mapping[str, int] | None = None,
    chunk: int | None = None,
    hop: int | None = None,
    state: Mapping[str, str] | None = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
) -> onnx.ModelProto:
    """A model that takes one chunk and its state, and gives exactly the frames that `model` would.

    `time` gives the time axis of each input that has one, and `chunk` the frames in each call.
    Instead of `chunk`, `hop` slides a fixed-window model along by that many frames. Instead of
    `time`, `state` says which output feeds each state input of a one-step model.
    """
    request = Request(time, chunk, hop, state)
    options = Options.of(shapes, constants, skip, preserve)
    return write_model(streaming_graph(to_chunks(load_graph(model), request, options), options))
