import copy
import json
import pickle
import random

import numpy as np
import pytest

import loopwise as lw
from loopwise.runtime import lockstep
from tests.runtime.test_stream import CELL, CONV
from tests.streaming.networks import Network
from tests.support import DATA, assert_close, needs_data, noise, parse, reference

VOICE = parse(
    """g (float[1, T, 3] x, float[4] who) => (float[1, T, 4] y, float[1, T, 3] sum) {
        a = MatMul(x, w)  b = Transpose <perm = [0, 2, 1]> (a)
        c = Conv <pads = [1, 3]> (b, u)  d = Transpose <perm = [0, 2, 1]> (c)
        y = Mul(d, who)  sum = CumSum(x, one)
    }""",
    w=noise(3, 4),
    u=noise(4, 4, 5),
    one=np.array(1),
)
LOOKUP = parse(
    """g (int64[T] x) => (float[T, 4] y) { a = Gather(table, x)  y = CumSum(a, zero) }""",
    table=noise(5, 4),
    zero=np.array(0),
)
LOOKUP_CELL = parse(
    """g (int64[1] x, float[1, 4] h) => (float[1, 4] y, float[1, 4] next) {
        a = Gather(table, x)  next = Add(a, h)  y = Tanh(next)
    }""",
    table=noise(5, 4),
)
BRANCHING = parse(
    """g (float[1, 3] x, float[1, 3] h) => (float[1, 3] y, float[1, 3] next) {
        total = ReduceSum <keepdims = 0> (x)  is_up = Greater(total, zero)
        next = If(is_up) <
            then_branch = up () => (float[1, 3] a) { p = MatMul(h, w)  q = Tanh(p)  a = Add(q, x) },
            else_branch = down () => (float[1, 3] b) { b = Sub(x, h) }>
        y = Loop(most, is_up, next) <
            body = halve (int64 i, bool go, float[1, 3] v) => (bool more, float[1, 3] u) {
                u = Mul(v, half)  top = ReduceMax <keepdims = 0> (u)  more = Greater(top, half)
            }>
    }""",
    w=noise(3, 3),
    zero=np.float32(0),
    half=np.float32(0.5),
    most=np.array(9),
)
NOISY = parse(
    """g (float[3] x, float[3] h) => (float[3] y, float[3] next) {
        r = RandomUniformLike(x)  next = Add(h, r)  y = Add(next, x)
    }"""
)


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    """Counts the members of each run. Small models would otherwise never be worth one."""
    sizes, run = [], lockstep.Lockstep.run

    def counted(self, rows, chunks):
        sizes.append(len(rows))
        return run(self, rows, chunks)

    monkeypatch.setattr(lockstep.Lockstep, "run", counted)
    monkeypatch.setattr(lockstep, "_fewest_worth_a_block", lambda code: 2 if code else np.inf)
    monkeypatch.setattr(lockstep, "_LONG_BLOCK", 0)
    return sizes


def outcome(call, *args):
    try:
        return call(*args)
    except lw.FeedError:
        return None


def compare_with_own_streams(stream, make_feeds, chunk, seed=0, keys=13, pushes=30):
    """Members start, pause, end and restart at random. `make_feeds(key, count, seed)`."""
    rng, batch, own = random.Random(seed), stream.batch(), {}
    for _ in range(pushes):
        counts = [chunk] if rng.random() < 0.5 else [0, 1, chunk, chunk + 1, 2 * chunk, 5 * chunk]
        counts = [n for n in counts if not n % chunk] if seed % 2 else counts
        present = (
            range(keys) if rng.random() < 0.6 else rng.sample(range(keys), rng.randrange(keys))
        )
        feeds = {key: make_feeds(key, rng.choice(counts), rng.randrange(999)) for key in present}
        results = batch.push(feeds)
        assert list(results) == list(feeds)
        for key, each in feeds.items():
            own[key] = own.get(key) or stream.fork()
            assert_close(results[key], own[key].push(each))
            for array in (*each.values(), *results[key].values()):
                if isinstance(array, np.ndarray):
                    array[...] = 77  # They are the caller's.
        for key in rng.sample(list(own), min(rng.choice((0, 0, 1, 2)), len(own))):
            actual, expected = outcome(batch.flush, key), outcome(own[key].flush)
            assert (actual is None) == (expected is None)
            if expected is not None:
                assert_close(actual, expected)
                del own[key]
        assert set(batch) == set(own)
    for key in batch:
        if (expected := outcome(own[key].flush)) is not None:
            assert_close(batch.flush(key), expected)


