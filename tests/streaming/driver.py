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
