import numpy as np
import pytest
from onnx import helper

import loopwise as lw
from loopwise import backend
from tests.node_cases import check, excuse, node_cases
from tests.support import noise, parse

X, W = noise(3), noise(3, seed=1)
MODEL = parse("g (float[3] x, float[3] w) => (float[3] y) { y = Sub(x, w) }", w=W)


@pytest.mark.parametrize("inputs", [X, [X], (X, W), {"x": X}])
def test_inputs_by_position_or_name(inputs):
    results = backend.prepare(MODEL).run(inputs)
    np.testing.assert_array_equal(results[0], X - W)
    assert results["y"] is results[0]


def test_options_reach_the_compiler():
    (y,) = backend.run_model(MODEL, [X], constants={"w": X})
    assert not y.any()


def test_run_node():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    np.testing.assert_array_equal(backend.run_node(node, [X, np.float32(0)]).y, X.clip(max=0))
    old = helper.make_node("Clip", ["x"], ["y"], min=0.0)
    np.testing.assert_array_equal(backend.run_node(old, [X], opset_version=9).y, X.clip(0))


def test_refusals():
    unknown = parse("g (float[3] x) => (float[3] y) { y = my.Own(x) }")
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(unknown)
    assert not backend.supports_device("CUDA")
    with pytest.raises(lw.OptionError, match="CUDA"):
        backend.prepare(MODEL, "CUDA")
    with pytest.raises(lw.FeedError, match="3 inputs"):
        backend.run_model(MODEL, [X, X, X])


@pytest.mark.xdist_group("standard")
def test_few_node_cases_are_excused():
    assert sum(not excuse(case) for case in node_cases()) >= 0.96 * len(node_cases())


@pytest.mark.xdist_group("standard")
def test_a_sample_of_the_node_cases():
    """benchmarks/conformance.py runs them all."""
    for case in node_cases()[::5]:
        try:
            excuse(case) or check(case)
        except Exception as error:
            error.add_note(case.name)
            raise
