"""Runs a streaming model beside the model that it came from, on random input."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from loopwise.errors import UnsupportedError
from loopwise.frontends.onnx.saving import save_graph
from loopwise.frontends.sources import ModelSource, load_graph
from loopwise.graph import Array, Graph, dims
from loopwise.graph.inputs import declared_inputs
from loopwise.jit.model import Model
from loopwise.options import Options
from loopwise.rewrite.specialize import apply_options
from loopwise.streaming import ChunkModel, OpenBatch, Request, StreamError
from loopwise.streaming.rows import first_states
from loopwise.tools.check.comparison import disagreement
from loopwise.tools.check.judges import Declined, OnnxRuntime, Run
from loopwise.tools.made_up import choose_shapes, draw_feeds

_LONGEST_WARMUP = 256  # In chunks.
_ROWS = 3


def check_stream(
    source: ModelSource,
    request: Request,
    options: Options,
    chunks: ChunkModel,
    graph: Graph,
    batch: OpenBatch | None = None,
) -> int:
    """Raises unless `graph` agrees with `source`. Returns the most frames tried in one signal."""
    original, length = _Original(source, request, options, chunks), _length(chunks)
    with _running(graph, request, chunks) as run:
        if batch is None:
            signals = [_feeds(graph, chunks, length, seed=length)]
            found = [_in_chunks(run, _zeros(graph, 1), _Signal(chunks, signals[0]))]
        else:
            signals = _signals(graph, chunks, batch)
            found = _in_rows(run, _zeros(graph, _ROWS), chunks, batch, signals)
    for feeds, results in zip(signals, found, strict=True):
        if fault := disagreement(results, original.run(feeds)):
            raise StreamError(
                f"The streaming model differs from the original on {_length_of(feeds, chunks)} "
                f"random frames: {fault}.\n  "
                "This is a fault in loopwise, unless the model amplifies rounding errors."
            )
    return length


@contextmanager
def _running(graph: Graph, request: Request, chunks: ChunkModel) -> Iterator[Run]:
    """loopwise does not compile sizes that change inside a loop, as those of a step's caches do,
    and the number of rows that take a branch there."""
    picks_rows = any(node.op_type == "NonZero" for each in graph.walk() for node in each.members)
    is_ragged = request.state and (chunks.lengths.capacity or picks_rows)
    if not is_ragged or not find_spec("onnxruntime"):
        yield Model(graph, Options()).run
        return
    with closing(OnnxRuntime()) as judge, TemporaryDirectory() as folder:
        save_graph(graph, path := Path(folder, "stream.onnx"))
        try:
            yield judge.load(str(path))
        except Declined as reason:
            raise UnsupportedError(f"{judge.name} cannot check the stream: {reason}") from None


class _Original:
    """The model as it was given, on the whole of one signal."""

    def __init__(
        self, source: ModelSource, request: Request, options: Options, chunks: ChunkModel
    ) -> None:
        plain = Options(
            options.shapes, options.constants, inputs=options.inputs, outputs=options.outputs
        )
        self.request, self.chunks, self.graph = request, chunks, load_graph(source)
        apply_options(self.graph, plain)
        self.declared = {value.name: value.shape or () for value in self.graph.inputs}
        for value in self.graph.inputs:
            if value.name in chunks.inputs and not (request.hop or request.state):
                value.shape = tuple(dims.Symbol() for _ in self.declared[value.name])
        self.model = Model(self.graph, Options())
        self.first = first_states(load_graph(source), request, options) if request.state else {}

    def run(self, feeds: dict[str, Array]) -> dict[str, Array]:
        request, chunks, length = self.request, self.chunks, _length_of(feeds, self.chunks)
        if request.state:
            return _step_by_step(self.model, self.first, request.state, feeds, chunks, length)
        if not request.hop:
            return self.model.run(feeds)
        name, axis = next(iter(chunks.inputs.items()))
        (width,) = dims.static([self.declared[name][axis]]) or ()
        starts = range(0, length - width + 1, request.hop)
        each = [self.model.run(feeds | _frames(feeds, chunks, at, width)) for at in starts]
        return {y: np.concatenate([np.atleast_1d(w[y]) for w in each]) for y in each[0]}


def _length(chunks: ChunkModel, fewer: int = 0) -> int:
    """A length that reaches the steady state, and ends inside a chunk if the model allows it."""
    lengths, full = chunks.lengths, min(chunks.warmup, _LONGEST_WARMUP) + 2 - fewer
    wanted = lengths.minimum + int(chunks.lookahead) + full * chunks.chunk + chunks.chunk // 2
    candidates = np.arange(lengths.minimum, wanted + lengths.multiple)
    return int(candidates[lengths.accepts(candidates)].max())


def _length_of(feeds: Mapping[str, Array], chunks: ChunkModel) -> int:
    return next(int(feeds[name].shape[axis]) for name, axis in chunks.inputs.items())


def _feeds(graph: Graph, chunks: ChunkModel, length: int, seed: int) -> dict[str, Array]:
    """One row's, if the batch is open."""
    own = [each for each in declared_inputs(graph) if not each.name.startswith("stream.")]
    timed = [each.with_time(chunks.inputs.get(each.name)) for each in own]
    shapes = choose_shapes(timed, lambda x, at: length if at == chunks.inputs.get(x.name) else 1)
    return draw_feeds(shapes, lambda _: range(2), seed)


