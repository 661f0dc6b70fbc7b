"""Each test runs the same program with loopwise and with ONNX Runtime, where both allow it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import loopwise as lw
from loopwise.compat.session_info import ModelInfo
from loopwise.frontends.sources import load_graph
from tests.support import DATA, assert_close, needs_data, noise, parse

TWO_OUTPUTS = parse(
    "g (float[N, 4] x) => (float[N, 4] up, float[N, 4] down) {up=Relu(x) down=Neg(x)}"
)
FEEDS = {"x": noise(3, 4)}


def both(model, configure=lambda options: None):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    for module in (lw, onnxruntime):
        options = module.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        configure(options)
        yield module.InferenceSession(source, options, ["CPUExecutionProvider"])


def described(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


def signature(session):
    meta = session.get_modelmeta()
    return (
        described(session.get_inputs()),
        described(session.get_overridable_initializers()),
        described(session.get_outputs()),
        {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")},
        session.get_providers(),
        session.get_provider_options(),
    )


def assert_same_run(ours, theirs, names, feeds):
    actual, expected = ours.run(names, feeds), theirs.run(names, feeds)
    assert type(actual) is list
    assert_close(dict(enumerate(actual)), dict(enumerate(expected)))


@pytest.mark.parametrize("names", [None, [], ["down"], ("down", "up"), ["up", "up"]])
def test_run_gives_the_outputs_asked_for(names):
    assert_same_run(*both(TWO_OUTPUTS), names, FEEDS)


def test_run_takes_keywords_lists_and_run_options():
    session, options = lw.InferenceSession(path_or_bytes=TWO_OUTPUTS), lw.RunOptions()
    arguments = {"output_names": ["down"], "input_feed": {"x": [[1, 2, 3, 4]]}}
    assert session.run(**arguments, run_options=options)[0].tolist() == [[-1, -2, -3, -4]]
    options.terminate = True
    with pytest.raises(lw.OptionError, match="terminate"):
        session.run(**arguments, run_options=options)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[N, ?, 3, -1] x) => (float[] y) {y = Relu(x)}",
        "g (float[] x, float s) => (float[] y, float[] t) {y = Relu(x) t = Neg(s)}",
        "g (float[N, 4] x) => (float[A, B] y, float[?, ?] z) {y = Relu(x) z = Neg(x)}",
        "g (float[unk__0, 4] x) => (float[?, ?] y) {y = Concat<axis=0>(x, x)}",
        "g (float[N, 4] x) => (float[N, 4] x, float[N, 4] y, float[N, 4] y) {y = Neg(x)}",
        "g (float[2, 6] x) => (float[] y) <int64[2] s = {3, -1}> {y = Reshape(x, s)}",
        "g (float[2] x, float[2] w) => (float[] y) <float[2] w = {1, 2}> {y = Add(x, w)}",
        "g (float[2] x, float[3] unused) => (float[2] y) {y = Neg(x)}",
        *(
            f"g ({kind}[N] x) => ({kind}[N] y) {{y = Identity(x)}}"
            for kind in ("double", "float16", "bool", "int8", "uint8", "int32", "int64")
        ),
    ],
)
def test_signature_is_that_of_onnx_runtime(text):
    ours, theirs = both(parse(text))
    assert signature(ours) == signature(theirs)


def test_sizes_that_show_only_once_constants_are_folded():
    text = """g (float[2, 64] x) => (float[A, B] y) <int64[2] t = {16, 4}, int64[2] u = {1, 1}> {
        p = MatMul(x, w)  s = Max(t, u)  y = Reshape(p, s)}"""
    ours, theirs = both(parse(text, w=noise(64, 32)))
    assert signature(ours) == signature(theirs)
    assert ours.get_outputs()[0].shape == [16, 4]


def test_large_weights_give_their_shapes_and_are_not_copied():
    model = parse("g (float[N, 64] x) => (float[] y) {y = MatMul(x, w)}", w=noise(64, 512))
    ours, theirs = both(model)
    assert signature(ours) == signature(theirs)
    assert ours._info._model.ByteSize() < 1000


@pytest.mark.parametrize("kind", ["string[N]", "seq(float[N])", "optional(float[N, 2])"])
def test_types_beyond_numbers_are_named_alike(kind):
    model = parse(f"g ({kind} x) => ({kind} y) {{y = Identity(x)}}")
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    assert described(ModelInfo(load_graph(model), {}).outputs()) == described(theirs.get_outputs())


@pytest.mark.parametrize("ir_version", [3, 10])
def test_metadata_and_initializers_among_the_inputs(ir_version):
    model = parse("g (float[2] x, float[2] w) => (float[2] y) {y = Add(x, w)}", 8, w=noise(2))
    model.ir_version, model.model_version = ir_version, 7
    model.producer_name, model.domain, model.doc_string = "maker", "org.example", "Adds."
    model.graph.doc_string = "One node."
    onnx.helper.set_model_props(model, {"sample_rate": "16000"})
    ours, theirs = both(model)
    assert signature(ours) == signature(theirs)
    assert_same_run(ours, theirs, None, {"x": noise(2, seed=1)})
    if ir_version > 3:
        assert_same_run(ours, theirs, None, {"x": noise(2, seed=1), "w": noise(2, seed=2)})


def test_dimension_overrides_fix_the_inputs():
    ours, theirs = both(TWO_OUTPUTS, lambda o: o.add_free_dimension_override_by_name("N", 3))
    assert signature(ours) == signature(theirs)
    assert_same_run(ours, theirs, None, FEEDS)
    with pytest.raises(lw.FeedError, match="must have size 3"):
        ours.run(None, {"x": noise(2, 4)})


def test_path_with_external_data(tmp_path):
    model = parse("g (float[N, 64] x) => (float[] y) {y = MatMul(x, w)}", w=noise(64, 8))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    ours, theirs = both(tmp_path / "m.onnx")
    assert signature(ours) == signature(theirs)
    assert_same_run(ours, theirs, None, {"x": noise(2, 64)})


@needs_data
@pytest.mark.parametrize("name", ["gtcrn", "dtln_2", "oww_melspec", "oww_embedding"])
def test_published_signatures(name):
    ours, theirs = both(DATA / f"models/{name}.onnx")
    assert signature(ours) == signature(theirs)


@needs_data
def test_silero_vad_carries_its_state():
    ours, theirs = both(DATA / "models/silero_vad.onnx")
    assert described(ours.get_inputs()) == described(theirs.get_inputs())
    feeds = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    for step in range(3):
        feeds["input"] = noise(1, 576, seed=step) / 10
        assert_same_run(ours, theirs, None, feeds)
        _, feeds["state"] = ours.run(None, feeds)


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_fields_and_defaults(name):
    ours, theirs = getattr(lw, name)(), getattr(onnxruntime, name)()
    for field in dir(theirs):
        default = getattr(theirs, field)
        if not field.startswith("_") and not callable(default):
            assert getattr(ours, field) == getattr(default, "value", default), field
    with pytest.raises(AttributeError):
        ours.intra_op_threads = 1


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enumerations(name):
    for key, member in getattr(onnxruntime, name).__members__.items():
        assert getattr(lw, name)[key] == member.value


def test_config_entries_are_kept():
    options = lw.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    kept = lw.InferenceSession(TWO_OUTPUTS, options).get_session_options()
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(lw.OptionError, match="other"):
        kept.get_session_config_entry("other")


def test_other_providers_fall_back_to_the_cpu_with_a_warning():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider") as caught:
        session = lw.InferenceSession(TWO_OUTPUTS, providers=[("CUDAExecutionProvider", {})])
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="DmlExecutionProvider"):
        session.set_providers(["DmlExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == lw.get_available_providers() == ["CPUExecutionProvider"]
    assert lw.get_device() == "CPU"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s: s.run(["dawn"], FEEDS), 'no output "dawn". Did you mean "down"'),
        (lambda s: s.run("down", FEEDS), "list of output names"),
        (lambda s: s.run(s.get_outputs(), FEEDS), "no output"),
        (lambda s: s.run(None, {}), 'No feed was given for "x"'),
        (lambda s: s.run(None, {"x": np.zeros((3, 4))}), "float64"),
        (lambda s: s.run_async(), "InferenceSession.run_async"),
        (lambda s: s.set_providers("CPUExecutionProvider"), "must be a list"),
        (lambda s: lw.SessionOptions().register_custom_ops_library("x.so"), "standard operators"),
        (lambda s: lw.InferenceSession("missing.onnx"), "missing.onnx"),
        (lambda s: lw.InferenceSession(TWO_OUTPUTS, onnxruntime.SessionOptions()), "onnxruntime"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(lw.LoopwiseError, match=message):
        misuse(lw.InferenceSession(TWO_OUTPUTS))


@pytest.mark.parametrize(
    "setting",
    [{"enable_profiling": True}, {"optimized_model_filepath": "o"}, {"intra_op_num_threads": "2"}],
)
def test_settings_that_cannot_be_honoured_are_refused(setting):
    with pytest.raises(lw.LoopwiseError, match=next(iter(setting))):
        lw.InferenceSession(TWO_OUTPUTS, lw.SessionOptions(**setting))


def test_threads_share_a_session():
    session, inputs = lw.InferenceSession(TWO_OUTPUTS), [noise(n % 5 + 1, 4) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: session.run(["down"], {"x": x})[0], inputs))
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, -x)


@pytest.mark.filterwarnings("ignore::loopwise.ReferenceWarning")
def test_sequences_go_in_and_come_out_as_lists():
    model = parse(
        """g (seq(float[N]) items, float[N] x) => (seq(float[N]) more, int64 count, float[M] all) {
            y = Neg(x)  more = SequenceInsert(items, y)  count = SequenceLength(more)
            all = ConcatFromSequence <axis = 0> (more) }"""
    )
    ours, theirs = both(model)
    assert described(ours.get_inputs()) == described(theirs.get_inputs())
    assert [each.type for each in ours.get_outputs()] == [y.type for y in theirs.get_outputs()]
    for items in ([noise(2), noise(5)], [noise(1)]):
        feeds = {"items": items, "x": noise(3)}
        (more, *rest), (wanted, *others) = ours.run(None, feeds), theirs.run(None, feeds)
        assert type(more) is list and len(more) == len(items) + 1
        assert_close(dict(enumerate(more + rest)), dict(enumerate(wanted + others)))
    with pytest.raises(lw.FeedError, match="list of arrays"):
        ours.run(None, {"items": noise(2), "x": noise(3)})


def test_a_seed_makes_later_sessions_repeatable(monkeypatch):
    monkeypatch.setattr("loopwise.compat.session_options._seed", None)
    model = parse("g (float[3, 4] x) => (float[3, 4] y) { y = RandomNormalLike(x) }")

    def draws():
        session = lw.InferenceSession(model)
        return [session.run(None, FEEDS)[0].tolist() for _ in range(2)]

    assert draws() != draws()
    lw.set_seed(7)
    first = draws()
    assert first == draws() and first[0] != first[1]
    lw.set_seed(np.int64(8))
    assert first != draws()
    with pytest.raises(lw.OptionError, match="integer"):
        lw.set_seed("7")
