import copy
import pickle
import pickletools

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.api.pickles import VERSION, restore
from loopwise.targets.native import runnable_targets
from tests.api.stored import FOLDER, STORED
from tests.jit.test_cache import STAGED, WINDOW, X, dense, with_positives
from tests.runtime.test_stream import CELL, CONV, even, pushed
from tests.streaming.driver import Streamed, run
from tests.streaming.networks import Network
from tests.support import assert_close, noise, parse, reference

SPEAKER = parse(
    """g (float[1, 2, T] x, float[1, 2, 1] speaker) => (float[1, 2, T] y) {
        a = Conv <pads = [4, 2]> (x, w)  y = Add(a, speaker) }""",
    w=(np.arange(28, dtype=np.float32).reshape(2, 2, 7) % 5 - 2) / 4,
)
RANDOM = parse(
    "g (float[2] x, float[2] h) => (float[2] y, float[2] n) "
    "{ r = RandomNormalLike(x)  y = Add(r, h)  n = Neg(y) }"
)


@pytest.fixture
def moved(monkeypatch):
    """Pickles, and unpickles for the narrowest instruction set."""

    def move(item):
        data = pickle.dumps(item)
        with monkeypatch.context() as patch:
            patch.setenv("LOOPWISE_TARGET", [*runnable_targets()][-1])
            return pickle.loads(data)

    return move


def record_of(item):
    return item.__reduce__()[1][0]


def test_a_model_takes_its_source_and_options_along(tmp_path, moved):
    path = tmp_path / "model.onnx"
    onnx.save(dense(rows="N"), path, save_as_external_data=True, size_threshold=0)
    compiled = lw.compile(path, shapes={"x": [np.int64(3), None]}, skip="fuse", threads=1)
    for file in tmp_path.iterdir():
        file.unlink()
    twin = moved(moved(compiled))
    assert twin.inputs == compiled.inputs
    assert_close(twin.run(X), reference(dense(), X))


def test_staged_and_built_models(moved):
    feeds, build = with_positives(5), lw.Builder()
    assert_close(moved(lw.compile(STAGED)).run(feeds), reference(STAGED, feeds))
    x, h = build.input("x", ["T", 4]), build.forward("h", ["T", 4])
    build.define(h, x + build.past(h))
    assert_close(moved(lw.compile(build.build(y=h))).run(X), {"y": X["x"].cumsum(0)})


@pytest.mark.filterwarnings("ignore::loopwise.ReferenceWarning")
def test_seeded_draws_go_on_where_they_were(moved):
    mixed = parse(
        "g (float[2] x, string[1] s) => (float[2] y, string[1] t) "
        "{ y = RandomNormalLike(x)  t = Identity(s) }"
    )
    for model, more in ((RANDOM, {"h": noise(2)}), (mixed, {"s": np.array(["a"])})):
        compiled, feeds = lw.compile(model, seed=3), {"x": noise(2), **more}
        compiled.run(feeds)
        assert_close(moved(compiled).run(feeds), compiled.run(feeds))


@pytest.mark.parametrize(
    ("model", "keywords", "feeds"),
    [
        (CONV, {"chunk": 4}, {"x": noise(2, 3, 27)}),
        (SPEAKER, {"chunk": 3}, {"x": noise(1, 2, 7), "speaker": noise(1, 2, 1)}),
        (WINDOW, {"time": {"x": 1}, "hop": 3}, {"x": noise(1, 7)}),
        (CELL, {"state": {"h": "next"}}, {"x": noise(1, 2, 3), "mode": np.array(2)}),
        (RANDOM, {"state": {"h": "n"}, "seed": 1}, {"x": noise(1, 2)}),
    ],
)
def test_a_stream_goes_on_from_any_point(model, keywords, feeds, moved):
    stream = lw.stream(model, **keywords)
    for turn in range(5):
        if turn in (0, 1, 4):
            twin = moved(stream)
            assert_close(twin.fork().flush(), stream.fork().flush())
        assert_close(twin.push(feeds), stream.push(feeds))
    assert_close(twin.flush(), stream.flush())
    opcodes = pickletools.genops(pickle.dumps(stream, 2))
    names = {name for opcode, name, _ in opcodes if opcode.name == "GLOBAL"}
    assert {name for name in names if "loopwise" in name} == {"loopwise.api.pickles restore"}


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_in_mid_flow(seed, moved):
    model, stream = Streamed(Network(seed).model), lw.stream(Network(seed).model)
    length = next(n for n in range(150, 900) if model.chunks.lengths.accepts(n))
    x, axis = model.feeds(length)["x"], model.chunks.outputs["y"].axis
    first = stream.push({"x": x[:, :, :101]})["y"]
    rest = pushed(moved(stream), {"x": x[:, :, 101:]}, {"x": 2}, {"y": axis}, even(9))["y"]
    assert_close({"y": np.concatenate([first, rest], axis)}, run(model.offline, {"x": x}))


def test_a_session_keeps_its_settings(moved):
    options = lw.SessionOptions(graph_optimization_level=lw.GraphOptimizationLevel.ORT_DISABLE_ALL)
    options.add_free_dimension_override_by_name("N", 3)
    twin = moved(lw.InferenceSession(dense(rows="N"), options))
    assert repr(twin.get_session_options()) == repr(options)
    assert twin.get_inputs()[0].shape == [3, 4]
    assert_close({"y": twin.run(None, X)[0]}, reference(dense(), X))


