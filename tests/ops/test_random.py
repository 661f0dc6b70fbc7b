from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopwise as lw
from tests.support import parse

N = 40_000
UNIFORM = parse("g (float[N] x) => (float[N] y) { y = RandomUniformLike(x) }")
X = {"x": np.zeros(64, np.float32)}


def drawn(nodes, inputs="", **feeds):
    model = parse(f"g ({inputs}) => (y) {{ {nodes} }}")
    return lw.compile(model, seed=1).run(feeds)["y"]


def is_distinct(array):
    return len(np.unique(array)) == array.size


@pytest.mark.parametrize(("code", "dtype"), [(1, "float32"), (10, "float16"), (11, "float64")])
def test_uniform_and_normal(code, dtype):
    y = drawn(f"y = RandomUniform<shape=[{N}], low=2.0, high=4.0, dtype={code}>()")
    assert y.dtype == dtype and y.min() >= 2 and y.max() < 4
    assert np.abs(np.sort(y) - np.linspace(2, 4, N)).max() < 0.025
    z = drawn(f"y = RandomNormal<shape=[200, 200], mean=1.0, scale=3.0, dtype={code}>()")
    z = (z.astype(float) - 1) / 3
    np.testing.assert_allclose([(z**k).mean() for k in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.15)
    assert max(abs((z[1:] * z[:-1]).mean()), abs((z[:, 1:] * z[:, :-1]).mean())) < 0.02


def test_bernoulli_and_multinomial():
    p = np.float32([0, 0.2, 0.8, 1, 0])
    y = drawn("y = Bernoulli<dtype=9>(p)", "float[N, 5] p", p=np.tile(p, (N, 1)))
    np.testing.assert_allclose(y.mean(0), p, atol=0.01)
    assert y[:, 3].all() and not y[:, 0].any()
    with np.errstate(divide="ignore"):
        logits = np.log([p, np.roll(p, 1)]) + 200
    y = drawn(f"y = Multinomial<sample_size={N}>(x)", "float[2, 5] x", x=logits)
    shares = np.array([np.bincount(row, minlength=5) / N for row in y])
    np.testing.assert_allclose(shares, [p / 2, np.roll(p, 1) / 2], atol=0.01)
    assert y.dtype == np.int32 and not shares[np.isinf(logits)].any()


def test_dropout():
    text = "g (float[N] x, float r, bool t) => (y, m) { y, m = Dropout(x, r, t) }"
    model, x = lw.compile(parse(text), seed=0), np.arange(N, dtype=np.float32)
    y, mask = model.run({"x": x, "r": 0.75, "t": True}).values()
    np.testing.assert_array_equal(y, x * mask * 4)
    assert abs(mask.mean() - 0.25) < 0.01
    np.testing.assert_array_equal(model.run({"x": x, "r": 0.75, "t": False})["y"], x)
    with pytest.raises(lw.FeedError, match="ratio"):
        model.run({"x": x, "r": 1.0, "t": True})


def test_a_seed_fixes_the_sequence_of_calls():
    def calls(model=UNIFORM, **options):
        compiled = lw.compile(model, **options)
        assert [each.name for each in compiled.inputs] == ["x"]
        return np.array([compiled.run(X)["y"] for _ in range(3)])

    first = calls(seed=5)
    np.testing.assert_array_equal(first, calls(seed=5, skip="all"))
    assert is_distinct(np.array([first, calls(seed=6), calls(), calls()])[..., :8])
    own = parse("g (float[N] x) => (y) { y = RandomUniformLike<seed=3.0>(x) }")
    np.testing.assert_array_equal(calls(own), calls(own))
    assert is_distinct(calls(own))


def test_threads_draw_differently():
    model = lw.compile(UNIFORM, seed=0)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: model.run(X)["y"].tobytes(), range(200)))) == 200


def test_every_iteration_of_nested_bodies_draws_anew():
    nodes = """y = Scan<num_scan_inputs=1, body=s (float[4] f) => (o) {
        o = Loop(n, "") <body=l (int64 i, bool c) => (bool d, r) {
            d = Identity(c)
            r = If(b) <then_branch=t () => (u) { u = RandomUniformLike<dtype=11>(f) },
                       else_branch=e () => (v) { v = RandomNormal<shape=[4], dtype=11>() }>
        }>
    }>(x)"""
    for flag in (True, False):
        x = np.zeros((6, 4), np.float32)
        y = drawn(nodes, "float[T, 4] x, int64 n, bool b", x=x, n=5, b=flag)
        assert y.shape == (6, 5, 4) and is_distinct(y)


def test_a_seeded_stream_draws_alike_however_it_is_pushed():
    text = """g (float[3] x, float[3] h) => (float[3] y, float[3] k) {
        r = RandomNormalLike(x) y = Add(r, x) k = Add(h, r) }"""
    stream, x = lw.stream(parse(text), state={"h": "k"}, seed=2), np.zeros((5, 3), np.float32)
    whole = stream.push({"x": x})
    assert list(whole) == ["y"] and is_distinct(whole["y"])
    stream.reset()
    pieces = [stream.push({"x": piece})["y"] for piece in (x[:1], x[1:4], x[4:])]
    np.testing.assert_allclose(np.concatenate(pieces), whole["y"], atol=1e-6)


def test_a_plan_includes_the_draws():
    assert "RandomUniformLike" in str(lw.plan(UNIFORM, shapes={"x": [64]}))


def test_a_loop_that_its_own_draws_end():
    text = """g (float limit) => (y) { y = Loop("", "") <body=b (int64 i, bool c) => (bool d, r) {
        r = RandomUniformLike(limit)  d = Less(r, limit) }> }"""
    model = lw.compile(parse(text), seed=0)
    runs = [model.run({"limit": 0.9})["y"] for _ in range(20)]
    assert all((y[:-1] < 0.9).all() and y[-1] >= 0.9 for y in runs)
    assert len({len(y) for y in runs}) > 5
