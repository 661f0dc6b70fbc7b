import json
import random
import sys

import numpy as np
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed, run
from tests.streaming.networks import Network
from tests.support import DATA, assert_close, needs_data, noise, parse, reference, reference_session

CONV = parse(
    """g (float[B, 3, T] x) => (float[B, 4, T] y) {
        a = Conv <pads = [40, 0], dilations = [20]> (x, u)
        b = Relu(a)
        y = Conv <pads = [2, 2]> (b, v)
    }""",
    u=noise(8, 3, 3),
    v=noise(4, 8, 5),
)
CELL = parse(
    """g (float[B, 3] x, float[N, 4] h, int64 mode) => (float[B, 4] y, float[N, 4] next) {
        a = MatMul(x, w)  b = MatMul(h, u)  c = Add(a, b)  next = Tanh(c)
        k = Cast <to = 1> (mode)  y = Mul(next, k)
    }""",
    w=noise(3, 4),
    u=noise(4, 4) / 2,
)


def pushed(stream, feeds, axes, out_axes, sizes):
    """Everything that the stream gives when `feeds` are cut into pieces of `sizes`."""
    length, start, parts = next(feeds[name].shape[axis] for name, axis in axes.items()), 0, []
    while start < length:
        places = range(start, start := min(start + next(sizes), length))
        parts.append(stream.push(feeds | {x: feeds[x].take(places, at) for x, at in axes.items()}))
    parts.append(stream.flush())
    return {
        name: np.concatenate([part[name] for part in parts], at) for name, at in out_axes.items()
    }


def ragged(chunk, seed=0):
    rng = random.Random(seed)
    return iter(lambda: rng.choice((0, 1, chunk - 1, chunk, chunk, chunk, 3 * chunk + 1)), None)


def even(chunk):
    return iter(lambda: chunk, None)


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_any_cut_of_any_length_gives_the_offline_result(chunk, target):
    stream = lw.stream(CONV, chunk=chunk)
    for length, batch in ((1, 1), (2, 1), (chunk, 1), (5 * chunk, 2), (333, 1)):
        feeds = {"x": noise(batch, 3, length)}
        for sizes in (ragged(chunk), even(chunk), even(1000)):
            assert_close(pushed(stream, feeds, {"x": 2}, {"y": 2}, sizes), reference(CONV, feeds))


def test_frames_come_with_the_first_chunk_that_determines_them():
    stream = lw.stream(CONV, chunk=4)
    counts = [stream.push({"x": noise(1, 3, count)})["y"].shape[2] for count in (0, 3, 1, 4, 9)]
    assert counts == [0, 0, 2, 4, 8]
    assert stream.flush()["y"].shape == (1, 4, 3)
    assert stream.flush()["y"].shape == (1, 4, 0)


def test_a_fork_goes_its_own_way_and_reset_forgets():
    stream, head = lw.stream(CONV, chunk=8), noise(1, 3, 75)
    first = stream.push({"x": head})["y"]
    for seed, each in enumerate([stream.fork(), stream.fork(), stream]):
        tail = noise(1, 3, 50, seed=seed)
        rest = pushed(each, {"x": tail}, {"x": 2}, {"y": 2}, even(5))["y"]
        whole = {"x": np.concatenate([head, tail], 2)}
        assert_close({"y": np.concatenate([first, rest], 2)}, reference(CONV, whole))
    stream.push({"x": noise(1, 3, 99)})
    stream.reset()
    np.testing.assert_array_equal(stream.push({"x": head})["y"], first)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": noise(2, 3, 8)}, "first push"),
        ({"x": noise(1, 2, 8)}, "Axis 1"),
        ({"z": noise(1, 3, 8)}, "no input"),
        ({"x": noise(1, 3, 8).astype(float)}, "float64"),
    ],
)
def test_a_rejected_push_leaves_the_stream_as_it_was(bad, message):
    stream = lw.stream(CONV, chunk=8)
    stream.push({"x": noise(1, 3, 80)})
    twin = stream.fork()
    with pytest.raises(lw.FeedError, match=message):
        stream.push(bad)
    feeds = {"x": noise(1, 3, 24)}
    np.testing.assert_array_equal(stream.push(feeds)["y"], twin.push(feeds)["y"])