def test_copies_of_a_stream_are_forks():
    stream, feeds = lw.stream(CONV, chunk=4), {"x": noise(1, 3, 50)}
    stream.push(feeds)
    results = [each.push(feeds) for each in (copy.copy(stream), copy.deepcopy(stream), stream)]
    assert_close(results[0], results[2]), assert_close(results[1], results[2])


def test_a_pass_that_is_gone_needs_no_skipping():
    record = record_of(lw.compile(dense(), skip="fuse"))
    record["options"]["skip"].append("retired")
    assert_close(restore(record).run(X), reference(dense(), X))


def stored_record(name, version):
    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            return dict if name == "restore" else super().find_class(module, name)

    with (FOLDER / f"{name}.{version}.pickle").open("rb") as file:
        return Reader(file).load()


def test_what_does_not_fit_is_refused():
    stream = lw.stream(CONV, chunk=4)
    stream.push({"x": noise(1, 3, 61)})

    def changed(record, **changes):
        record["state"]["running"] |= changes
        return record

    states = record_of(stream)["state"]["running"]["states"]
    old = stored_record("convolutions", 1)["state"]["running"]["states"]
    other_meaning = [*old[:2], *(-state for state in old[2:])]
    steps = lw.stream(CELL, state={"h": "next"})
    steps.push({"x": noise(1, 1, 3), "mode": 1})
    wider = record_of(steps)
    wider["state"]["states"]["h"] = noise(1, 5)
    for record, message in [
        (record_of(stream) | {"version": VERSION + 1}, f"version {VERSION + 1}"),
        (record_of(stream) | {"kind": "teapot"}, "damaged"),
        (changed(record_of(stream), states=states[:-1]), "does not fit"),
        (changed(record_of(stream), states=[*states[:-1], states[-1][..., 1:]]), "does not fit"),
        (changed(record_of(stream), staged={"x": noise(1, 3, 4)}), "does not fit"),
        (changed(stored_record("convolutions", 1), states=other_meaning), "go on differently"),
        (wider, r'"h" was float32\[1, 5\]'),
    ]:
        with pytest.raises(lw.LoopwiseError, match=message):
            restore(record)


def expected_results(case):
    """By ONNX Runtime, for the whole input."""
    if "hop" in case.keywords:
        windows = (case.frames(n, n + 12) for n in range(0, case.x.shape[2] - 11, 3))
        return np.concatenate([reference(case.model, {"x": x})["y"] for x in windows])
    if "state" in case.keywords:
        steps = [{"next": np.zeros((0 if "capacity" in case.keywords else 1, 4), np.float32)}]
        for x in case.x:
            steps.append(reference(case.model, {"x": x, "h": steps[-1]["next"]}))
        return np.stack([step["y"] for step in steps[1:]])
    return reference(case.model, {"x": case.x})["y"]


@pytest.mark.parametrize(
    ("name", "version"),
    [(name, each) for name, case in STORED.items() for each in range(case.since, VERSION + 1)],
)
def test_a_stored_stream_goes_on_exactly(name, version, moved):
    case, axis = STORED[name], STORED[name].out_axis
    given = lw.stream(case.model, **case.keywords).push({"x": case.frames(0, case.pushed)})["y"]
    stream = pickle.loads((FOLDER / f"{name}.{version}.pickle").read_bytes())
    more = stream.push({"x": case.frames(case.pushed, case.pushed + 9)})["y"]
    rest, axes = {"x": case.frames(case.pushed + 9)}, ({"x": case.axis}, {"y": axis})
    for each in (moved(stream), stream):
        joined = np.concatenate([given, more, pushed(each, rest, *axes, even(5))["y"]], axis)
        assert_close({"y": joined}, {"y": expected_results(case)})
        assert_close(pushed(each, {"x": case.x}, *axes, even(5)), {"y": expected_results(case)})


def test_another_release_does_not_repeat_the_analysis(monkeypatch):
    stream, feeds = lw.stream(CONV, chunk=4, cache=False), {"x": noise(1, 3, 61)}
    stream.push(feeds)
    record = record_of(stream)
    record["state"]["running"]["analysis"]["analyst"] = "another"
    monkeypatch.delattr("loopwise.jit.chunk_compiler.to_chunks")
    twin = restore(record)
    assert_close(twin.push(feeds), stream.push(feeds))
    assert_close(twin.flush(), stream.flush())


def test_weights_are_stored_once():
    weights = noise(64, 64, 5)
    model = parse("g (float[1, 64, T] x) => (float[1, 64, ?] y) { y = Conv(x, w) }", w=weights)
    stream = lw.stream(model, chunk=4)
    stream.push({"x": noise(1, 64, 9)})
    assert len(pickle.dumps(stream)) < 1.25 * weights.nbytes


def test_version_1_keeps_inputs_without_time():
    """It holds SPEAKER, with a chunk of 4, after the first 10 frames."""
    stream = pickle.loads((FOLDER / "speaker.1.pickle").read_bytes())
    x, speaker = np.sin(np.arange(60, dtype=np.float32)).reshape(1, 2, 30), np.float32([[[1], [2]]])
    rest = pushed(stream, {"x": x[..., 10:], "speaker": speaker}, {"x": 2}, {"y": 2}, even(7))
    assert_close(rest, {"y": reference(SPEAKER, {"x": x, "speaker": speaker})["y"][..., 6:]})
