"""Runs a streaming model beside the model that it came from, on random input."""

from collections.abc import Mapping

import numpy as np

from loopwise.frontends.sources import ModelSource, load_graph
from loopwise.graph import Array, Graph, dims
from loopwise.graph.inputs import declared_inputs
from loopwise.jit.model import Model
from loopwise.options import Options
from loopwise.rewrite.specialize import apply_options
from loopwise.streaming import ChunkModel, Request, StreamError
from loopwise.streaming.steps import initial_state, size_by_default
from loopwise.tools.check.comparison import disagreement
from loopwise.tools.made_up import random_feeds

_LONGEST_WARMUP = 256  # In chunks.


def check_stream(
    source: ModelSource, request: Request, options: Options, chunks: ChunkModel, graph: Graph
) -> int:
    """Raises unless `graph` agrees with `source`. Returns the number of frames tried."""
    plain = Options(
        options.shapes, options.constants, inputs=options.inputs, outputs=options.outputs
    )
    original = load_graph(source)
    apply_options(original, plain)
    declared = {value.name: value.shape or () for value in original.inputs}
    for value in original.inputs:
        if value.name in chunks.inputs and not (request.hop or request.state):
            value.shape = tuple(dims.Symbol() for _ in declared[value.name])
    offline, length = Model(original, Options()), _length(chunks)
    feeds = _feeds(graph, chunks, length)
    if request.state:
        expected = _step_by_step(offline, original, request.state, feeds, chunks, length)
    elif request.hop:
        name, axis = next(iter(chunks.inputs.items()))
        (width,) = dims.static([declared[name][axis]]) or ()
        starts = range(0, length - width + 1, request.hop)
        each = [offline.run(feeds | _frames(feeds, chunks, at, width)) for at in starts]
        expected = {y: np.concatenate([np.atleast_1d(w[y]) for w in each]) for y in each[0]}
    else:
        expected = offline.run(feeds)
    fault = disagreement(_in_chunks(Model(graph, Options()), chunks, feeds, length), expected)
    if fault:
        raise StreamError(
            f"The streaming model differs from the original on {length} random frames: {fault}.\n  "
            "This is a fault in loopwise, unless the model amplifies rounding errors."
        )
    return length


def _length(chunks: ChunkModel) -> int:
    """A length that reaches the steady state, and ends inside a chunk if the model allows it."""
    lengths, full = chunks.lengths, min(chunks.warmup, _LONGEST_WARMUP) + 2
    wanted = lengths.minimum + int(chunks.lookahead) + full * chunks.chunk + chunks.chunk // 2
    candidates = np.arange(lengths.minimum, wanted + lengths.multiple)
    return int(candidates[lengths.accepts(candidates)].max())


def _feeds(graph: Graph, chunks: ChunkModel, length: int) -> dict[str, Array]:
    own = (each for each in declared_inputs(graph) if not each.name.startswith("stream."))
    return random_feeds([each.with_time(chunks.inputs.get(each.name)) for each in own], length)


def _frames(
    feeds: Mapping[str, Array], chunks: ChunkModel, start: int, count: int
) -> dict[str, Array]:
    """The `count` frames from `start` on. Past the end, the last frame repeats."""
    places = range(start, start + count)
    return {x: feeds[x].take(places, axis, mode="clip") for x, axis in chunks.inputs.items()}


def _step_by_step(
    model: Model,
    graph: Graph,
    pairs: Mapping[str, str],
    feeds: Mapping[str, Array],
    chunks: ChunkModel,
    length: int,
) -> dict[str, Array]:
    held = [value for value in graph.inputs if value.name in pairs]
    for value in held:
        size_by_default(graph, value)
    state = {value.name: initial_state(graph, value) for value in held}
    steps = []
    for step in range(length):
        steps.append(model.run({**state, **{name: x[step, ...] for name, x in feeds.items()}}))
        state = {name: steps[-1][feeder] for name, feeder in pairs.items()}
    return {name: np.stack([step[name] for step in steps]) for name in chunks.outputs}


def _in_chunks(
    model: Model, chunks: ChunkModel, feeds: dict[str, Array], length: int
) -> dict[str, Array]:
    state = [np.zeros(each.shape, each.dtype) for each in chunks.states]
    parts: dict[str, list[Array]] = {name: [] for name in chunks.outputs}
    start, is_done = 0, False
    while not is_done:
        given = feeds | _frames(feeds, chunks, start, chunks.chunk)
        given["stream.frames"] = np.array(min(max(length - start, 0), chunks.chunk), np.int64)
        results = model.run(given | {f"stream.state.{i}": each for i, each in enumerate(state)})
        state = [results[f"stream.next.{index}"] for index in range(len(state))]
        for name, output in chunks.outputs.items():
            parts[name].append(results[name].take(range(*results[f"{name}.valid"]), output.axis))
        start, is_done = start + chunks.chunk, bool(results["stream.done"])
    return {name: np.concatenate(parts[name], y.axis) for name, y in chunks.outputs.items()}
