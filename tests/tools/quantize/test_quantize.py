import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.tools.quantize import search
from loopwise.tools.quantize.search import seconds_per_call
from tests.support import noise, parse, reference
from tests.tools.quantize import models
from tests.tools.quantize.models import STATE, dense, error, in_onnxruntime, signal, weights

ROWS = [{"x": noise(1, 96, seed=seed)} for seed in range(12)]


def is_float(model, name):
    return any(each.name == name for each in model.graph.initializer)


@pytest.mark.parametrize(("tolerance", "share"), [(0.002, 0.6), (0.05, 0.4), (0.5, 0.4)])
def test_the_error_holds_on_other_inputs(tolerance, share):
    model, feeds = dense(), {"x": noise(50, 96)}
    small = lw.quantize(model, ROWS, tolerance)
    onnx.checker.check_model(small, full_check=True)
    assert small.ByteSize() < share * model.ByteSize()
    for y in (lw.compile(small).run(feeds)["y"], *in_onnxruntime(small, feeds)):
        assert error(y, reference(model, feeds)["y"]) < tolerance


def test_names_metadata_and_signature_stay_and_the_source_is_untouched():
    model = dense()
    model.doc_string, model.ir_version = "words", 8
    onnx.helper.set_model_props(model, {"rate": "16000"})
    before = model.SerializeToString()
    small = lw.quantize(model, iter(ROWS), preserve=["first"])
    assert model.SerializeToString() == before
    assert (small.doc_string, small.metadata_props) == ("words", model.metadata_props)
    assert (small.graph.input, small.graph.output) == (model.graph.input, model.graph.output)
    assert (is_float(small, "w"), is_float(small, "v")) == (True, False)
    assert any(node.name.startswith("second") for node in small.graph.node)


def test_one_signal_with_state():
    model, other = models.step(), {"x": signal(90, 1, 1, 96, seed=1)}
    small = lw.quantize(model, [{"x": signal(60, 1, 1, 96)}], state=STATE)
    assert small.ByteSize() < 0.4 * model.ByteSize()
    assert error(*(lw.stream(m, state=STATE).push(other)["y"] for m in (small, model))) < 0.05


def test_errors_that_pile_up_in_the_state_are_counted():
    model = parse(
        "g (float[1,64] x, float[1,64] h) => (float[1,64] y, float[1,64] n) {"
        "a = MatMul(h, w)  n = Add(a, x)  y = Identity(n) }",
        w=np.linalg.qr(noise(64, 64))[0] * np.float32(0.999),
    )
    way, other = {"state": {"h": "n"}}, {"x": noise(500, 1, 64, seed=9)}
    small = lw.quantize(model, [{"x": noise(500, 1, 64, seed=s)} for s in range(2)], 0.03, **way)
    assert [each.name for each in small.graph.initializer] == ["w.float16"]
    assert error(*(lw.stream(m, **way).push(other)["y"] for m in (small, model))) < 0.03


def test_the_error_holds_in_pauses_that_no_sample_had():
    """Only silence opens the gate to a second layer, whose large weights cancel there."""
    large = noise(64, 64) * 30
    model = parse(
        "g (float[T,64] x) => (float[T,64] y) {"
        "a = MatMul(x, w)  p = ReduceL1(x, last)  n = Neg(p)  g = Exp(n)"
        "e = Mul(g, ones)  b = MatMul(e, v)  y = Add(a, b) }",
        w=weights(64, 64),
        v=large - large.mean(0),
        last=np.array([1]),
        ones=np.ones(64, np.float32),
    )
    small = lw.quantize(model, [{"x": noise(100, 64)}], time={"x": 0})
    feeds = {"x": np.concatenate([noise(20, 64), np.zeros((20, 64), np.float32)])}
    assert not is_float(small, "w")
    assert error(reference(small, feeds)["y"], reference(model, feeds)["y"]) < 0.05
    assert any(each.name in ("v", "v.float16") for each in small.graph.initializer)


@pytest.mark.parametrize("declared", [None, 64])
def test_one_signal_along_time(declared):
    model, other = models.filters(), {"x": signal(1, 1, 2000, seed=1, axis=2)}
    way = {"time": {"x": 2}, "chunk": 16}
    shapes = declared and {"x": [1, 1, declared]}
    small = lw.quantize(model, [{"x": signal(1, 1, 3001, axis=2)}], shapes=shapes, **way)
    assert small.ByteSize() < 0.6 * model.ByteSize()
    assert small.graph.input[0].type.tensor_type.shape.dim[2].dim_value == (declared or 0)
    assert error(lw.stream(small, **way).push(other)["y"], reference(model, other)["y"]) < 0.05


def test_a_recurrence_with_time_as_its_batch_still_streams():
    model = parse(
        "g (float[6,T,64] x) => (float[6,1,T,64] y) { y = GRU<hidden_size=64>(x, w, r) }",
        w=weights(1, 192, 64),
        r=weights(1, 192, 64, seed=1),
    )
    small = lw.quantize(model, [{"x": noise(6, 1, 64, seed=seed)} for seed in range(6)])
    feeds = {"x": noise(6, 9, 64)}
    assert (
        error(lw.stream(small, time={"x": 1}).push(feeds)["y"], reference(model, feeds)["y"]) < 0.05
    )


