import numpy as np
import pytest

import loopwise as lw
from loopwise import pipeline
from loopwise.options import Options
from loopwise.recurrence import end_stage
from tests.support import assert_close, noise, parse, reference

FOREVER = np.iinfo(np.int64).max


def check(model, *cases):
    compiled = lw.compile(model)
    for feeds in cases:
        arrays = {name: np.asarray(feed) for name, feed in feeds.items()}
        assert_close(compiled.run(arrays), reference(model, arrays))


def until(limit, outputs="float[3] last, float[N,3] y", inputs=""):
    """Adds `x` to a state until its first element passes `goal`."""
    return parse(
        f"""g (float[3] x, float goal {inputs}) => ({outputs})
        <int64 zero = {{0}}, float nought = {{0}}, int64 ten = {{10}}, int64 many = {{5000}},
            int64 forever = {{{FOREVER}}}> {{
        enter = Greater(goal, nought)
        last, rows = Loop <body = step (int64 i, bool go, float[3] h)
            => (bool more, float[3] next, float[3] row) {{
            size = Abs(x)  next = Add(h, size)  row = Neg(h)
            head = Gather(next, zero)  more = Less(head, goal)
        }}> ({limit}, enter, x)
        y = Mul(rows, last) }}"""
    )


def goals(*numbers, **more):
    return [{"x": np.float32([1, -2, 3]), "goal": np.float32(n), **more} for n in numbers]


@pytest.mark.parametrize("limit", ["ten", "many", "forever", '""'])
def test_an_early_exit_decides_the_length(limit):
    check(until(limit), *goals(5, 1, 0, 8, 65, 66, 4200))


@pytest.mark.parametrize("limit", ["zero", "ten", "forever"])
def test_an_early_exit_that_gives_only_its_state(limit):
    check(until(limit, "float[3] last"), *goals(5, 0, 300_000))


def test_a_limit_that_is_an_input():
    model = until("most", inputs=", int64 most")
    check(model, *goals(9, most=3), *goals(9, most=100), *goals(9, most=-1))


def test_new_lengths_stop_costing_compiles(monkeypatch):
    compiled = lw.compile(until("many"))
    for feeds in goals(5, 6):
        compiled.run(feeds)
    monkeypatch.delattr(pipeline, "compile_graph")
    assert [len(compiled.run(feeds)["y"]) for feeds in goals(3, 40, 700)] == [2, 39, 699]


@pytest.mark.parametrize(
    "read",
    [
        "xt = Gather(x, i)",
        """axes = Constant<value_ints = [0]>()  one = Constant<value_ints = [1]>()
        a = Unsqueeze(i, axes)  b = Add(a, one)  r = Slice(x, a, b)  xt = Squeeze(r, axes)""",
    ],
)
def test_an_early_exit_from_a_sequence(read):
    model = parse(
        """g (float[T,2] x) => (float[N,2] y) <int64 zero = {0}, float goal = {3}, bool yes = {1}> {
        shape = Shape(x)  n = Gather(shape, zero)  h0 = Gather(x, zero)
        last, y = Loop <body = step (int64 i, bool go, float[2] h)
            => (bool more, float[2] next, float[2] row) {
            xt = Gather(x, i)  size = Abs(xt)  next = Add(h, size)  row = Identity(next)
            top = ReduceMax<keepdims = 0>(next)  more = Less(top, goal)
        }> (n, yes, h0) }""".replace("xt = Gather(x, i)", read)
    )
    check(model, *({"x": noise(n, 2) / scale} for n in (1, 9, 200) for scale in (1, 1000)))


def test_an_early_exit_inside_a_scan():
    model = parse(
        """g (float[T] x) => (float[T] y) <float half = {0.5}, float one = {1}, bool yes = {1}> {
        y = Scan <num_scan_inputs = 1, body = frame (float xt) => (float out) {
            start = Exp(xt)
            out = Loop <body = halve (int64 i, bool go, float h) => (bool more, float next) {
                next = Mul(h, half)  more = Greater(next, one)
            }> ("", yes, start)
        }> (x) }"""
    )
    check(model, {"x": noise(5) * 5}, {"x": noise(70) * 5})


def test_a_counted_loop_whose_limit_is_data():
    model = parse(
        """g (float[T,2] x, int64 n) => (float[2] last, float[N,2] y)
        <float[2] h0 = {1, 2}, bool yes = {1}> {
        last, y = Loop <body = step (int64 i, bool go, float[2] h)
            => (bool more, float[2] next, float[2] row) {
            more = Identity(go)  xt = Gather(x, i)  next = Add(h, xt)  row = Exp(next)
        }> (n, yes, h0) }"""
    )
    check(model, *({"x": noise(6, 2), "n": n} for n in (3, 6, 0, -2, 1)))
    with pytest.raises(lw.FeedError, match="index out of range"):
        lw.compile(model).run({"x": noise(6, 2), "n": 7})


def test_a_limit_and_a_first_condition_that_are_data():
    model = parse(
        """g (float[5] x, int64 n, bool enter) => (float[1] last, float[N,1] y)
        <float[1] h0 = {1}, int64[1] axes = {0}, int64[1] one = {1}> {
        last, y = Loop <body = step (int64 i, bool go, float[1] h)
            => (bool more, float[1] next, float[1] row) {
            more = Identity(go)  a = Unsqueeze(i, axes)  b = Add(a, one)
            xt = Slice(x, a, b)  next = Add(h, xt)  row = Exp(next)
        }> (n, enter, h0) }"""
    )
    cases = [(5, True), (2, True), (3, False), (4, True)]
    check(model, *({"x": noise(5), "n": n, "enter": enter} for n, enter in cases))


