"""Random graphs give the same results before and after."""

import pytest

from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.sources import load_graph
from loopwise.graph import Assumptions, Symbol, verify
from loopwise.options import Options
from loopwise.rewrite.simplify import simplify
from tests.rewrite.checks import checked, feeds_for
from tests.rewrite.random_models import random_model
from tests.support import assert_close, reference


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_random_graphs(first):
    for seed in range(first, first + 50):
        try:
            checked(random_model(seed), sizes=(1, 3))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_the_native_mode_holds_at_the_sizes_assumed(seed):
    model = random_model(seed)
    graph = load_graph(model)
    example = {dim: 3 for value in graph.inputs for dim in value.shape if isinstance(dim, Symbol)}
    graph.context.assumptions = Assumptions(example)
    simplify(graph, Options(), native=True)
    verify(graph)
    feeds = feeds_for(model, 3)
    assert_close(reference(write_model(graph), feeds), reference(model, feeds))