def test_the_judging_samples_do_not_fit_the_weights():
    changed = [{"x": noise(1, 96, seed=99)} if at % 3 == 1 else x for at, x in enumerate(ROWS)]
    assert lw.quantize(dense(), ROWS) == lw.quantize(dense(), changed)
    assert lw.quantize(dense(), ROWS[:1]) == lw.quantize(dense(), ROWS[1:2])
    assert lw.quantize(dense(), ROWS[:2]) != lw.quantize(dense(), ROWS[2:4])


def test_a_branch_that_no_sample_takes_stays_as_it_is():
    model = parse(
        "g (float[1,96] x, bool c) => (float[1,64] y) { y = If<"
        "then_branch = t () => (float[1,64] a) { a = MatMul(x, w) },"
        "else_branch = e () => (float[1,64] b) { b = MatMul(x, v) }>(c) }",
        w=weights(96, 64),
        v=weights(96, 64, seed=1),
    )
    small = lw.quantize(model, [{**each, "c": True} for each in ROWS])
    assert (is_float(small, "w"), is_float(small, "v")) == (False, True)


def test_weights_that_are_listed_as_inputs_are_quantized():
    model = dense()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [96, 128]))
    assert not is_float(lw.quantize(model, ROWS), "w")


def test_more_layers_take_no_more_compiles(compiles):
    counts = []
    for depth in (2, 8):
        nodes = " ".join(f"a{n} = MatMul(x{n}, w{n})  x{n + 1} = Tanh(a{n})" for n in range(depth))
        tables = {f"w{n}": weights(64, 64, seed=n) for n in range(depth)}
        model = parse(f"g (float[1,64] x0) => (float[1,64] x{depth}) {{ {nodes} }}", **tables)
        compiles()
        lw.quantize(model, [{"x0": noise(1, 64, seed=seed)} for seed in range(9)], 0.2)
        counts.append(compiles())
    assert 0 < counts[0] <= 5
    assert counts[1] <= 6


def assert_unchanged(model, samples, words, *tolerance):
    with pytest.warns(UserWarning, match=words):
        result = lw.quantize(model, samples, *tolerance)
    assert result == model


@pytest.mark.parametrize("tolerance", [0, 1e-5])
def test_nothing_changes_if_nothing_fits(tolerance):
    assert_unchanged(dense(), ROWS, "Nothing fits a tolerance", tolerance)


def test_nothing_changes_if_it_is_slower(monkeypatch):
    models.time_by_size(monkeypatch, -1)
    assert_unchanged(dense(), ROWS, "no faster")


def test_a_fourier_basis_is_left_to_the_fft():
    angles = np.outer(np.arange(512), np.arange(257)) * 2 * np.pi / 512
    basis = np.hstack([np.cos(angles), -np.sin(angles)]).astype(np.float32)
    model = parse("g (float[1,512] x) => (float[1,514] y) { y = MatMul(x, w) }", w=basis)
    assert_unchanged(model, [{"x": noise(1, 512)}], "no layer")


def test_the_real_clock_times_each_candidate(monkeypatch):
    monkeypatch.setattr(search, "seconds_per_call", seconds_per_call)
    monkeypatch.setattr(search, "median_times", lambda calls, *_: [2, *[1] * (len(calls) - 1)])
    assert not is_float(lw.quantize(dense(), ROWS), "w")


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        ([], "is empty"),
        (ROWS[0], "list of feeds, not a dict"),
        (None, "list of feeds"),
        ([ROWS[0], noise(2, 96)], "sample 2 of 2. The feeds must be a dictionary"),
        ([{"z": noise(2, 96)}], 'no input "z"'),
        ([{"x": noise(2, 95)}], "must have size 96"),
        ([{"x": np.ones((2, 96))}], "astype"),
        ([{"x": noise(2, 96) * np.nan}], "holds NaN"),
        ([{"x": noise(2, 96) * 0}], "only zeros"),
        ([ROWS[0], {"x": noise(0, 96)}], "anything but zeros"),
    ],
)
def test_bad_samples(samples, words):
    with pytest.raises(lw.FeedError, match=words):
        lw.quantize(dense(), samples)


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"x": noise(1, 1, 96)}, "Stack its steps"),
        ({"x": noise(0, 1, 1, 96)}, "above 0"),
        ({"x": noise(9, 1, 1, 96), "h": noise(1, 1, 64)}, "which `state` carries"),
    ],
)
def test_bad_signals(sample, words):
    with pytest.raises(lw.FeedError, match=words):
        lw.quantize(models.step(), [sample], state=STATE)


@pytest.mark.parametrize(
    "options",
    [
        *({"tolerance": each} for each in (-0.1, 5, np.nan, "0.05", True)),
        *({"time": {"z": 0}}, {"state": {"x": "z"}}, {"chunk": 4}, {"preserve": "z"}),
    ],
)
def test_bad_options(options):
    with pytest.raises(lw.OptionError):
        lw.quantize(dense(), ROWS, **options)


def test_a_model_with_noise_is_refused():
    model = parse(
        "g (float[N,96] x) => (float[N,96] y) { n = RandomNormalLike(x)  y = MatMul(n, w) }",
        w=weights(96, 96),
    )
    with pytest.raises(lw.FeedError, match="other results each time"):
        lw.quantize(model, ROWS)
