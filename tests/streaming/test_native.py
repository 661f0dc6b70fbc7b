"""History and Edge lower to the tensor language, so both paths compile as they are."""

from types import SimpleNamespace

import pytest

from loopwise.jit.model import Model
from loopwise.jit.recipe import Recipe
from loopwise.options import Options
from loopwise.streaming import whole_graph
from tests.streaming.driver import Streamed
from tests.streaming.test_operators import CASES


class Compiled:
    """As much of a session as the driver uses."""

    def __init__(self, graph):
        # `lw.compile` takes only graphs that can be written as ONNX.
        self.model = Model(Recipe(graph.clone, Options(), None, ""), Options())

    def get_outputs(self):
        return [SimpleNamespace(name=name) for name in self.model.output_names]

    def run(self, _, feeds):
        return list(self.model.run(feeds).values())


@pytest.mark.parametrize(
    "name",
    [
        "padding of both time and channels",
        "the first and last frames repeated",
        "the whole receptive field padded at once",
        "a recurrence told its own length",
        "attention both ways",
        "a centred STFT",
    ],
)
def test_chunk_graphs_compile(name):
    model = Streamed(CASES[name], chunk=4)
    model.general, model.steady = (
        Compiled(graph)
        for graph in (
            whole_graph(model.chunks) if model.chunks.opening else model.chunks.general,
            model.chunks.steady,
        )
    )
    model.check_lengths([7, 23, 24])
