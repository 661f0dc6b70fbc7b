import numpy as np
import pytest

import loopwise as lw
from loopwise.frontends.sources import load_graph
from loopwise.ops import infer_graph
from loopwise.ops.tails import tail_may_show
from tests.support import noise, parse

FAR = np.float32([[0, -80, -88, -90, -95, -99]])
CONSTANTS = {
    "tiny": np.float32(1e-44),
    "small": np.float32(1e-8),
    "huge": np.float32(1e38),
    "zero": np.float32(0),
    "two": np.float32(2),
    "flat": np.int64([-1]),
    "order": np.int64([5, 4, 3, 2, 1, 0]),
    "w": noise(6, 6),
    "b": noise(6),
}
SHOWING = [
    "y = Identity(p)",
    "y = Log(p)",
    "r = Reshape(p, flat) g = Gather(r, order) y = Log(g)",
    "c = Clip(p, tiny) y = Log(c)",
    "c = Add(p, tiny) y = Log(c)",
    "y = Div(tiny, p)",
    "y = Div(p, tiny)",
    "y = Mul(p, huge)",
    "y = Mul(p, two)",
    "y = Pow(p, small)",
    "g = Greater(p, zero) y = Cast<to=1>(g)",
    "m = MatMul(p, w) y = Log(m)",
    "m = Mul(p, x) s = ReduceSum(m) y = Div(m, s)",
    "n = Neg(x) e = Exp(n) y = Mul(p, e)",
    "y = LpNormalization(p)",
]
HIDING = [
    "y = Mul(p, x)",
    "y = MatMul(p, w)",
    "c = Clip(p, small) y = Log(c)",
    "c = Add(p, small) y = Log(c)",
    "m = Gemm(p, w, b) y = Log(m)",
    "m = MatMul(p, w) a = Add(m, x) y = LayerNormalization(a, b)",
    "m = Mul(p, x) q = Pow(m, two) v = ReduceMean(q) e = Add(v, small) r = Sqrt(e) y = Div(m, r)",
    "h = Cast<to=10>(p) f = Cast<to=1>(h) y = Log(f)",
]


def model(source, rest):
    return parse(f"g (float[1,6] x) => (float y) {{ p = {source}(x) {rest} }}", **CONSTANTS)


@pytest.mark.parametrize("rest", SHOWING + HIDING)
def test_only_what_can_tell_a_denormal_from_zero_keeps_it(rest):
    graph = load_graph(model("Sigmoid", rest))
    infer_graph(graph)
    assert tail_may_show(graph.nodes()[0].outputs[0]) == (rest in SHOWING)


@pytest.mark.parametrize("source", ["Softmax", "Sigmoid", "Exp", "Softplus"])
@pytest.mark.parametrize("is_fed", [True, False])
def test_the_log_of_a_far_result(source, is_fed, target):
    logarithm = model(source, "r = Reshape(p, flat) c = Clip(r, tiny) y = Log(c)")
    fed, fixed = ({"x": FAR}, {}) if is_fed else ({}, {"x": FAR})
    y = lw.compile(logarithm, constants=fixed).run(fed)["y"]
    expected = np.log(np.exp(FAR[0, 1:].astype(np.float64)).astype(np.float32))
    np.testing.assert_allclose(y[1:], expected, rtol=1e-6)


def test_a_softmax_keeps_every_denormal(target):
    x = np.linspace(-120, -80, 4001, dtype=np.float32)
    text = "g (float[N,2] x) => (float[N,2] y) { y = Softmax(x) }"
    y = lw.compile(parse(text)).run({"x": np.stack([x, 0 * x], 1)})["y"][:, 0]
    np.testing.assert_array_max_ulp(y, np.float32(np.exp(x.astype(np.float64))), 4)


def test_a_sigmoid_of_doubles_keeps_its_tail():
    text = "g (double[3] x) => (double[3] y) { p = Sigmoid(x) y = Log(p) }"
    x = np.float64([-100, -712, -720])
    np.testing.assert_allclose(lw.compile(parse(text)).run({"x": x})["y"], x, rtol=1e-9)
