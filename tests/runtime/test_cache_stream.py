"""With a capacity, the states of a step model grow or are overwritten where they lie."""

import itertools
import pickle
import random

import numpy as np
import pytest

import loopwise as lw
from loopwise.runtime.step_caches import BoundStep
from tests import decoders
from tests.runtime.step_models import (
    GROWING,
    HEADS,
    ROOM,
    UPDATES,
    WIDTH,
    Driven,
    cached_layers,
    grouped_attention,
    in_place,
    tokens,
)
from tests.support import assert_close, noise, parse


def driven(model, pairs, capacity=ROOM, state=None, **options):
    return Driven(lw.stream(model, state=pairs, capacity=capacity, **options), model, pairs, state)


def spellings():
    """Each update three times, in forms that a seed picks."""
    forms = list(itertools.product((False, True), repeat=3))
    for update in UPDATES:
        yield from ((update, *form) for form in random.Random(update).sample(forms, 3))


@pytest.mark.parametrize(("update", "is_stacked", "reads_old", "carries"), list(spellings()))
def test_any_spelling_is_updated_in_place(update, is_stacked, reads_old, carries, compiles):
    model, pairs = cached_layers(
        update, is_stacked=is_stacked, reads_old=reads_old, carries_offset=carries
    )
    run, rng, held = driven(model, pairs), random.Random(f"{update}{is_stacked}{reads_old}"), 0
    for count in [3, *rng.sample([1, 1, 1, 2, 2], 5)]:
        # A fed offset may go back over what is held.
        at = held if carries or update in GROWING[:2] else rng.randint(0, held)
        wrong = {x: y[None] for x, y in tokens(count, at, pick=4).items() if x not in pairs}
        with pytest.raises(lw.FeedError, match="index out of range"):
            run.stream.push(wrong | {"x": wrong["x"] * np.nan})
        run.check(tokens(count, at))
        assert in_place(run.stream) == pairs.keys() - {"at"}
        held += count
    run.check(tokens(1, held), tokens(1, held + 1))
    assert compiles() <= 3


@pytest.mark.parametrize("update", ["Concat", "TensorScatter", "Slice and Concat"])
def test_a_push_that_fails_or_is_interrupted_leaves_all_its_steps_undone(update, monkeypatch):
    run = driven(*cached_layers(update))
    run.check(tokens(4, 0))
    steps = [tokens(1, 1), tokens(1, 1), tokens(1, 2), tokens(1, 3, pick=9)]
    feeds = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
    with pytest.raises(lw.FeedError):
        run.stream.push(feeds | {"x": noise(*feeds["x"].shape)})
    assert_close(run.stream.state(), run.state)

    def interrupted(*given, step=BoundStep.run):
        step(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BoundStep, "run", interrupted)
        run.stream.push({name: x[:1] for name, x in feeds.items()})
    run.check(tokens(1, 4))


def test_a_cache_that_shrinks_and_grows_in_one_push_is_restored():
    model = parse(
        """g (float[2,3] x, int64[1] at, int64[1] pick, float[P,3] past)
            => (float[1,3] y, float[?,3] present) {
            head = Slice(past, nought, at)  present = Concat<axis=0>(head, x)
            y = Gather(present, pick) }""",
        nought=[0],
    )
    run = driven(model, {"past": "present"})
    for at in (0, 2, 4):
        run.check({"x": noise(2, 3, seed=at), "at": np.array([at]), "pick": np.array([0])})
    with pytest.raises(lw.FeedError):
        run.stream.push({"x": noise(3, 2, 3), "at": [[1], [3], [5]], "pick": [[0], [0], [99]]})
    assert_close(run.stream.state(), run.state)