def test_a_state_that_grows_is_unrolled():
    model = parse(
        """g (float[T,2] x) => (float[N,2] y) <int64 three = {3}, bool yes = {1}> {
        y = Loop <body = step (int64 i, bool go, float[A,2] all) => (bool more, float[B,2] next) {
            more = Identity(go)  mean = ReduceMean<axes = [0]>(all)  row = Tanh(mean)
            next = Concat<axis = 0>(all, row)
        }> (three, yes, x) }""",
        opset=17,
    )
    check(model, {"x": noise(1, 2)}, {"x": noise(4, 2)})


def test_a_loop_over_growing_prefixes_is_unrolled():
    model = parse(
        """g (float[T,2] x) => (float[T,2] y) <int64[1] first = {0}, int64 one = {1}> {
        shape = Shape(x)  n = Gather(shape, first)
        y = Loop <body = step (int64 i, bool go) => (bool more, float[2] row) {
            more = Identity(go)  j = Add(i, one)  end = Unsqueeze(j, first)
            prefix = Slice(x, first, end)  row = ReduceMax<keepdims = 0>(prefix, first)
        }> (n, "") }"""
    )
    check(model, {"x": noise(3, 2)}, {"x": noise(9, 2)})


def test_stages_follow_one_another():
    model = parse(
        """g (float[T] x) => (int64[B] y, float[T] e, int64[A] r)
        <int64 zero = {0}, int64 one = {1}> {
        e = Exp(x)  best = ArgMax<keepdims = 0>(e)  r = Range(zero, best, one)
        total = ReduceSum<keepdims = 0>(r)  shape = Shape(x)  n = Gather(shape, zero)
        y = Range(n, total, one) }"""
    )
    check(model, *({"x": noise(n)} for n in (1, 20, 30, 31, 9)))


def test_a_shape_computed_from_data():
    model = parse(
        """g (float[12] x) => (float[A,B] y) <int64[1] rest = {-1}, int64[1] one = {1}> {
        best = ArgMax(x)  rows = Add(best, one)  shape = Concat<axis = 0>(rows, rest)
        y = Reshape(x, shape) }"""
    )
    check(model, *({"x": np.eye(12, dtype=np.float32)[k]} for k in (0, 2, 3, 5)))


def test_branches_of_different_shapes():
    model = parse(
        """g (float[T] x) => (float[N] y) <float nought = {0}> {
        total = ReduceSum<keepdims = 0>(x)  up = Greater(total, nought)
        y = If <then_branch = a () => (float[T] p) { p = Neg(x) },
            else_branch = b () => (float[M] q) { q = Concat<axis = 0>(x, x) }> (up) }"""
    )
    check(model, *({"x": noise(n) * sign} for n in (2, 3, 4) for sign in (1, -1)))


def test_later_stages_follow_the_first_to_run_time_sizes(monkeypatch):
    model = parse("""g (float[N] x) => (float[K] y) <float low = {-1}, float high = {1}> {
        p = Greater(x, low)  a = Compress(x, p)
        q = Less(a, high)  b = Compress(a, q)
        r = Less(b, high)  y = Compress(b, r)
    }""")
    compiled = lw.compile(model)
    for turn, length in enumerate([40, 23, 61, 50, 99]):
        if turn == 2:
            monkeypatch.delattr("loopwise.pipeline.compile_graph")
        x = noise(length)
        np.testing.assert_array_equal(compiled.run({"x": x})["y"], x[abs(x) < 1])


def test_a_later_stage_takes_its_deciding_integers_as_they_are():
    model = parse(
        """g (float[9] x, int32[2] at) => (float[K] y) {
        both = CumSum(at, zero)  start, end = Split <num_outputs = 2> (both)
        y = Slice(x, start, end)
    }""",
        zero=np.array(0),
    )
    graph = pipeline.specialize(
        pipeline.prepare(model, Options()), Options(), {"x": (9,), "at": (2,)}, {}, {}
    )
    later = {value.name: value for value in end_stage(graph).graph.inputs}
    assert later["x"].known is None
    assert later["start"].type == later["end"].type == ("int32", (1,))
    assert later["start"].known.shape == (1,)
    check(
        model, *({"x": noise(9), "at": np.int32(at)} for at in [(2, 3), (-4, 2), (0, -1), (2, 3)])
    )


def test_negative_sizes_stop_costing_compiles(monkeypatch):
    model = parse(
        """g (float[9] x, int64[1] n) => (float[K] y) <int64[1] zero = {0}> {
        most = ReduceMax(n)  end = CumSum(most, axis)  y = Slice(x, zero, end)
    }""",
        axis=np.array(0),
    )
    compiled, x = lw.compile(model), noise(9)
    for turn, end in enumerate([-2, -3, -5, -2, -7]):
        if turn == 2:
            monkeypatch.delattr(pipeline, "compile_graph")
        np.testing.assert_array_equal(compiled.run({"x": x, "n": [end]})["y"], x[:end])
