"""Models at and past the stated limits, and small ones that ask for much, under a memory cap."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import loopwise as lw
from fuzz.campaign import FAULTS
from fuzz.oversized import AT_LIMIT, ENDLESS, GREEDY, WAYS, calls, chain, greedy, outcome
from fuzz.worker import Worker
from loopwise import limits
from tests.support import assert_close, noise, parse, reference


@pytest.fixture(scope="module")
def capped():
    if sys.platform != "linux":
        pytest.skip("the worker forks, and caps its memory through /proc")
    with Worker(seconds=60, memory=1 << 30) as worker:
        yield lambda *recipe: worker.verdict(outcome, *recipe)


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    stated = [item for item in vars(limits).values() if isinstance(item, limits.Limit)]
    assert stated
    for limit in stated:
        assert f"| {limit.unit} | {limit.most:,}" in page


@pytest.mark.parametrize("way", ["optimize", "compile"])
@pytest.mark.parametrize("name", AT_LIMIT)
def test_a_model_at_a_limit_runs_and_one_past_it_is_refused(name, way, capped):
    make, most = AT_LIMIT[name]
    assert capped(way, make, most).kind == "ran"
    assert f"the limit is {most:,}" in capped(way, make, most + 1).detail


@pytest.mark.parametrize("way", WAYS)
def test_nodes_are_counted_before_calls_are_expanded(way, capped):
    assert "nodes; the limit is 2,000,000" in capped(way, calls, 60, 2).detail
    assert '"f0" calls itself' in capped(way, calls, 1, 1, "f0").detail


def test_the_limit_on_nodes_is_exact(monkeypatch):
    monkeypatch.setattr(limits, "NODES", limits.NODES._replace(most=16))
    for model in (chain(16), calls(4, 2)):
        assert lw.compile(model).run({"x": np.ones((1, 1, 1), np.float32)})["y"] == 1
    for model in (chain(17), calls(1, 17)):
        with pytest.raises(lw.ModelError, match="has 17 nodes; the limit is 16"):
            lw.optimize(model)


@pytest.mark.parametrize("name", GREEDY)
def test_a_small_model_that_asks_for_much_gets_a_message(name, capped):
    for number in (2**33, 2**62):
        verdicts = [capped(way, greedy, GREEDY[name], number) for way in WAYS]
        assert not [verdict for verdict in verdicts if verdict.kind in FAULTS]
        assert verdicts[1].kind != "ran"


@pytest.mark.parametrize("name", ENDLESS)
def test_a_loop_that_would_take_years_is_refused(name, capped):
    assert "trips" in capped("compile", greedy, ENDLESS[name], limits.TRIPS.most + 1).detail


def test_streaming_onnx_does_not_spell_out_a_huge_constant():
    model = greedy(GREEDY["filled weights"], 1 << 26)
    assert lw.to_streaming(model, time={"x": 2}).ByteSize() < 10_000


def test_declared_and_stored_tensors_are_held_to_the_limits():
    with pytest.raises(lw.ModelError, match=r'input "x" has .* elements'):
        lw.compile(parse("g (float[0,2000000,2000000] x) => (y) { y = Neg(x) }"))
    model = parse("g (float[1] x) => (y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.TensorProto(name="w", data_type=1, dims=[1] * 70))
    with pytest.raises(lw.ModelError, match='"w" has 70 dimensions'):
        lw.optimize(model)


def test_a_stride_at_the_limit_runs():
    model, feeds = greedy(GREEDY["stride"], limits.WINDOW.most), {"x": noise(1, 1, 8)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))