@pytest.mark.parametrize("seed", range(10))
def test_members_of_a_random_network_equal_streams_of_their_own(seed, blocks):
    model = Network(seed).model
    facts = {each.key: each.value for each in lw.to_streaming(model).metadata_props}
    chunk = int(facts["stream.chunk"]) * (1 + seed % 3)
    stream = lw.stream(model, chunk=chunk)
    compare_with_own_streams(stream, lambda _, n, s: {"x": noise(1, 2, n, seed=s)}, chunk, seed)
    assert max(blocks) >= lockstep.BLOCK


def test_members_give_the_offline_result(target, blocks):
    batch = lw.stream(CONV, chunk=8).batch()
    whole = {key: noise(1, 3, 90 + 7 * key, seed=key) for key in range(9)}
    parts = [batch.push({k: {"x": x[..., :70]} for k, x in whole.items()})]
    parts.append(batch.push({k: {"x": x[..., 70:]} for k, x in whole.items()}))
    for key, x in whole.items():
        y = np.concatenate([*(part[key]["y"] for part in parts), batch.flush(key)["y"]], 2)
        assert_close({"y": y}, reference(CONV, {"x": x}))
    assert max(blocks) >= lockstep.BLOCK
    assert len(batch) == 0


CASES = {
    "a batch of the model's own": (
        CONV,
        {"chunk": 4},
        lambda key, n, seed: {"x": noise(1 + key % 2, 3, n, seed=seed)},
    ),
    "a fixed window": (
        CONV,
        {"hop": 3, "time": {"x": 2}, "shapes": {"x": [1, 3, 10]}},
        lambda _, n, seed: {"x": noise(1, 3, n, seed=seed)},
    ),
    "an input with no time": (
        VOICE,
        {"chunk": 3},
        lambda _, n, seed: {"x": noise(1, n, 3, seed=seed), "who": noise(4, seed=seed + 1)},
    ),
    "feeds that are not dense arrays": (
        VOICE,
        {"chunk": 3},
        lambda _, n, seed: {"x": noise(3, n, 1, seed=seed).T, "who": [seed % 3, 2, 3, 4]},
    ),
    "checked indexes": (LOOKUP, {"chunk": 2}, lambda _, n, seed: {"x": (np.arange(n) + seed) % 5}),
    "steps, with a setting that changes": (
        CELL,
        {"state": {"h": "next"}},
        lambda _, n, seed: {"x": noise(n, 2, 3, seed=seed), "mode": 2 + (seed % 9 == 0)},
    ),
    "branches and loops that depend on data": (
        BRANCHING,
        {"state": {"h": "next"}},
        lambda _, n, seed: {"x": 3 * noise(n, 1, 3, seed=seed)},
    ),
    "seeded draws": (
        NOISY,
        {"state": {"h": "next"}, "seed": 5},
        lambda _, n, seed: {"x": noise(n, 3, seed=seed)},
    ),
}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", CASES)
def test_members_equal_streams_of_their_own(name, seed, blocks):
    model, options, make_feeds = CASES[name]
    chunk = options.get("chunk") or options.get("hop") or 1
    compare_with_own_streams(lw.stream(model, **options), make_feeds, chunk, seed)
    assert blocks


def test_members_with_a_long_past_run_one_by_one(blocks):
    model = parse(
        "g (float[1, 4, T] x) => (float[1, 4, T] y) "
        "{ y = Conv <pads = [900, 0], dilations = [900]> (x, w) }",
        w=noise(4, 4, 2),
    )
    stream = lw.stream(model, chunk=100)
    compare_with_own_streams(stream, lambda _, n, seed: {"x": noise(1, 4, n, seed=seed)}, 100)
    assert not blocks