def _frames(
    feeds: Mapping[str, Array], chunks: ChunkModel, start: int, count: int
) -> dict[str, Array]:
    """The `count` frames from `start` on. Past the end, the last frame repeats."""
    places = range(start, start + count)
    return {x: feeds[x].take(places, axis, mode="clip") for x, axis in chunks.inputs.items()}


def _step_by_step(
    model: Model,
    state: Mapping[str, Array],
    pairs: Mapping[str, str],
    feeds: Mapping[str, Array],
    chunks: ChunkModel,
    length: int,
) -> dict[str, Array]:
    steps = []
    for step in range(length):
        steps.append(model.run({**state, **{name: x[step, ...] for name, x in feeds.items()}}))
        state = {name: steps[-1][feeder] for name, feeder in pairs.items()}
    return {name: np.stack([step[name] for step in steps]) for name in chunks.outputs}


class _Signal:
    """One signal, on its way through a stream."""

    def __init__(self, chunks: ChunkModel, feeds: dict[str, Array]) -> None:
        self.chunks, self.feeds, self.start, self.is_done = chunks, feeds, 0, False
        self.parts: dict[str, list[Array]] = {name: [] for name in chunks.outputs}

    def next_feeds(self) -> dict[str, Array]:
        chunk, length = self.chunks.chunk, _length_of(self.feeds, self.chunks)
        real = np.array(min(max(length - self.start, 0), chunk), np.int64)
        frames = _frames(self.feeds, self.chunks, self.start, chunk)
        return self.feeds | frames | {"stream.frames": real}

    def receive(self, results: Mapping[str, Array]) -> None:
        for name, y in self.chunks.outputs.items():
            self.parts[name].append(results[name].take(range(*results[f"{name}.valid"]), y.axis))
        self.start, self.is_done = self.start + self.chunks.chunk, bool(results["stream.done"])

    def joined(self) -> dict[str, Array]:
        outputs = self.chunks.outputs.items()
        return {name: np.concatenate(self.parts[name], y.axis) for name, y in outputs}


def _zeros(graph: Graph, rows: int) -> dict[str, Array]:
    states = (x for x in declared_inputs(graph) if x.name.startswith("stream.state."))
    return {
        x.name: np.zeros(shape, x.dtype)
        for x, shape in choose_shapes(states, lambda *_: rows).items()
    }


def _next(state: Mapping[str, Array], results: Mapping[str, Array]) -> dict[str, Array]:
    return {name: results[name.replace("state", "next")].copy() for name in state}


def _in_chunks(run: Run, state: dict[str, Array], row: _Signal) -> dict[str, Array]:
    while not row.is_done:
        row.receive(results := run(row.next_feeds() | state))
        state = _next(state, results)
    return row.joined()


def _signals(graph: Graph, chunks: ChunkModel, batch: OpenBatch) -> list[dict[str, Array]]:
    """One for each row. They have the same inputs where those have no batch."""
    shared = chunks.inputs.keys() - batch.inputs.keys()
    lengths = [_length(chunks, 0 if shared else 2 * (row % 2)) for row in range(_ROWS)]
    signals = [_feeds(graph, chunks, length, seed) for seed, length in enumerate(lengths)]
    common = {name: x for name, x in signals[0].items() if name not in batch.inputs}
    for name in shared:  # Rows are at different times, so all its frames must be alike.
        common[name] = common[name].take([0] * lengths[0], chunks.inputs[name])
    return [signal | common for signal in signals]


def _row_of(batch: OpenBatch, name: str, array: Array, row: int) -> Array:
    if name not in batch.outputs:
        return array[row, ...]
    axis, (outer,) = batch.outputs[name].axis, dims.static([batch.outputs[name].outer or 1]) or ()
    places = np.arange(array.shape[axis]).reshape(outer, _ROWS, -1)
    return array.take(places[:, row].ravel(), axis)


def _in_rows(
    run: Run,
    state: dict[str, Array],
    chunks: ChunkModel,
    batch: OpenBatch,
    signals: list[dict[str, Array]],
) -> list[dict[str, Array]]:
    """Row `r` starts afresh in call `r`."""
    rows, calls = [_Signal(chunks, feeds) for feeds in signals], 0
    while calls < len(rows) or not all(row.is_done for row in rows):
        if calls < len(rows):
            rows[calls] = _Signal(chunks, signals[calls])
            for array in state.values():
                array[calls] = 0
        each = [row.next_feeds() for row in rows]
        feeds = each[0] | {"stream.frames": np.stack([one["stream.frames"] for one in each])}
        for name in batch.inputs:
            feeds[name] = np.concatenate([one[name] for one in each], batch.inputs[name])
        results = run(feeds | state)
        for at, row in enumerate(rows):
            if not row.is_done:
                row.receive({y: _row_of(batch, y, array, at) for y, array in results.items()})
        state, calls = _next(state, results), calls + 1
    return [row.joined() for row in rows]
