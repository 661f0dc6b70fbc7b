"""Streams flush denormals only where no output can show it."""

import numpy as np
import pytest

import loopwise as lw
from loopwise.frontends.sources import load_graph
from loopwise.options import Options
from loopwise.streaming import Request, to_chunks
from tests.runtime.test_batch import blocks  # noqa: F401
from tests.support import assert_close, noise, parse
from tests.tools.export.tools import Instance, needs

NUMBERS = {"tiny": 1e-40, "eps": 1e-10, "huge": 1e38, "zero": 0, "half": 0.5, "grow": 1.9}
X = np.tile(np.float32([[0, 1e-40], [-1e-40, 1e-21], [3e-39, -1e-22], [1e-40, 0]]), (40, 1))

SHOWN = [
    "q = Mul(x, x)  s = Add(q, tiny)  y = Log(s)",
    "q = Mul(x, x)  y = Log(q)",
    "a = Abs(x)  m = Max(a, tiny)  y = Log(m)",
    "y = Div(x, x)",
    "y = Div(x, tiny)",
    "y = Reciprocal(x)",
    "a = Abs(x)  y = Pow(a, eps)",
    "y = Sqrt(x)",
    "y = Sign(x)",
    "y = Ceil(x)",
    "y = Floor(x)",
    "b = Greater(x, zero)  y = Cast <to = 1> (b)",
    "b = Cast <to = 9> (x)  y = Cast <to = 1> (b)",
    "y = Hardmax(x)",
    "y = LpNormalization(x)",
    "y = LayerNormalization <epsilon = 0.0> (x, ones)",
    "y = LayerNormalization <epsilon = 1e-37> (x, ones)",
    "y = Mul(x, huge)",
    "y = Mul(x, tiny)",
    "t = Tanh(x)  n = Neg(x)  y = Mul(t, n)",
    "t = Tanh(x)  a = Add(x, huge)  y = Mul(t, a)",
    "d = Cast <to = 11> (x)  l = Sign(d)  y = Cast <to = 1> (l)",
    """last, y = Scan <num_scan_inputs = 1,
        body = b (float[2] h, float[2] v) => (float[2] n, float[2] o)
        { g = Mul(h, grow)  n = Add(g, v)  o = Tanh(n) }> (zeros, x)""",
]
HIDDEN = [
    "q = Mul(x, x)  s = Add(q, eps)  y = Log(s)",
    "m = Clip(x, eps)  y = Log(m)",
    "q = Mul(x, x)  s = Add(q, eps)  r = Sqrt(s)  y = Div(x, r)",
    "b = Greater(x, half)  y = Where(b, x, zero)",
    "y = LayerNormalization(x, ones)",
    "g = Sigmoid(x)  y = Mul(x, g)",
    """last, y = Scan <num_scan_inputs = 1,
        body = b (float[2] h, float[2] v) => (float[2] n, float[2] o)
        { g = MatMul(h, resonator)  n = Add(g, v)  o = Tanh(n) }> (zeros, x)""",
]


def model_of(nodes):
    return parse(
        f"g (float[T, 2] x) => (float[T, 2] y) {{ {nodes} }}",
        **{name: np.float32(number) for name, number in NUMBERS.items()},
        ones=np.ones(2, np.float32),
        zeros=np.zeros(2, np.float32),
        resonator=np.float32([[1.9, 1], [-0.95, 0]]),
    )


def flushes(model, **request):
    return to_chunks(load_graph(model), Request(**request), Options()).flushes_denormals


@pytest.mark.parametrize("nodes", SHOWN + HIDDEN)
def test_a_stream_equals_the_whole_model_on_denormals(nodes):
    model = model_of(nodes)
    assert flushes(model, chunk=4) == (nodes in HIDDEN)
    assert_close(lw.stream(model, chunk=4).push({"x": X}), lw.compile(model).run({"x": X}))


DECAY = parse(
    """g (float[4] x, float[4] h) => (float[4] y, float[4] next) {
        d = Mul(h, decay)  next = Add(d, x)  y = Log(next)
    }""",
    decay=np.float32(1 / 16),
)
IMPULSE = np.float32(np.arange(37) == 0)[:, None].repeat(4, 1)
DECAYED = {"y": np.float32(np.arange(37) * -np.log(16))[:, None].repeat(4, 1)}


def test_a_state_decays_through_the_denormals_alone_and_in_a_batch():
    stream = lw.stream(DECAY, state={"h": "next"})
    assert_close(stream.push({"x": IMPULSE}), DECAYED)
    for results in stream.batch().push({key: {"x": IMPULSE} for key in range(3)}).values():
        assert_close(results, DECAYED)


def test_windows_and_batches_of_chunks_keep_a_denormal_epsilon():
    model = model_of(SHOWN[0])
    expected = lw.compile(model).run({"x": X})
    windows = lw.stream(model, time={"x": 0}, hop=4, shapes={"x": [4, 2]})
    for stream in (windows, lw.stream(model, chunk=4)):
        for results in stream.batch().push({key: {"x": X} for key in range(3)}).values():
            assert_close(results, expected)


@needs("cc")
def test_an_export_keeps_them_too(tmp_path):
    instance = Instance(lw.export(DECAY, tmp_path, state={"h": "next"}, chunk=37))
    y, valid = np.zeros_like(IMPULSE), np.zeros(2, np.uint64)
    assert instance("push", IMPULSE, y, valid) == 0
    assert_close({"y": y}, DECAYED)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_recurrent_layer_needs_a_bias_to_hide_them(has_bias):
    model = parse(
        "g (float[T, 1, 2] x) => (float[T, 1, 1, 3] y) { y = GRU <hidden_size = 3> (x, w, r, b) }",
        w=noise(1, 9, 2),
        r=noise(1, 9, 3) * 4,
        b=noise(1, 18) * has_bias,
    )
    assert flushes(model) == has_bias