def test_members_share_an_arena_that_no_fork_takes_along():
    batch = lw.stream(VOICE, chunk=2).batch()
    batch.push({key: {"x": noise(1, 2, 3), "who": noise(4)} for key in "ab"})
    streams = [batch._members[key].stream for key in "ab"] + [batch.fork("a")]
    first, second, forked = (each._native(each._now()).arena for each in streams)
    assert first is second and first is not forked


def test_several_steps_of_a_small_model_run_member_by_member(blocks, monkeypatch):
    monkeypatch.setattr(lockstep, "_LONG_BLOCK", np.inf)
    model, options, make_feeds = CASES["steps, with a setting that changes"]
    stream = lw.stream(model, **options)
    stream.batch().push({key: make_feeds(key, 5, 1) for key in range(9)})
    assert not blocks
    compare_with_own_streams(stream, make_feeds, 1)
    assert blocks


@pytest.mark.parametrize("name", ["an input with no time", "seeded draws"])
def test_the_code_for_a_batch_is_cached(name, blocks, tmp_path, monkeypatch):
    model, options, make_feeds = CASES[name]
    monkeypatch.setenv("LOOPWISE_CACHE", str(tmp_path / "cache"))
    for _ in ("cold", "warm"):
        blocks.clear()
        compare_with_own_streams(lw.stream(model, **options), make_feeds, 3, pushes=5)
        assert blocks
        monkeypatch.setattr("loopwise.pipeline.compile_batch", None)


def test_with_its_own_estimates_a_batch_uses_blocks_for_large_weights(monkeypatch):
    monkeypatch.undo()
    model = parse(
        "g (float[T, 512] x) => (float[T, 512] y) { a = MatMul(x, w)  y = CumSum(a, zero) }",
        w=noise(512, 512),
        zero=np.array(0),
    )
    batch = lw.stream(model, chunk=1).batch()
    for _ in range(2):
        results = batch.push({key: {"x": noise(1, 512)} for key in range(9)})
    assert results[0]["y"].base is results[7]["y"].base is not None
    assert results[8]["y"].base is None  # One member is too few for a block.


def test_members_without_a_seed_draw_apart():
    batch = lw.stream(NOISY, state={"h": "next"}).batch()
    for _ in range(3):
        results = batch.push({key: {"x": np.zeros((1, 3), np.float32)} for key in range(8)})
    assert len({each["y"].tobytes() for each in results.values()}) == 8


def test_integers_of_an_equal_type_with_another_name(blocks):
    model = parse("g (int64[T] x) => (int64[T] y) { y = CumSum(x, zero) }", zero=np.array(0))
    batch, feeds = lw.stream(model, chunk=2).batch(), {"x": np.ones(2, np.longlong)}
    sums = [batch.push(dict.fromkeys("abc", feeds))["c"]["y"].tolist() for _ in range(3)]
    assert sums == [[1, 2], [3, 4], [5, 6]] and blocks


def test_a_member_with_nan_harms_no_other(blocks):
    stream = lw.stream(CELL, state={"h": "next"}, constants={"mode": 1})
    batch, x = stream.batch(), noise(4, 1, 3)
    results = batch.push({key: {"x": x * (np.nan if key == 3 else 1)} for key in range(9)})
    assert np.isnan(results.pop(3)["y"]).all() and blocks
    for each in results.values():
        assert_close(each, stream.fork().push({"x": x}))


@pytest.mark.parametrize("fewest", [2, np.inf], ids=["in blocks", "one by one"])
@pytest.mark.parametrize("culprit", [0, 8, "new"])
@pytest.mark.parametrize("fault", ["index", "late index", "type"])
@pytest.mark.parametrize("options", [{"chunk": 2}, {"state": {"h": "next"}}], ids=str)
def test_a_push_that_fails_leaves_every_member_as_it_was(
    options, fault, culprit, fewest, monkeypatch
):
    monkeypatch.setattr(lockstep, "_fewest_worth_a_block", lambda _: fewest)
    stream = lw.stream(LOOKUP if "chunk" in options else LOOKUP_CELL, **options)
    shape, batch = (-1,) if "chunk" in options else (-1, 1), stream.batch()

    def pushes(count, keys=range(9)):
        return {key: {"x": (np.arange(count) + key).reshape(shape) % 5} for key in keys}

    own = {key: stream.fork() for key in range(9)}
    for key, feeds in pushes(7).items():
        own[key].push(feeds)
    batch.push(pushes(7))
    bad = {"index": [9, 0, 0, 0], "late index": [0, 0, 0, 0, 0, 0, 9, 0], "type": [0.5]}[fault]
    with pytest.raises(lw.FeedError, match=f"^In the stream {culprit!r}: "):
        batch.push(pushes(6, range(11)) | {culprit: {"x": np.reshape(bad, shape)}})
    assert list(batch) == list(own)
    for key, results in batch.push(pushes(4)).items():
        assert_close(results, own[key].push(pushes(4)[key]))
        assert_close(batch.flush(key), own[key].flush())


