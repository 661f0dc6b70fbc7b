"""Runs streaming ONNX in ONNX Runtime, by its documented interface alone."""

import numpy as np
import onnx

from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.sources import load_graph
from loopwise.graph import Graph
from loopwise.options import Options
from loopwise.recurrence import resolve_delays
from loopwise.streaming import Request, streaming_graph, to_chunks
from loopwise.streaming.export import standard_graph
from tests.support import assert_close, noise, reference_session


def run(session, feeds):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


class Streamed:
    """A model beside its streaming form. The steady path takes over wherever it may."""

    def __init__(self, model, shapes=None, constants=None, **request):
        self.chunks = to_chunks(
            load_graph(model), Request(**request), Options.of(shapes, constants)
        )
        self.model = write_model(streaming_graph(self.chunks, Options()))
        onnx.checker.check_model(self.model, full_check=True)
        self.general = reference_session(self.model)
        self.steady = reference_session(write_model(standard_graph(self.chunks.steady)))
        if isinstance(model, Graph):
            resolve_delays(model := model.clone())
            model = write_model(model)
        self.offline = reference_session(model)

    def calls(self, feeds, use_steady=False):
        """Yields the real frames of each call. What lies past the end is poisoned."""
        chunk, axes = self.chunks.chunk, self.chunks.inputs
        length = next(feeds[name].shape[axis] for name, axis in axes.items())
        state = [np.zeros(each.shape, each.dtype) for each in self.chunks.states]
        self.exact = []  # What each call says, or None.
        for index in range(100_000):
            real = min(max(length - index * chunk, 0), chunk)
            given = {**feeds, "stream.frames": np.array(real, np.int64)}
            for name, axis in axes.items():
                x = feeds[name].take(range(index * chunk, index * chunk + real), axis)
                margins = [(0, (chunk - real) * (at == axis)) for at in range(x.ndim)]
                given[name] = np.pad(
                    x, margins, constant_values=np.nan if x.dtype.kind == "f" else 99
                )
            given |= {f"stream.state.{i}": array for i, array in enumerate(state)}
            is_steady = use_steady and index >= self.chunks.warmup and real == chunk
            results = run(self.steady if is_steady else self.general, given)
            self.exact.append(results.get("stream.exact"))
            state = [results[f"stream.next.{i}"] for i in range(len(state))]
            yield {
                name: results[name].take(range(*results[f"{name}.valid"]), output.axis)
                for name, output in self.chunks.outputs.items()
            }
            if results["stream.done"]:
                return
        raise AssertionError("the stream never ends")

    def run(self, feeds, use_steady=False):
        parts = list(self.calls(feeds, use_steady))
        return {
            name: np.concatenate([part[name] for part in parts], output.axis)
            for name, output in self.chunks.outputs.items()
        }

    def feeds(self, length, seed=0):
        feeds = {}
        for at, value in enumerate(self.chunks.general.inputs):
            if not value.name.startswith("stream."):
                axis = self.chunks.inputs.get(value.name)
                shape = [length if i == axis else size for i, size in enumerate(value.shape)]
                x = noise(*shape, seed=seed + at)
                feeds[value.name] = (x if value.dtype.kind == "f" else abs(x) % 2 + 1).astype(
                    value.dtype
                )
        return feeds

    def check(self, feeds):
        expected = run(self.offline, feeds)
        assert_close(self.run(feeds), expected)
        assert_close(self.run(feeds, use_steady=True), expected)

    def check_lengths(self, lengths):
        exact = [length for length in lengths if self.chunks.lengths.accepts(length)]
        assert exact
        for length in exact:
            self.check(self.feeds(length))


class Server:
    """Streaming ONNX with an open batch, whose rows take one signal after another."""

    def __init__(self, model):
        onnx.checker.check_model(model, full_check=True)
        self.model, self.session = model, reference_session(model)
        facts = {each.key: each.value for each in model.metadata_props}
        self.chunk = int(facts["stream.chunk"])
        self.time, self.batch = (
            {
                key.split(".", 2)[2].removesuffix(end): int(axis)
                for key, axis in facts.items()
                if key.startswith("stream.") and key.endswith(end)
            }
            for end in (".axis", ".batch_axis")
        )
        self.outputs = [y.name for y in model.graph.output if y.name in self.time]

    def _zeros(self, rows):
        return {
            x.name: np.zeros(
                [rows, *(size.dim_value for size in x.type.tensor_type.shape.dim[1:])],
                onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type),
            )
            for x in self.model.graph.input
            if x.name.startswith("stream.state.")
        }

    def _chunk(self, signal, start):
        """One row's feeds. What lies past the end is poisoned."""
        feeds = dict(signal)
        for name in self.time.keys() & signal.keys():
            x, axis = signal[name], self.time[name]
            real = min(max(x.shape[axis] - start, 0), self.chunk)
            margins = [(0, (self.chunk - real) * (at == axis)) for at in range(x.ndim)]
            junk = np.array(np.nan if x.dtype.kind == "f" else 99_999).astype(x.dtype)
            part = x.take(range(start, start + real), axis)
            feeds[name] = np.pad(part, margins, constant_values=junk)
        return feeds, real

    def serve(self, signals, rows, idle=0):
        """The results for each signal. One starts in each call, if a row has idled enough."""
        state, waiting = self._zeros(rows), list(range(len(signals)))
        parts = [{name: [] for name in self.outputs} for _ in signals]
        owners, starts, rests = [None] * rows, [1 << 30] * rows, [idle] * rows
        while waiting or owners != [None] * rows:
            free = [row for row in range(rows) if owners[row] is None and rests[row] >= idle]
            for row in free[: bool(waiting)]:
                owners[row], starts[row] = waiting.pop(0), 0
                for array in state.values():
                    array[row] = 0
            each, real = zip(
                *(self._chunk(signals[k or 0], at) for k, at in zip(owners, starts, strict=True)),
                strict=True,
            )
            feeds = each[0] | {
                name: np.concatenate([one[name] for one in each], self.batch[name])
                for name in self.batch.keys() & each[0].keys()
            }
            results = run(self.session, feeds | state | {"stream.frames": np.array(real)})
            state = {name: results[name.replace("state", "next")].copy() for name in state}
            for row, owner in enumerate(owners):
                starts[row], rests[row] = starts[row] + self.chunk, rests[row] + 1
                if owner is not None:
                    assert "stream.exact" not in results or results["stream.exact"][row]
                    for name in self.outputs:
                        y = np.split(results[name], rows, self.batch[name])[row]
                        valid = range(*results[f"{name}.valid"][row])
                        parts[owner][name].append(y.take(valid, self.time[name]))
                    if results["stream.done"][row]:
                        owners[row], starts[row], rests[row] = None, 1 << 30, 0
        return [{y: np.concatenate(each[y], self.time[y]) for y in each} for each in parts]