@pytest.mark.parametrize(
    "body",
    [
        "present = Concat<axis=0>(x, past)",
        "a = Concat<axis=0>(past, x)  present = Slice(a, window, end)",
        "a = Tanh(past)  present = Concat<axis=0>(a, x)",
        "a = Concat<axis=0>(past, x)  s = ReduceSum<keepdims=0>(a, one)"
        " keep = Greater(s, low)  present = Compress<axis=0>(a, keep)",
    ],
)
def test_a_state_that_moves_as_it_grows_is_still_right(body):
    text = f"""g (float[T,3] x, float[P,3] past) => (float[?,3] y, float[?,3] present) {{
        {body}  y = CumSum(present, zero) }}"""
    model = parse(text, window=[-4], end=[99], one=[1], zero=0, low=np.float32(-9))
    run = driven(model, {"past": "present"}, capacity=8)
    for seed, count in enumerate((2, 1, 1, 3, 1)):
        run.check({"x": noise(count, 3, seed=seed)})
    if "Slice" not in body:
        with pytest.raises(lw.FeedError, match="9 frames long, and its capacity is 8"):
            run.stream.push({"x": noise(1, 1, 3)})


def test_a_push_past_the_capacity_leaves_the_stream_as_it_was():
    run = driven(*cached_layers("Concat"), capacity=6)
    for held, count in ((0, 4), (4, 2)):
        with pytest.raises(lw.FeedError, match=r'"past." 7 frames long, and its capacity is 6'):
            run.stream.push({name: x[None] for name, x in tokens(7 - held, held).items()})
        run.check(tokens(count, held))
    assert run.stream.flush()["y"].shape == (0, 1, HEADS, 2, WIDTH)
    assert run.stream.state()["past0"].shape == (1, HEADS, 0, WIDTH)


def grouped_step(count, held, batch=1):
    return {"x": noise(batch, count, 8 * WIDTH, seed=held)}, np.ones((batch, held + count), int)


def empty(batch=1, rows=0):
    return dict.fromkeys("kv", np.zeros((batch, HEADS, rows, WIDTH), np.float32))


@pytest.mark.parametrize("threads", [1, 2])
def test_grouped_attention_takes_its_mask_in_any_form(threads, compiles):
    run = driven(*grouped_attention(), capacity=1 << 16, threads=threads)
    assert_close(run.state, empty())
    for held, count in ((0, 70), (70, 1), (71, 1), (72, 9), (81, 1)):
        step, mask = grouped_step(count, held)
        run.check(step, mask=mask) if held % 2 else run.check(step | {"mask": mask})
    run.check(*(x | {"mask": mask} for x, mask in (grouped_step(1, n) for n in (82, 83, 84))))
    assert in_place(run.stream) == {"k", "v"} and compiles() == 3


@pytest.mark.parametrize("width", [6, 9])
def test_stale_rows_reach_no_result(width):
    model, pairs = grouped_attention(rows=9)
    state = {name: noise(2, HEADS, 9, WIDTH, seed=at) for at, name in enumerate("kv")}
    for cache in state.values():
        cache[0, :, 2:], cache[1, :, 4:] = np.nan, np.inf
    run = driven(model, pairs, state=state)
    run.stream.reset(state)
    for at in (1, 2):
        mask = (np.arange(width) < np.array([[2], [4]]) + at).astype(int)
        x = noise(2, 1, 8 * WIDTH, seed=at)
        expected = run.expect({"x": x, "mask": mask})["y"][None]
        assert np.isfinite(expected).all()
        assert_close(run.stream.push({"x": x[None], "mask": mask}), {"y": expected})
    assert in_place(run.stream) == {"k", "v"}


def test_a_mask_that_does_not_fit_the_cache_is_explained():
    text = """g (float[T] x, float[M] mask, float[P] past) => (float[?] y, float[?] present) {
        present = Concat<axis=0>(past, x)  y = Mul(present, mask) }"""
    run = driven(parse(text), {"past": "present"})
    run.check({"x": noise(3)}, mask=noise(3))
    with pytest.raises(lw.FeedError, match=r'"past" has the shape \[3\].\n.*Mul'):
        run.stream.push({"x": noise(1, 1), "mask": noise(3)})
    with pytest.raises(lw.FeedError, match="No feed has an axis of steps"):
        run.stream.push({"x": noise(1), "mask": noise(4)})
    assert run.stream.push({"x": noise(0, 1), "mask": noise(4)})["y"].shape == (0, 3)
    run.check({"x": noise(1)}, mask=noise(4))


def test_a_merged_decoder_switches_to_its_caches(compiles):
    pairs = {"past_k": "present_k", "past_v": "present_v"}
    run = driven(decoders.merged_decoder(), pairs)
    for held, count in ((0, 3), (3, 1), (4, 1), (0, 2), (2, 1)):
        run.check(decoders.step_feeds(count, held), use_cache=np.array([held > 0]))
    assert in_place(run.stream) == {*pairs} and compiles() == 2