def test_a_member_stops_at_the_longest_input(blocks):
    model = parse(
        """g (float[T, 2] x) => (float[T, 2] y) {
            length = Shape <end = 1> (x)  rows = Slice(table, zero, length)  y = Add(x, rows)
        }""",
        table=noise(20, 2),
        zero=np.array([0]),
    )
    batch, pushes = lw.stream(model, chunk=4).batch(), {key: {"x": noise(4, 2)} for key in "abc"}
    y = np.concatenate([batch.push(pushes)["b"]["y"] for _ in range(5)])
    with pytest.raises(lw.FeedError, match="at most 20"):
        batch.push(pushes)
    assert_close({"y": y}, reference(model, {"x": np.tile(noise(4, 2), (5, 1))}))
    assert blocks


def test_members_can_be_forked_dropped_and_not_pickled_together():
    stream = lw.stream(CONV, chunk=4)
    stream.push({"x": noise(1, 3, 9)})  # A batch starts empty all the same.
    batch, head, tail = stream.batch(), {"x": noise(1, 3, 70)}, {"x": noise(1, 3, 9)}
    stream.reset()
    assert_close(batch.push(dict.fromkeys("abc", head))["a"], stream.push(head))
    twin, expected = pickle.loads(pickle.dumps(batch.fork("a"))), stream.push(tail)
    assert_close(twin.push(tail), expected)
    batch.reset("b")
    assert "b" not in batch and batch.flush("b")["y"].shape == (1, 4, 0)
    assert_close(batch.push({"a": tail})["a"], expected)
    assert batch.push({}) == {}
    for duplicate in (pickle.dumps, copy.copy):
        with pytest.raises(lw.LoopwiseError, match="fork"):
            duplicate(batch)


@pytest.mark.parametrize(
    ("pushes", "message"),
    [
        ([{"x": noise(1, 3, 4)}], "by key, not a list"),
        ({"x": noise(1, 3, 4)}, "'x': The feeds must be a dictionary"),
        ({"a": noise(1, 3, 4)}, "'a': The feeds must be a dictionary"),
        ({"a": {"x": noise(2, 3, 4)}}, "first push"),
        ({"a": {"x": noise(1, 3, 4), "z": 1}}, "no input"),
        ({"a": {"x": noise(1, 3, 4).astype(float)}}, "float64"),
    ],
)
def test_bad_feeds_are_explained(pushes, message):
    batch = lw.stream(CONV, chunk=4).batch()
    batch.push({"a": {"x": noise(1, 3, 80)}})
    with pytest.raises(lw.FeedError, match=message):
        batch.push(pushes)


@needs_data
@pytest.mark.parametrize("name", ["dtln_2", "silero_vad", "lstm"])
def test_published_models(name, blocks):
    if name == "lstm":
        stream, chunk = lw.stream(DATA / "streams/lstm.onnx", chunk=16), 16
        shapes = {"x": (1, None, 80)}
    else:
        facts = json.loads((DATA / "models/models.json").read_text())[name]
        stream, chunk = lw.stream(DATA / f"models/{name}.onnx", **facts), 1
        shapes = {x: (None, *s) for x, s in facts["shapes"].items() if x not in facts["state"]}

    def make_feeds(_, count, seed):
        return {x: noise(*(n or count for n in s), seed=seed) / 8 for x, s in shapes.items()}

    compare_with_own_streams(stream, make_feeds, chunk, pushes=12)
    assert max(blocks) >= lockstep.BLOCK
