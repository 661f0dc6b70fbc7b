"""Each kind of layer in each format, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.frontends.onnx.writer import write_model
from loopwise.options import Options
from loopwise.tools.optimize import prepared_graph
from loopwise.tools.quantize.calibration import calibrate
from loopwise.tools.quantize.formats import HALF, INT4, INT8, PRODUCT
from loopwise.tools.quantize.layers import find_layers
from loopwise.tools.quantize.preparation import open_time, standardized
from loopwise.tools.quantize.probe import Probe
from loopwise.tools.quantize.rounding import encode
from loopwise.tools.quantize.spelling import quantized
from loopwise.tools.quantize.usage import WayOfUse
from tests.support import assert_close, noise, parse, reference
from tests.tools.quantize.models import error, filters, in_onnxruntime, signal, weights

BOUNDS = {HALF: 1e-3, INT8: 0.02, INT4: 0.25, PRODUCT: 0.035}
BODY = "(float[64] h, float[64] f) => (float[64] n, float[64] o)"
CELL = "p = MatMul(h, w)  q = Add(p, f)  n = Tanh(q)  o = Identity(n)"
ZEROS = np.zeros(64, np.float32)


def recurrent(op, gates, attributes="", ways=1):
    tables = {"w": weights(ways, 64 * gates, 65), "r": weights(ways, 64 * gates, 64)}
    text = f"y, last = {op}<hidden_size=64{attributes}>(x, w, r, b)"
    return text, (20, 2, 65), 4, tables | {"b": weights(ways, 128 * gates)}


# The nodes, the shape of the input, the rank of the output, and the weights.
CASES = {
    "matmul": ("y = MatMul(x, w)", (2, 20, 67), 3, {"w": weights(67, 70)}),
    "vector": ("y = MatMul(x, w)", (64,), 1, {"w": weights(64, 70)}),
    "left": ("y = MatMul(w, x)", (2, 64, 20), 3, {"w": weights(70, 64)}),
    "gemm": (
        "y = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w, c)",
        (20, 64),
        2,
        {"w": weights(70, 64), "c": weights(70)},
    ),
    "gemm_a": ("y = Gemm<transA=1>(x, w)", (64, 20), 2, {"w": weights(64, 70)}),
    "gemm_left": ("y = Gemm<transA=1, transB=1>(w, x)", (20, 64), 2, {"w": weights(64, 70)}),
    "conv": (
        "y = Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, w, c)",
        (2, 16, 12, 9),
        4,
        {"w": weights(48, 16, 3, 2), "c": weights(48)},
    ),
    "pointwise": ("y = Conv(x, w)", (2, 64, 20), 3, {"w": weights(70, 64, 1)}),
    "grouped": ("y = Conv<group=2>(x, w)", (2, 64, 20), 3, {"w": weights(64, 32, 3)}),
    "transposed": (
        "y = ConvTranspose<group=2, strides=[2]>(x, w)",
        (2, 64, 20),
        3,
        {"w": weights(64, 20, 4)},
    ),
    "shared": (
        "a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, w)",
        (9, 64),
        2,
        {"w": weights(64, 64)},
    ),
    "table": (
        "i = ArgMax<axis=1, keepdims=0>(x)  y = Gather(w, i)",
        (20, 70),
        2,
        {"w": weights(70, 64)},
    ),
    "rnn": recurrent("RNN", 1, ', direction="reverse", activations=["Relu"]'),
    "gru": recurrent("GRU", 3),
    "gru_linear": recurrent("GRU", 3, ", linear_before_reset=1"),
    "lstm": recurrent("LSTM", 4, ', direction="bidirectional"', 2),
    "lstm_clip": recurrent("LSTM", 4, ", clip=0.5"),
    "scan": (
        f"e, y = Scan<num_scan_inputs=1, scan_output_axes=[1], body = b {BODY} {{ {CELL} }}>(z, x)",
        (20, 64),
        2,
        {"w": weights(64, 64), "z": ZEROS},
    ),
    "loop": (
        "e, y = Loop<body = b (int64 i, bool c, float[64] h) => (bool d, float[64] n, float[64] o)"
        f"{{ d = Identity(c)  f = Gather(x, i)  {CELL} }}>(m, , z)",
        (20, 64),
        2,
        {"w": weights(64, 64), "z": ZEROS, "m": np.int64(20)},
    ),
    "if": (
        "s = ReduceMax<keepdims=0>(x)  c = Greater(s, z)  y = If<"
        "then_branch = t () => (float[?,?] a) { a = MatMul(x, w) },"
        "else_branch = e () => (float[?,?] b) { b = Neg(x) }>(c)",
        (20, 64),
        2,
        {"w": weights(64, 64), "z": np.float32(0)},
    ),
}
WITHOUT_PRODUCTS = {"left", "gemm_a", "gemm_left", "grouped", "transposed", "table", "lstm_clip"}


class Fitted:
    def __init__(self, model, samples):
        self.graph = standardized(prepared_graph(model, Options()), Options(), ())
        open_time(self.graph, {})
        self.layers, self.usage = find_layers(self.graph), WayOfUse({}, {}, {}, None, Options())
        self.moments = calibrate(self.graph, self.layers, samples, self.usage).moments

    def plan(self, *forms):
        pairs = zip(self.layers, forms * len(self.layers), strict=False)
        encoded = {layer: encode(layer, form, self.moments.get(layer)) for layer, form in pairs}
        return {layer: each for layer, each in encoded.items() if each}

    def written(self, *forms):
        model = write_model(quantized(self.graph, self.plan(*forms)))
        onnx.checker.check_model(model, full_check=True)
        return model


def case(name):
    text, shape, rank, tables = CASES[name]
    sizes, result = ",".join(map(str, shape)), ",".join("?" * rank)
    model = parse(f"g (float[{sizes}] x) => (float[{result}] y) {{ {text} }}", **tables)
    samples = [{"x": noise(*shape, seed=seed)} for seed in range(4)]
    return model, Fitted(model, samples[1:]), samples[0]


@pytest.mark.parametrize("name", CASES)
def test_every_format_is_close_in_both_runtimes(name):
    model, fitted, feeds = case(name)
    expected = reference(model, feeds)["y"]
    assert len(fitted.moments) == len(fitted.layers) - (name == "table")
    assert bool(fitted.plan(PRODUCT)) == (name not in WITHOUT_PRODUCTS)
    for form in filter(fitted.plan, BOUNDS):
        small = fitted.written(form)
        assert small.ByteSize() < model.ByteSize() * (form.bits / 32 + 0.25)
        ours, [theirs] = lw.compile(small).run(feeds), in_onnxruntime(small, feeds)
        assert 0 < error(ours["y"], expected) < BOUNDS[form]
        if form is PRODUCT:  # The last bit of an input may turn into a whole step.
            assert error(theirs, expected) == pytest.approx(error(ours["y"], expected), rel=0.15)
        else:
            assert_close(ours, {"y": theirs})


@pytest.mark.parametrize(
    "name", ["matmul", "conv", "pointwise", "transposed", "table", "loop", "if"]
)
def test_the_probe_stands_for_the_written_model(name):
    model, fitted, feeds = case(name)
    probe = Probe(fitted.graph, fitted.layers, fitted.plan(PRODUCT), [feeds], fitted.usage)
    assert_close(probe.outputs({})[0], expected := reference(model, feeds))
    for form in filter(fitted.plan, (INT8, PRODUCT)):
        probed, written = (
            probe.outputs(fitted.plan(form))[0],
            reference(fitted.written(form), feeds),
        )
        assert error(probed["y"], written["y"]) < error(written["y"], expected["y"]) / 2


@pytest.mark.parametrize("forms", [(PRODUCT, HALF), (INT8, PRODUCT)])
def test_the_two_matrices_of_a_recurrence_may_differ(forms):
    model, fitted, feeds = case("gru")
    small = fitted.written(*forms)
    for y in (lw.compile(small).run(feeds)["y"], *in_onnxruntime(small, feeds)):
        assert error(y, reference(model, feeds)["y"]) < BOUNDS[PRODUCT]


def test_products_have_unsigned_weights_which_never_saturate():
    small = case("matmul")[1].written(PRODUCT)
    [product] = [node for node in small.graph.node if node.op_type == "MatMulInteger"]
    [codes] = [each for each in small.graph.initializer if each.name == product.input[1]]
    assert codes.data_type == onnx.TensorProto.UINT8


def test_a_row_is_untouched_by_its_neighbours():
    _, fitted, feeds = case("matmul")
    small, x = lw.compile(fitted.written(PRODUCT)), feeds["x"].copy()
    x[0, :4] = np.array([[0], [np.nan], [np.inf], [1e9]])
    y = small.run({"x": x})["y"]
    assert not y[0, 0].any()
    assert np.isnan(y[0, 1]).all()
    np.testing.assert_array_equal(y[:, 4:], small.run(feeds)["y"][:, 4:])


@pytest.mark.parametrize("name", ["conv", "gemm"])
@pytest.mark.parametrize("loudness", [1e-4, 1e4])
def test_a_product_is_as_exact_at_a_loudness_that_no_sample_had(name, loudness):
    model, fitted, feeds = case(name)
    feeds, silence = {"x": feeds["x"] * loudness}, {"x": feeds["x"] * 0}
    actual, expected = (
        reference(each, feeds)["y"] - reference(each, silence)["y"]
        for each in (fitted.written(PRODUCT), model)
    )
    assert error(actual, expected) < BOUNDS[PRODUCT]


def over_time(name):
    if name == "filters":
        return filters(), (1, 1, 240), 2
    text, _, _, tables = CASES[name]
    return (
        parse(f"g (float[T,1,65] x) => (float[T,1,1,64] y) {{ {text} }}", **tables),
        (40, 1, 65),
        0,
    )


@pytest.mark.parametrize("form", [INT4, PRODUCT])
@pytest.mark.parametrize("name", ["filters", "gru_linear"])
def test_it_streams_with_its_offline_result(name, form):
    model, shape, axis = over_time(name)
    x, other = (signal(*shape, seed=seed, axis=axis) for seed in range(2))
    small = Fitted(model, [{"x": other}]).written(form)
    live = lw.stream(small, time={"x": axis})
    parts = [*(live.push({"x": part}) for part in np.array_split(x, 7, axis)), live.flush()]
    whole = reference(small, {"x": x})["y"]
    assert error(np.concatenate([part["y"] for part in parts], axis), whole) < 2e-3