@pytest.mark.parametrize("passing", ["Identity(cross)", "Identity(nothing)"])
def test_a_state_that_the_first_step_makes_is_only_passed_on(passing):
    outputs = "float[?,?,?] y{0}, float[?,?,?] cross{0}"
    text = f"""g (float[B,T,4] x, float[B,S,4] source, bool[1] later, float[B,4,S] cross)
        => ({outputs.format(2)}) {{ y2, cross2 = If(later) <
        then_branch = a () => ({outputs.format(1)}) {{ y1 = MatMul(x, cross)  cross1 = {passing} }},
        else_branch = b () => ({outputs.format(0)}) {{
            cross0 = Transpose<perm=[0,2,1]>(source)  y0 = MatMul(x, cross0) }}> }}"""
    run = driven(parse(text, nothing=noise(0, 4, 1)), {"cross": "cross2"}, capacity=2)
    for at in range(3):
        run.check({"x": noise(1, 1, 4, seed=at)}, source=noise(1, 9, 4), later=np.array([at > 0]))
    assert not run.stream._moment.program.replaced


def test_what_needs_no_step_is_computed_when_its_feeds_change(compiles):
    text = """g (float[1,4] x, float[S,4] source, float[P,4] past)
        => (float[1,?] y, float[?,4] present) {
        present = Concat<axis=0>(past, x)  q = ReduceSum(present, nought)
        k = MatMul(source, w)  t = Transpose(k)  y = MatMul(q, t) }"""
    run = driven(parse(text, nought=[0], w=noise(4, 4)), {"past": "present"})
    source, stale = noise(20, 4), []
    for at in range(6):
        source[3] += at == 2
        run.check({"x": noise(1, 4, seed=at)}, source=source[: 20 - 3 * (at > 3)])
        moment = run.stream._moment
        stale.append(moment.block.bound[moment.program]._is_stale)
    assert stale == [True, False, True, False, True, False]
    assert moment.program.derived == 1 and compiles() == 1


def restarted(stream):
    twin = stream.fork()
    twin.reset(stream.state())
    return twin


@pytest.mark.parametrize("update", ["Concat", "ScatterND"])
def test_copies_go_their_own_ways(update):
    model, pairs = cached_layers(update)
    run = driven(model, pairs, capacity=1 << 22)
    run.check(tokens(3, 0))
    assert len(pickle.dumps(run.stream)) < 20_000
    copies = [run.stream.fork(), restarted(run.stream), pickle.loads(pickle.dumps(run.stream))]
    for at, stream in enumerate([*copies, run.stream]):
        Driven(stream, model, pairs, run.state).check(tokens(2, at))


def test_members_of_a_batch_hold_caches_of_their_own():
    model, pairs = grouped_attention()
    batch = lw.stream(model, state=pairs, capacity=6).batch()
    runs = {key: Driven(None, model, pairs, empty()) for key in range(3)}

    def feeds_for(counts):
        steps = {key: grouped_step(n, runs[key].state["k"].shape[2]) for key, n in counts.items()}
        return {key: {"x": x["x"][None], "mask": mask} for key, (x, mask) in steps.items()}

    for counts in ({0: 2, 1: 4}, {0: 1, 1: 1, 2: 3}, {2: 1, 0: 1}):
        with pytest.raises(lw.FeedError, match="In the stream 1: This push would"):
            batch.push(feeds_for({0: 1, 1: 7}))
        pushes = feeds_for(counts)
        for key, results in batch.push(pushes).items():
            expected = runs[key].expect(pushes[key] | {"x": pushes[key]["x"][0]})
            assert_close(results, {"y": expected["y"][None]})
            assert_close(batch.state(key), runs[key].state)


def test_a_warm_start_compiles_nothing_for_other_lengths(tmp_path, compiles):
    for count, expected in ((3, 2), (5, 0)):
        run = driven(*cached_layers("Concat"), cache=tmp_path / "cache")
        run.check(tokens(count, 0))
        run.check(tokens(1, count))
        assert compiles() == expected
    assert "_compiler" not in vars(run.stream._code)
