"""The test vector of an export: made-up inputs, and what loopwise gives for them in Python."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from loopwise.errors import FeedError, UnsupportedError
from loopwise.graph import Array, Graph, Weights
from loopwise.jit.model import compile
from loopwise.jit.streaming import stream
from loopwise.ops.block_products import ALLOWS_BYTES
from loopwise.options import Options
from loopwise.rewrite.opsets import inline_own_functions
from loopwise.runtime.feeds import Input
from loopwise.streaming import ChunkModel, Request
from loopwise.tools.check.comparison import promised_bound
from loopwise.tools.export.example import Tolerance, Vector, most_stored
from loopwise.tools.export.interface import ExportedTensor, Interface
from loopwise.tools.made_up import draw_feeds

Feeds = Mapping[str, Array]

# Quantizers turn a difference in the last bit, as between two targets, into a whole step.
_QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}
_NUDGE = 2.0**-19  # More than a change in the order of a long sum does.
_ROUNDED_STEP = 2.0**-7  # Of bfloat16, and of a block of bytes.
_FEWEST_WEIGHTS = 8  # Smaller constants may decide shapes.


def make_vector(graph: Graph, request: Request, options: Options, interface: Interface) -> Vector:
    """`graph` is as `pipeline.load` gives it, and is used up.

    A later one would not do: the bodies of standard functions are in opsets of their own.
    """
    inline_own_functions(graph)
    rounds = _test_length(interface.chunks) if interface.chunks else 1
    shapes = {x.name: _file_shape(x, rounds) for x in interface.inputs}

    nodes = [node for each in graph.walk() for node in each.members]
    # Where products may round their operands, each target rounds others.
    may_round = options.precision != "float32" or any(node.get(ALLOWS_BYTES) for node in nodes)
    exact = replace(options, precision="float32", skip=options.skip | {"integer_products"})
    exact = exact if may_round else options

    def run(patterns: Feeds, options: Options = options) -> Feeds:
        feeds = {name: np.resize(patterns[name], shape) for name, shape in shapes.items()}
        return _run(graph, request, options, interface, feeds)

    for patterns in _candidates(interface, shapes):
        try:
            outputs = nearby = run(patterns)
        except FeedError as error:
            refusal = str(error).rpartition("\n")[0]
            continue
        if any(node.op_type in _QUANTIZERS for node in nodes):
            _nudge_weights(graph)
            nearby = run({name: _nudged(pattern) for name, pattern in patterns.items()}, exact)
        elif may_round:
            nearby = run(patterns, exact)
        least = _ROUNDED_STEP * may_round
        tolerances = {name: _tolerance(y, nearby[name], least) for name, y in outputs.items()}
        return Vector(rounds, patterns, outputs, tolerances)
    raise UnsupportedError(
        f"Cannot make a test vector: the model refuses noise, ones and zeros. {refusal}\n  "
        "Fix the input that it checks with --constants."
    )


def _candidates(interface: Interface, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Feeds]:
    """Noise, and then plainer values for a model whose checks refuse it."""
    flat = {
        Input(x.name, x.dtype, None): [min(math.prod(shapes[x.name]), most_stored(interface))]
        for x in interface.inputs
    }
    yield draw_feeds(flat, lambda _: range(2))
    for value in (1, 0):
        yield {x.name: np.full(shape, value, x.dtype) for x, shape in flat.items()}


def _test_length(chunks: ChunkModel) -> int:
    """Spans the start and some steady chunks, and ends inside a chunk if the model allows it."""
    lengths, chunk = chunks.lengths, chunks.chunk * chunks.runs.usual
    wanted = lengths.minimum + math.ceil(
        chunks.lookahead + chunks.warmup * chunks.chunk + 4.5 * chunk
    )
    exact = np.flatnonzero(lengths.accepts(np.arange(wanted + lengths.multiple + 1)))
    inside = exact[(exact % chunk > 0) & (exact > exact[-1] - chunk)]
    return int(inside[-1] if inside.size else exact[-1])


def _file_shape(x: ExportedTensor, length: int) -> tuple[int, ...]:
    return x.shape if x.axis is None else (length, *x.shape[: x.axis], *x.shape[x.axis + 1 :])


def _run(
    graph: Graph, request: Request, options: Options, interface: Interface, feeds: Feeds
) -> Feeds:
    """The outputs for `feeds`. Both have time first."""
    keywords: dict[str, Any] = {"skip": options.skip, "threads": 1, "seed": options.seed}
    keywords["precision"] = options.precision
    if (chunks := interface.chunks) is None:
        return compile(graph, cache=False, **keywords).run(feeds)
    keywords.update(time=request.time, chunk=request.chunk, hop=request.hop, state=request.state)
    native = stream(graph, capacity=request.capacity, cache=False, **keywords)
    timed = {name: np.moveaxis(feeds[name], 0, axis) for name, axis in chunks.inputs.items()}
    parts = native.push({**feeds, **timed}), native.flush()
    return {
        name: np.concatenate([np.moveaxis(part[name], y.axis, 0) for part in parts])
        for name, y in chunks.outputs.items()
    }


def _nudge_weights(graph: Graph) -> None:
    nodes = (node for each in graph.walk() for node in each.members)
    for value in {value for node in nodes for value in node.inputs if value and not value.producer}:
        if (array := value.array) is not None and (
            array.size >= _FEWEST_WEIGHTS or any(n.op_type in _QUANTIZERS for n in value.readers)
        ):
            value.weights = Weights.of(_nudged(array))


def _nudged(array: Array) -> Array:
    """Whole numbers stay, since they may be masks or counts."""
    if array.dtype.kind != "f":
        return array
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), array.shape)
    factors = 1 + _NUDGE * signs
    return np.where(array == np.trunc(array), array, array * factors).astype(array.dtype)


def _tolerance(y: Array, nearby: Array, least: float) -> Tolerance:
    """The promised bound, or twice the effect of the nudge if that is more."""
    is_finite, bound = np.isfinite(y) & np.isfinite(nearby), 0.0
    if y.dtype.kind == "f":
        bound = max(promised_bound(y.dtype), least) * float(np.abs(y[is_finite]).max(initial=1))
    spread = np.abs(y[is_finite].astype(float) - nearby[is_finite])
    largest, mean = float(spread.max(initial=0)), float(spread.sum()) / max(spread.size, 1)
    # A few whole steps may fall among the elements that are compared.
    return Tolerance(max(bound, 2 * largest), max(bound, 2 * mean + largest / 100))
