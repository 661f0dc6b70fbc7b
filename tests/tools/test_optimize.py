"""The options of `lw.optimize`, what it carries through, and the published models."""

import json

import numpy as np
import onnx
import pytest

import loopwise as lw
from tests.rewrite.checks import all_nodes, checked, operators
from tests.support import DATA, assert_close, needs_data, noise, parse, reference

TEXT = """g (float[N,T] x, int64 mode) => (float[N,T] y) <int64 one = {1}> { p = Equal(mode, one)
    y = If(p) <then_branch = a () => (float[N,T] r) { r = Exp(x) },
               else_branch = b () => (float[N,T] s) { s = Sin(x) }> }"""


def dims_of(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


def test_shapes_and_constants_narrow_the_declarations():
    result = lw.optimize(parse(TEXT), shapes={"x": [2, "time"]}, constants={"mode": 1})
    assert operators(result) == "Exp"
    assert [dims_of(info) for info in result.graph.input] == [[2, "time"]]
    assert dims_of(result.graph.output[0])[0] == 2
    feeds = {"x": noise(2, 5)}
    assert_close(reference(result, feeds), {"y": np.exp(feeds["x"])})


def test_metadata_stays():
    model = parse(TEXT)
    model.producer_name, model.doc_string, model.model_version = "maker", "notes", 7
    model.metadata_props.add(key="rate", value="16000")
    model.graph.doc_string = model.graph.node[0].doc_string = "more notes"
    assert checked(model) == model


def test_initializers_of_old_files_are_constants():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { n = Neg(w)  y = Add(x, n) }", 8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(2), "w"))
    model.ir_version = 3
    result = lw.optimize(model)
    assert (operators(result), len(result.graph.input)) == ("Add", 1)


def test_misspelt_names_are_errors(monkeypatch):
    with pytest.raises(lw.OptionError, match='Did you mean "cse"'):
        lw.optimize(parse(TEXT), skip="cs")
    with pytest.raises(lw.OptionError, match='Did you mean "mode"'):
        lw.optimize(parse(TEXT), preserve="mod")
    monkeypatch.setenv("LOOPWISE_SKIP", "fuse")
    assert lw.optimize(parse(TEXT)) == parse(TEXT)


def test_nothing_recurses_along_a_chain():
    nodes = "\n".join(f"v{n + 1} = {'Identity' if n % 2 else 'Sin'}(v{n})" for n in range(6000))
    result = lw.optimize(parse(f"g (float[N] v0) => (float[N] v6000) {{ {nodes} }}"))
    assert len(result.graph.node) == 3000


# The fewest nodes that onnxsim 0.8.1 or onnxslim 0.1.99 leave.
PEERS = {
    "silero_vad": 88,
    "dtln_1": 36,
    "dtln_2": 68,
    "gtcrn": 379,
    "oww_melspec": 18,
    "oww_embedding": 65,
}


@needs_data
@pytest.mark.parametrize("name", PEERS)
def test_published_models(name):
    path = DATA / "models" / f"{name}.onnx"
    facts = json.loads((DATA / "models" / "models.json").read_text())[name]
    feeds = {key: noise(*shape) for key, shape in facts["shapes"].items()}
    feeds |= {key: np.array(value) for key, value in facts["constants"].items()}
    result = lw.optimize(path)
    onnx.checker.check_model(result, full_check=True)
    assert_close(reference(result, feeds), reference(path, feeds))
    assert len(list(all_nodes(result.graph))) <= PEERS[name]
    assert result.ByteSize() <= path.stat().st_size


def test_work_leaves_loops():
    text = """g (float[4] h, float[T,4] x) => (float[4] y) {
        y = Scan<num_scan_inputs=1, body = step (float[4] old, float[4] frame) => (float[4] new) {
            p = MatMul(frame, w)  s = Add(p, old)  new = Tanh(s) }>(h, x) }"""
    model = parse(text, w=noise(4, 4))
    assert [node.op_type for node in checked(model).graph.node] == ["MatMul", "Scan"]
    assert [node.op_type for node in checked(model, skip="all").graph.node] == ["Scan"]


def test_a_built_graph_becomes_standard_onnx():
    b = lw.Builder()
    x, h = b.input("x", ["T", 4]), b.forward("h", ["T", 4])
    b.define(h, x + b.past(h))
    result = lw.optimize(b.build(y=h))
    onnx.checker.check_model(result, full_check=True)
    feeds = {"x": noise(6, 4)}
    assert_close(reference(result, feeds), {"y": feeds["x"].cumsum(0)})
