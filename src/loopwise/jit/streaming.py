"""A native stream, or streaming ONNX, from an offline, fixed-window or one-step model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from loopwise.jit.cache_source import CacheSource
from loopwise.jit.recipe import Recipe
from loopwise.jit.stream_sources import ChunkSource, StepSource
from loopwise.limits import model_in_memory
from loopwise.options import CacheOption, CycleDetection, Names, Options, Precision, Shapes
from loopwise.runtime.cache_stream import CacheStream
from loopwise.runtime.chunk_stream import ChunkStream
from loopwise.runtime.step_stream import StepStream
from loopwise.runtime.stream import Stream

if TYPE_CHECKING:
    import onnx

    from loopwise.frontends.sources import ModelSource


@model_in_memory
def stream(
    model: ModelSource,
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
    threads: int | None = None,
    seed: int | None = None,
    cycle_detection: CycleDetection = "incremental",
    cache: CacheOption = True,
) -> Stream:
    """Compile `model` to take its input piece by piece, with exactly the offline result.

    The keywords are those of `to_streaming`. A model that cannot stream is refused at once.
    """
    request: dict[str, Any] = {"time": time, "chunk": chunk, "hop": hop, "state": state}
    request |= {} if capacity is None else {"capacity": capacity}
    request |= {key: dict(pairs) for key, pairs in request.items() if isinstance(pairs, Mapping)}
    options = Options.of(
        shapes,
        constants,
        skip,
        preserve,
        threads,
        cycle_detection,
        seed,
        cache,
        inputs=inputs,
        outputs=outputs,
        precision=precision,
    )
    recipe = Recipe.of(model, options)
    if state is None:
        return ChunkStream(ChunkSource(recipe, request))
    if capacity is not None and (source := CacheSource(recipe, request)).has_caches():
        return CacheStream(source)
    return StepStream(StepSource(recipe, request))


@model_in_memory
def to_streaming(
    model: ModelSource,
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
) -> onnx.ModelProto:
    """A model that takes one chunk and its state, and gives exactly the frames that `model` would.

    `time` gives the time axis of each input that has one, and `chunk` the frames in each call.
    Instead of `chunk`, `hop` slides a fixed-window model along by that many frames. Instead of
    `time`, `state` says which output feeds each state input of a one-step model. `capacity` is the
    most frames that unlimited attention, or a state that grows, may hold.

    A batch dimension that `shapes` does not fix stays open, and each row is a stream of its own.
    """
    from loopwise.frontends.onnx.writer import write_model
    from loopwise.frontends.sources import load_graph
    from loopwise.streaming import Request, streaming_graph, to_rows

    request = Request(time, chunk, hop, state, capacity)
    options = Options.of(shapes, constants, skip, preserve, inputs=inputs, outputs=outputs)
    chunks, batch = to_rows(load_graph(model), request, options)
    return write_model(streaming_graph(chunks, options, batch))
