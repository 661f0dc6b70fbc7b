"""`stream.state()` and `stream.reset(state)`."""

import pickle

import numpy as np
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference

# Beside a recurrence: a sliding cache whose oldest frame is never read, a state that is only
# written, and one that is only handed on.
CELL = parse(
    """g (float[B, 4] x, float[B, 4] h, float[B, 12] c, float[B, 4] blind, int64[2] kept)
       => (float[B, 4] y, float[B, 4] h2, float[B, 12] c2, float[B, 4] blind2, int64[2] kept2) {
      p = MatMul(h, w)  s = Add(p, x)  h2 = Tanh(s)
      rest = Slice(c, four, end, one)  c2 = Concat <axis = 1> (rest, h2)
      y = MatMul(c2, v)  blind2 = Neg(x)  kept2 = Identity(kept)
    }""",
    w=noise(4, 4),
    v=noise(12, 4),
    four=[4],
    end=[99],
    one=[1],
)
PAIRS = {name: f"{name}2" for name in ("h", "c", "blind", "kept")}
X = noise(9, 2, 4)
START = {"h": noise(2, 4), "c": noise(2, 12), "blind": noise(2, 4), "kept": np.array([3, 4])}
ZEROS = {name: 0 * array for name, array in START.items()}


def by_steps(state, xs, model=CELL, pairs=PAIRS):
    ys = []
    for x in xs:
        results = reference(model, state | {"x": x})
        ys.append(results["y"])
        state = {name: results[feeder] for name, feeder in pairs.items()}
    return {"y": np.stack(ys)}, state


@pytest.fixture(scope="module")
def cell():
    return lw.stream(CELL, state=PAIRS)


@pytest.mark.parametrize("sizes", [[1] * 9, [9], [1, 3, 1, 1, 3]])
@pytest.mark.parametrize("names", [list(START), ["h"], []])
def test_a_stream_goes_on_from_the_given_state(cell, sizes, names):
    stream, given = cell.fork(), {name: START[name].copy() for name in names}
    stream.push({"x": X[:1]})
    stream.reset(given)
    state = ZEROS | {name: START[name] for name in names}
    for array in given.values():
        array[...] = 7
    for x in np.split(X, np.cumsum(sizes)[:-1]):
        expected, state = by_steps(state, x)
        assert_close(stream.push({"x": x}), expected)
        assert_close(copies := stream.state(), state)
        for array in copies.values():
            array[...] = 7
    stream.flush()
    assert_close(stream.push({"x": X}), by_steps(ZEROS, X)[0])


def test_the_state_before_the_first_push(cell):
    stream = cell.fork()
    first = {name: array[:1] if array.ndim == 2 else array for name, array in ZEROS.items()}
    assert_close(stream.state(), first)
    stream.reset({"kept": [5, 6]})
    assert_close(stream.state(), first | {"kept": np.array([5, 6])})


@pytest.mark.parametrize("copy", [lambda s: s.fork(), lambda s: pickle.loads(pickle.dumps(s))])
def test_copies_keep_a_state_that_no_push_has_used(cell, copy):
    stream = cell.fork()
    stream.reset(START)
    assert_close(copy(stream).push({"x": X}), by_steps(START, X)[0])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"h2": START["h"]}, 'no state "h2". Did you mean "h"'),
        ({"h": noise(2, 5)}, "Axis 1 must have size 4"),
        ({"c": START["c"], "h": np.zeros((2, 4))}, "astype"),
        ([START["h"]], "must be a dictionary"),
    ],
)
def test_a_wrong_state_leaves_the_stream_as_it_was(cell, state, message):
    stream = cell.fork()
    stream.push({"x": X[:1]})
    with pytest.raises(lw.FeedError, match=message):
        stream.reset(state)
    assert_close(stream.state(), by_steps(ZEROS, X[:1])[1])


def test_feeds_of_another_batch_leave_the_state_in_place(cell):
    stream = cell.fork()
    stream.reset(START)
    with pytest.raises(lw.FeedError, match="do not fit the state that `reset` was given"):
        stream.push({"x": noise(1, 3, 4)})
    assert_close(stream.push({"x": X}), by_steps(START, X)[0])


WINDOW = parse(
    """g (float[1] x, float[L] c) => (float[1] y, float[L] c2) {
      rest = Slice(c, one, end)  c2 = Concat <axis = 0> (rest, x)  y = ReduceSum(c) }""",
    one=[1],
    end=[99],
)


def test_a_given_state_fixes_sizes_that_no_feed_has():
    stream, start, x = lw.stream(WINDOW, state={"c": "c2"}), {"c": noise(5)}, noise(8, 1)
    stream.reset(start)
    parts = [stream.push({"x": x[:1]})["y"]]
    parts.append(pickle.loads(pickle.dumps(stream)).push({"x": x[1:]})["y"])
    assert_close({"y": np.concatenate(parts)}, by_steps(start, x, WINDOW, {"c": "c2"})[0])


@pytest.mark.parametrize("is_open", [False, True])
def test_members_of_a_batch_start_from_their_own_states(cell, is_open):
    model, pairs, x = (WINDOW, {"c": "c2"}, noise(3, 1)) if is_open else (CELL, PAIRS, X[:3])
    usual = {"c": np.zeros(1, np.float32)} if is_open else ZEROS
    batch = (lw.stream(model, state=pairs) if is_open else cell).batch()
    states = dict.fromkeys(range(18), usual)
    for key in range(0, 18, 2):
        states[key] = {"c": noise(5, seed=key)} if is_open else START | {"h": noise(2, 4, seed=key)}
        batch.reset(key, states[key])
    assert_close(batch.state(2), states[2])
    with pytest.raises(lw.FeedError):
        batch.push({0: {"x": x}, 1: {}})
    for step in x[:, None]:
        for key, results in batch.push({key: {"x": step} for key in states}).items():
            expected, states[key] = by_steps(states[key], step, model, pairs)
            assert_close(results, expected)
    assert_close(batch.state(4), states[4])
    batch.flush(0)
    batch.reset(2)
    for results in batch.push({0: {"x": x}, 2: {"x": x}}).values():
        assert_close(results, by_steps(usual, x, model, pairs)[0])


def test_a_default_is_the_first_state_and_a_seed_is_none():
    model = parse(
        "g (float[2] x, float[2] h) => (float[2] y, float[2] h2)"
        "{ r = RandomNormalLike(x)  h2 = Add(h, x)  y = Add(h2, r) }",
        h=noise(2),
    )
    stream = lw.stream(model, state={"h": "h2"}, seed=1)
    assert_close(start := stream.state(), {"h": noise(2)})
    expected = stream.push({"x": X[:, 0, :2]})
    assert list(stream.state()) == ["h"]
    stream.reset(start)
    assert_close(stream.push({"x": X[:, 0, :2]}), expected)


def test_other_streams_have_no_state_to_name():
    stream = lw.stream(parse("g (float[T] x) => (float[T] y) { y = Neg(x) }"))
    for call in (stream.state, lambda: stream.reset({}), lambda: stream.batch().state(0)):
        with pytest.raises(lw.OptionError, match="made with `state`"):
            call()