def test_a_push_of_any_size_is_one_native_call():
    stream, calls = lw.stream(CONV, chunk=4), []
    stream.push({"x": noise(1, 3, 1)})
    for frames in (0, 1, 3, 4, 4, 7, 100):
        feeds = {"x": noise(1, 3, frames)}
        sys.setprofile(lambda _, event, function: calls.append(event))
        stream.push(feeds)
        sys.setprofile(None)
    # For each push: `push` itself, the native call, and the end of profiling.
    assert calls == ["call", "c_call", "c_return", "return", "c_call"] * 7


@pytest.mark.parametrize("count", [4, 6, 13])
def test_a_push_with_a_bad_index_is_undone(count):
    model = parse(
        """g (int64[1, T] ids) => (float[1, 2, T] y) {
            e = Gather(table, ids)  t = Transpose <perm = [0, 2, 1]> (e)
            y = Conv <pads = [3, 0]> (t, w)
        }""",
        table=noise(5, 3),
        w=noise(2, 3, 4),
    )
    ids = np.arange(40).reshape(1, 40) % 5
    stream = lw.stream(model, chunk=4)
    first = stream.push({"ids": ids[:, :16]})["y"]
    bad = np.ones((1, count), np.int64)
    bad[0, count // 4 * 4 - 1] = 5
    with pytest.raises(lw.FeedError, match="out of range"):
        stream.push({"ids": bad})
    rest = pushed(stream, {"ids": ids[:, 16:]}, {"ids": 1}, {"y": 2}, even(4))["y"]
    assert_close({"y": np.concatenate([first, rest], 2)}, reference(model, {"ids": ids}))


def test_flush_reuses_inputs_without_time():
    model = parse(
        """g (float[1, 2, T] x, float[1, 2, 1] speaker) => (float[1, 2, T] y) {
            a = Conv <pads = [0, 6]> (x, w)  y = Add(a, speaker) }""",
        w=noise(2, 2, 7),
    )
    feeds = {"x": noise(1, 2, 30), "speaker": noise(1, 2, 1)}
    results = pushed(lw.stream(model, chunk=5), feeds, {"x": 2}, {"y": 2}, even(5))
    assert_close(results, reference(model, feeds))


def test_flush_refuses_a_length_that_is_not_exact():
    model = parse(
        """g (float[1, 1, T] x) => (float[1, 1, U] y) {
            y = Conv <auto_pad = "SAME_UPPER", strides = [2]> (x, w) }""",
        w=noise(1, 1, 5),
    )
    stream, x = lw.stream(model, chunk=4), noise(1, 1, 12)
    first = stream.push({"x": x[..., :11]})["y"]
    with pytest.raises(lw.FeedError, match="after 11 frames"):
        stream.flush()
    rest = pushed(stream, {"x": x[..., 11:]}, {"x": 2}, {"y": 2}, even(1))["y"]
    assert_close({"y": np.concatenate([first, rest], 2)}, reference(model, {"x": x}))


def test_a_model_that_cannot_stream_is_refused_before_any_push():
    model = parse("g (float[B, T] x) => (float[B, T] y) { m = ReduceMean(x) y = Sub(x, m) }")
    with pytest.raises(lw.StreamError, match="ReduceMean"):
        lw.stream(model, time={"x": 1})


def test_an_open_size_that_cannot_be_one_waits_for_the_first_push():
    model = parse("g (float[T, F] x) => (float[T, 2] y) { y = MatMul(x, w) }", w=noise(5, 2))
    feeds = {"x": noise(9, 5)}
    results = pushed(lw.stream(model, time={"x": 0}, chunk=2), feeds, {"x": 0}, {"y": 0}, even(3))
    assert_close(results, reference(model, feeds))


def test_the_count_of_chunks_lasts_past_32_bits():
    stream, x = lw.stream(CONV, chunk=8), noise(1, 3, 400)
    first = stream.push({"x": x[..., :80]})["y"]
    stream._now().native._controls[0] += 10 << 32  # Whole periods of every sliding buffer.
    rest = stream.push({"x": x[..., 80:]})["y"]
    expected = reference(CONV, {"x": x})["y"][..., :-2]
    assert_close({"y": np.concatenate([first, rest], 2)}, {"y": expected})


def test_denormals_are_flushed_inside_a_call_only():
    model = parse("g (float[T] x) => (float[T] y) { y = Mul(x, k) }", k=np.float32(0.5))
    tiny = np.float32([1e-38])
    assert lw.stream(model).push({"x": tiny})["y"][0] == 0
    assert (tiny * np.float32(0.5))[0] > 0


@pytest.mark.parametrize("seed", range(20))
def test_random_networks(seed):
    model = Streamed(Network(seed).model)
    chunk = model.chunks.chunk * (1 + seed % 3)
    stream = lw.stream(Network(seed).model, chunk=chunk)
    lengths = [n for n in range(40, 900) if model.chunks.lengths.accepts(n)]
    for length in (lengths[0], lengths[1], lengths[-1]):
        feeds, out_axes = model.feeds(length), {"y": model.chunks.outputs["y"].axis}
        results = pushed(stream, feeds, {"x": 2}, out_axes, ragged(chunk, seed))
        assert_close(results, run(model.offline, feeds))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("mode", [np.array(2), 2, np.full(20, 2)])
def test_a_one_step_model_takes_any_number_of_steps(batch, mode):
    x, h, expected = noise(20, batch, 3), np.zeros((batch, 4), np.float32), []
    for step in x:
        results = reference(CELL, {"x": step, "h": h, "mode": np.array(2)})
        h = results["next"]
        expected.append(results["y"])
    stream, axes = (
        lw.stream(CELL, state={"h": "next"}),
        {"x": 0, **({"mode": 0} if np.ndim(mode) else {})},
    )
    for sizes in (even(1), ragged(3), even(20)):
        results = pushed(stream, {"x": x, "mode": mode}, axes, {"y": 0}, sizes)
        assert_close(results, {"y": np.stack(expected)})


def test_a_one_step_stream_forks_and_rejects():
    stream, feeds = (
        lw.stream(CELL, state={"h": "next"}, constants={"mode": 1}),
        {"x": noise(4, 1, 3)},
    )
    first = stream.push(feeds)["y"]
    twin = stream.fork()
    for bad, message in ((noise(1, 3), "axis of steps"), (noise(4, 2, 3), "first push")):
        with pytest.raises(lw.FeedError, match=message):
            stream.push({"x": bad})
    second = stream.push(feeds)["y"]
    assert not np.allclose(first, second)
    np.testing.assert_array_equal(twin.push(feeds)["y"], second)


def test_single_steps_stay_native_among_all_other_pushes(monkeypatch):
    rng, state, mode = random.Random(0), np.zeros((1, 4), np.float32), np.array(2)
    stream, session = lw.stream(CELL, state={"h": "next"}), reference_session(CELL)
    for turn in range(200):
        event = rng.randrange(24)
        mode = np.array(5 - mode) if event == 0 else mode
        if event == 1:
            stream, old = stream.fork(), stream
            old.push({"x": noise(1, 1, 3), "mode": mode})
        if event == 2:
            assert stream.flush()["y"].shape == (0, 1, 4)
            state = np.zeros_like(state)
        x, expected = noise({3: 0, 4: 5}.get(event, 1), 1, 3, seed=turn), []
        for step in x:
            y, state = session.run(None, {"x": step, "h": state, "mode": mode})
            expected.append(y)
        results = stream.push({"x": x.tolist() if event == 5 else x, "mode": mode})
        assert_close(results, {"y": np.float32(expected).reshape(-1, 1, 4)})
    feeds = {"x": noise(1, 1, 3), "mode": mode}
    stream.push(feeds), stream.push(feeds)
    monkeypatch.delattr(type(stream), "_push_checked")
    assert list(stream.push(feeds)) == ["y"]


def test_a_step_with_a_bad_index_is_undone():
    model = parse(
        """g (int64[1] id, float[1] a, float[1] b) => (float[1] y, float[1] c, float[1] d) {
            c = Add(a, one)  e = Gather(table, id)  d = Add(b, e)  y = Mul(c, d) }""",
        one=np.float32(1),
        table=np.float32([1, 2]),
    )
    stream = lw.stream(model, state={"a": "c", "b": "d"})
    for step in range(1, 7):
        assert stream.push({"id": np.array([[1]])})["y"] == 2 * step * step
        with pytest.raises(lw.FeedError, match="out of range"):
            stream.push({"id": np.array([[2]])})


def test_one_output_may_feed_two_states():
    model = parse(
        """g (float[1] x, float[1] a, float[1] b) => (float[1] y, float[1] n) {
            y = Sum(x, a, b)  n = Identity(y) }"""
    )
    stream = lw.stream(model, state={"a": "n", "b": "n"})
    assert [stream.push({"x": np.float32([[1]])})["y"].item() for _ in range(4)] == [1, 3, 7, 15]


def published(streamable):
    path = DATA / "streams/streams.json"
    listed = json.loads(path.read_text()) if path.exists() else {}
    return [pytest.param(n, f, id=n) for n, f in listed.items() if f["streamable"] == streamable]


@needs_data
@pytest.mark.parametrize(("name", "facts"), published(True))
def test_published_offline_models(name, facts):
    path, chunk, multiple = DATA / f"streams/{name}.onnx", facts["chunk"], facts["multiple"]
    axes = {"x": facts["inputs"]["x"].index("T")}
    stream = lw.stream(path, time=axes, chunk=chunk)
    for chunks, sizes in ((1, even(1)), (7, ragged(chunk)), (45, even(chunk))):
        length = facts["minimum"] + chunks * (chunk + 1) // multiple * multiple
        feeds = {"x": noise(*(length if n == "T" else n for n in facts["inputs"]["x"]))}
        assert_close(pushed(stream, feeds, axes, facts["outputs"], sizes), reference(path, feeds))


@needs_data
@pytest.mark.parametrize(("name", "facts"), published(False))
def test_published_models_that_need_their_end(name, facts):
    with pytest.raises(lw.StreamError):
        lw.stream(DATA / f"streams/{name}.onnx", chunk=facts["chunk"])


@needs_data
def test_a_published_window_slides():
    path, x = DATA / "models/oww_embedding.onnx", noise(1, 125, 32, 1)
    stream = lw.stream(path, time={"input_1": 1}, hop=8)
    windows = np.concatenate([x[:, start : start + 76] for start in range(0, 50, 8)])
    results = pushed(stream, {"input_1": x}, {"input_1": 1}, {"conv2d_19": 0}, ragged(8))
    assert_close(results, reference(path, {"input_1": windows}))


@needs_data
@pytest.mark.parametrize("name", ["silero_vad", "dtln_2", "gtcrn"])
def test_published_one_step_models(name):
    facts, path = (
        json.loads((DATA / "models/models.json").read_text())[name],
        DATA / f"models/{name}.onnx",
    )
    (signal, shape), *_ = facts["shapes"].items()
    fixed = {key: np.array(value) for key, value in facts["constants"].items()}
    x, state = (
        noise(12, *shape) / 10,
        {key: np.zeros(facts["shapes"][key], np.float32) for key in facts["state"]},
    )
    stream, compiled, steps = lw.stream(path, state=facts["state"]), lw.compile(path), []
    for step in x:
        steps.append(compiled.run({signal: step, **state, **fixed}))
        state = {key: steps[-1][feeder] for key, feeder in facts["state"].items()}
    (output,) = stream.output_names
    results = pushed(stream, {signal: x, **fixed}, {signal: 0}, {output: 0}, iter([1, 1, 10]))
    assert_close(results, {output: np.stack([step[output] for step in steps])})


@pytest.mark.parametrize("use", ["k = Cast <to = 1> (n)", "k = Slice(table, at, end)"])
def test_an_integer_that_changes_with_every_push_stops_costing_compiles(use, compiles):
    model = parse(
        f"""g (float[1, 2] x, float[1, 2] h, int64 n) => (float[1, 2] y, float[1, 2] next)
            <int64[1] one = {{1}}> {{
            at = Reshape(n, one)  end = Add(at, one)  {use}
            next = Add(x, h)  y = Mul(next, k) }}""",
        table=noise(20, 2),
    )
    stream, h = lw.stream(model, state={"h": "next"}), np.zeros((1, 2), np.float32)
    for n in range(12):
        if n == 5:
            assert compiles() <= 4
        x = noise(1, 2, seed=n)
        expected = reference(model, {"x": x, "h": h, "n": np.array(n)})
        h = expected["next"]
        assert_close(stream.push({"x": x[None], "n": n}), {"y": expected["y"][None]})
    assert compiles() == 0


def test_an_old_softmax_streams_over_empty_steps():
    model = parse(
        """g (float[2, 0, 3] x, float[2, 0, 3] h) => (float[2, 0, 3] y, float[2, 0, 3] next) {
            next = Add(x, h)  y = LogSoftmax <axis = 1> (next) }""",
        12,
    )
    stream = lw.stream(model, state={"h": "next"})
    assert stream.push({"x": noise(4, 2, 0, 3)})["y"].shape == (4, 2, 0, 3)
