"""Control flow that Python drives, and operators on rare types."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import loopwise as lw
from loopwise import pipeline
from tests.frontends.onnx.interpreted.nodes import assert_same, compiled, strings
from tests.support import noise, parse, reference

X = noise(3, 2, 2)
WEIGHTS = {
    "go": True,
    "zero": 0,
    "ones": [1],
    "first": [0],
    "gain": noise(2) ** 2,
    "W": noise(1, 8, 2),
    "R": noise(1, 8, 2, seed=1),
}
MEANINGS = {
    "BatchNormalization<momentum=0.9>(x, gain, gain, gain, gain)": 13,
    'LSTM<hidden_size=2, clip=0.3, activations=["Relu", "Tanh", "Tanh"]>(x, W, R)': 14,
    "Softmax<axis=1>(x)": 11,
}


def same(text, opset=18, **feeds):
    model = parse(text, opset, **WEIGHTS)
    feeds = {name: np.array(x) if isinstance(x, int) else x for name, x in feeds.items()}
    assert_same(compiled(model).run(feeds), reference(model, feeds))


def collecting(nodes, inputs="float[3,2,2] x, int64 n"):
    return f"""g ({inputs}) => (seq(float[]) y) {{ none = SequenceEmpty()
        y = Loop(n, go, none) <body=b (int64 i, bool c, seq(float[]) old)
            => (bool d, seq(float[]) new) {{ {nodes}
            d = Identity(c)  new = SequenceInsert(old, t) }}> }}"""


@pytest.fixture
def compiles(monkeypatch):
    """The graphs that are compiled."""
    graphs, original = [], pipeline.compile_graph
    monkeypatch.setattr(pipeline, "compile_graph", lambda g, o: graphs.append(g) or original(g, o))
    return graphs


@pytest.mark.parametrize(("call", "opset"), MEANINGS.items())
def test_an_operator_keeps_its_meaning_in_every_body(call, opset):
    branch = f"""g (seq(float[3,2,2]) s, int64 n) => (float[] y) {{ c = Less(zero, n)
        y = If(c) <then_branch=t () => (float[] u) {{ x = SequenceAt(s, n)  u = {call} }},
                   else_branch=e () => (float[] v) {{ v = Identity(gain) }}> }}"""
    scan = f"""g (seq(float[3,2,2]) s, int64[2] order) => (float[] y) {{
        y = Scan(order) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[-1],
            body=b (int64 i) => (float[] u) {{ x = SequenceAt(s, i)  u = {call} }}> }}"""
    for n in (0, 1):
        same(branch, opset, s=[X, -X], n=n)
    same(scan, opset, s=[X, -X], order=np.array([0, 1]))
    if opset > 11:
        same(collecting(f"t = {call}"), opset, x=X, n=2)
        mapped = f"y = SequenceMap(s) <body=b (float[3,2,2] x) => (float[] u) {{ u = {call} }}>"
        same(f"g (seq(float[3,2,2]) s) => (seq(float[]) y) {{ {mapped} }}", 17, s=[X, -X])


def test_a_function_that_edits_a_sequence():
    text = """g (seq(float[3,2,2]) s, int64 n) => (float[] y) { y = my.Pick(s, n) }
        <domain: "my", opset_import: ["": 11]>
        Pick (s, n) => (y) { r = SequenceErase(s, n)  x = SequenceAt(r, n)  y = Softmax(x) }"""
    model, feeds = parse(text, 11), {"s": [X, -X], "n": np.array(0)}
    model.opset_import.add(domain="my", version=1)
    assert_same(compiled(model).run(feeds), reference(model, feeds))


def test_trips_do_not_compile(compiles):
    nodes = "at = Unsqueeze(i, first)  end = Add(at, ones)  cut = Slice(x, first, end)"
    model = parse(collecting(f"{nodes}  t = Tanh(cut)", "float[T] x, int64 n"), **WEIGHTS)
    feeds = {"x": noise(200), "n": np.array(200)}
    assert_same(compiled(model, cache=False).run(feeds), reference(model, feeds))
    assert len(compiles) < 10


def test_a_loop_of_no_trips_has_the_declared_shapes():
    text = """g (seq(float[2]) s, int64 n) => (float[] y) {
        y = Loop(n, "") <body=b (int64 i, bool c) => (bool d, float[2] t) {
            d = Identity(c)  t = SequenceAt(s, i) }> }"""
    for n in (0, 1):
        same(text, s=[X[0, 0]], n=n)


def test_an_inner_loop_that_native_code_refuses_is_driven():
    inner = """t = Loop("", go, x) <body=b (int64 j, bool e, float[] a) => (bool f, float[] g) {
        g = Concat<axis=0>(a, x)  f = Less(j, i) }>"""
    same(collecting(inner), x=X, n=3)


def test_each_trip_draws_anew_and_a_pickle_resumes():
    model = compiled(parse(collecting("t = RandomUniformLike(x)"), **WEIGHTS), seed=1)
    feeds = {"x": X, "n": 2}
    first, second = model.run(feeds)["y"]
    assert not np.array_equal(first, second)
    with pytest.warns(lw.ReferenceWarning):
        twin = pickle.loads(pickle.dumps(model))
    assert_same(twin.run(feeds), model.run(feeds))


@pytest.mark.parametrize(("call", "opset"), [("Softmax<axis=0>(x)", 13), ("LRN<size=2>(x)", 13)])
def test_bfloat16_is_rounded_float32(call, opset):
    x = noise(2, 3, 2, 2).astype(ml_dtypes.bfloat16)
    narrow, wide = (
        compiled(parse(f"g ({kind}[2,3,2,2] x) => ({kind}[] y) {{ y = {call} }}", opset))
        for kind in ("bfloat16", "float")
    )
    expected = wide.run({"x": x.astype(np.float32)})["y"].astype(x.dtype)
    np.testing.assert_array_equal(narrow.run({"x": x})["y"], expected, strict=True)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather<axis=1>(x, ones)",
        'w = Constant<value_string="b">()  y = Equal(x, w)',
        "flat = Flatten<axis=0>(x)  y, places = Unique(flat)",
        "flat = Flatten<axis=0>(x)  y = Unique<sorted=0>(flat)",
        "t = Transpose(x)  y = Concat<axis=0>(x, t)",
        "y = Shape(x)",
    ],
)
def test_operators_on_strings(nodes):
    same(f"g (string[2,2] x) => (y) {{ {nodes} }}", 19, x=strings([["c", "b"], ["", "b"]]))
