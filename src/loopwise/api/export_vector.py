"""The test vector of an export: made-up inputs, and what loopwise gives for them in Python."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loopwise.api.model import compile
from loopwise.api.streaming import stream
from loopwise.errors import FeedError, UnsupportedError
from loopwise.exporting.example import MOST_STORED, Vector
from loopwise.exporting.interface import Interface, Tensor
from loopwise.graph import Array, Graph
from loopwise.options import Options
from loopwise.streaming import ChunkModel, Request

Feeds = Mapping[str, Array]

_BOUND = 1e-4


def make_vector(graph: Graph, request: Request, options: Options, interface: Interface) -> Vector:
    """`graph` has had the options' shapes and constants applied."""
    rounds = _test_length(interface.chunks) if interface.chunks else 1
    run = _runner(graph, request, options, interface)
    shapes = {x.name: _file_shape(x, rounds) for x in interface.inputs}
    random = np.random.default_rng(0)
    # A model that checks its data may refuse random integers.
    for lowest, highest in ((0, 1), (1, 1), (0, 0)):
        patterns = {}
        for x in interface.inputs:
            size = min(math.prod(shapes[x.name]), MOST_STORED)
            is_real = x.dtype.kind == "f" and lowest < highest
            drawn = (
                random.normal(size=size) if is_real else random.integers(lowest, highest + 1, size)
            )
            patterns[x.name] = drawn.astype(x.dtype)
        try:
            outputs = run({name: np.resize(patterns[name], shapes[name]) for name in shapes})
        except FeedError as error:
            refusal = str(error).rpartition("\n")[0]
        else:
            return Vector(rounds, patterns, outputs, {n: _tolerance(y) for n, y in outputs.items()})
    raise UnsupportedError(
        f"Cannot make a test vector: the model refuses noise, ones and zeros. {refusal}\n  "
        "Fix the input that it checks with --constants."
    )


def _test_length(chunks: ChunkModel) -> int:
    """Spans the start and some steady chunks, and ends inside a chunk if the model allows it."""
    lengths = chunks.lengths
    wanted = lengths.minimum + math.ceil(chunks.lookahead + (chunks.warmup + 4.5) * chunks.chunk)
    exact = np.flatnonzero(lengths.accepts(np.arange(wanted + lengths.multiple + 1)))
    inside = exact[(exact % chunks.chunk > 0) & (exact > exact[-1] - chunks.chunk)]
    return int(inside[-1] if inside.size else exact[-1])


def _file_shape(x: Tensor, length: int) -> tuple[int, ...]:
    return x.shape if x.axis is None else (length, *x.shape[: x.axis], *x.shape[x.axis + 1 :])


def _runner(
    graph: Graph, request: Request, options: Options, interface: Interface
) -> Callable[[Feeds], Feeds]:
    """What it takes and gives has time first."""
    keywords: dict[str, Any] = {"skip": options.skip, "threads": 1, "seed": options.seed}
    if interface.chunks is None:
        return lambda feeds: compile(graph, **keywords).run(feeds)
    inputs, outputs = (
        {each.name: each.axis for each in side if each.axis is not None}
        for side in (interface.inputs, interface.outputs)
    )
    keywords |= {"time": request.time, "hop": request.hop, "state": request.state}
    native = stream(graph, chunk=request.chunk, **keywords)

    def run(feeds: Feeds) -> Feeds:
        native.reset()
        timed = {name: np.moveaxis(feeds[name], 0, axis) for name, axis in inputs.items()}
        parts = native.push({**feeds, **timed}), native.flush()
        return {
            name: np.concatenate([np.moveaxis(part[name], axis, 0) for part in parts])
            for name, axis in outputs.items()
        }

    return run


def _tolerance(y: Array) -> float:
    if y.dtype.kind != "f":
        return 0.0
    scale = float(np.abs(y[np.isfinite(y)]).max(initial=1))
    return max(_BOUND, 2 * float(np.finfo(y.dtype).eps)) * scale
