"""Unlimited attention streams from a cache that is derived from the offline model."""

import pickle

import numpy as np
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed
from tests.streaming.networks import Network
from tests.streaming.test_operators import CASES, GAP, SCORES, attention, model
from tests.streaming.test_random import SEEDS
from tests.streaming.test_relative import conformer
from tests.support import assert_close, noise, reference

CAUSAL = f"{GAP}  seen = GreaterOrEqual(gap, zero)  masked = Where(seen, scores, low)"


def behind(front, inputs="float[1,T,2] x", **weights):
    """Causal attention over what `front` makes of the input."""
    layer = f"{SCORES} {CAUSAL}  w = Softmax(masked)  y = MatMul(w, x)"
    return model(f"{front} {layer.replace('(x', '(z').replace(' x)', ' z)')}", inputs, **weights)


DECODERS = {
    "causal": attention(CAUSAL),
    "looking ahead": attention(
        f"{GAP}  a = Add(gap, two)  seen = Greater(a, zero)  masked = Where(seen, scores, low)"
    ),
    "a stored triangle": attention(
        "s = Shape<start=1>(scores)  seen = Slice(table, corner, s)"
        " masked = Where(seen, scores, low)",
        corner=[0, 0],
        table=np.tri(400, dtype=bool),
    ),
    "a triangle that is cut twice": attention(
        "s = Shape<start=1, end=2>(x)  rows = Slice(table, first, s, first)"
        " seen = Slice(rows, first, s, second)  masked = Where(seen, scores, low)",
        table=np.tri(400, dtype=bool),
    ),
    "a mask from the data, picked by GatherND": attention(
        f"{GAP}  e = Gather<axis=2>(x, zero)  real = Less(e, big)  column = Unsqueeze(p, second)"
        " row = Mul(column, zero)  at = Concat<axis=1>(row, column)  keys = GatherND(real, at)"
        " own = Equal(gap, zero)  either = Or(keys, own)  past = GreaterOrEqual(gap, zero)"
        " seen = And(either, past)  masked = Where(seen, scores, low)",
        big=np.float32(1),
    ),
    "a window and the first frame": attention(
        f"{GAP}  a = Less(gap, three)  b = Equal(p, zero)  c = Or(a, b)"
        " d = GreaterOrEqual(gap, zero)  seen = And(c, d)  masked = Where(seen, scores, low)"
    ),
    "a sink behind the keys": model(
        f"{SCORES} {CAUSAL}  sink = Slice(x, first, second, third)"
        " all = Concat<axis=2>(masked, sink)  top = ReduceMax(all, third)  less = Sub(all, top)"
        " p2 = Softmax(less)  w = Slice(p2, first, last, third)  y = MatMul(w, x)",
        last=[-1],
    ),
    "a sink of zeros, and an idle Cast": model(
        f"{SCORES} {CAUSAL}  r = Shape<end=2>(x)  c = Concat<axis=0>(r, second)"
        " sink = ConstantOfShape(c)  all = Concat<axis=2>(masked, sink)  p2 = Softmax(all)"
        " p3 = Cast<to=1>(p2)  w = Slice(p3, first, last, third)  y = MatMul(w, x)",
        last=[-1],
    ),
    "masked scores with a floor": attention(
        f"{GAP}  seen = GreaterOrEqual(gap, zero)  mask = Where(seen, nought, least)"
        " sum = Add(scores, mask)  masked = Max(sum, least)",
        least=np.finfo(np.float32).min,
    ),
    "scores of a memory before the keys": model(
        f"{SCORES} {CAUSAL}  old = MatMul(x, memory)  all = Concat<axis=-1>(old, masked)"
        " p2 = Softmax(all)  a = Slice(p2, first, third, third)  b = Slice(p2, third, end, third)"
        " c = MatMul(b, x)  y = Add(a, c)",
        memory=noise(2, 2),
    ),
    "a difference of two softmaxes": model(
        f"{SCORES} {CAUSAL}  a = Softmax(masked)  sharp = Mul(masked, gain)  b = Softmax(sharp)"
        " w = Sub(a, b)  y = MatMul(w, x)",
        gain=np.float32(2),
    ),
    "no softmax": model(f"{SCORES}  w = Trilu<upper=0>(scores)  y = MatMul(w, x)"),
    "behind a delay and a running sum": behind(
        "a = Pad(x, pads)  b = Sub(x, a)  c = CumSum(b, one)  z = Tanh(c)", pads=[0, 3, 0, 0, -3, 0]
    ),
    "behind a prefix": behind("z = Concat<axis=1>(prefix, x)", prefix=noise(1, 3, 2)),
    "behind a mirror and a stride": behind(
        'a = Pad<mode="reflect">(x, pads)  z = Slice(a, first, end, second, third)',
        pads=[0, 3, 0, 0, 1, 0],
    ),
    "relative positions": conformer("a Gather", 400, behind=10**6),
}


def in_pushes(stream, feeds, cuts, axis=1):
    ends = zip(cuts, [*cuts[1:], None], strict=True)
    parts = [
        stream.push(feeds | {"x": np.moveaxis(np.moveaxis(feeds["x"], axis, 0)[a:b], 0, axis)})
        for a, b in ends
    ]
    return [*parts, stream.flush()]


def joined(parts, axis=1):
    return {"y": np.concatenate([part["y"] for part in parts], axis)}


@pytest.mark.parametrize("name", DECODERS)
def test_streaming_onnx_is_exact_up_to_its_capacity(name):
    for chunk in (4, 12):
        streamed = Streamed(DECODERS[name], chunk=chunk, capacity=24)
        streamed.check_lengths([4, 7, 23, 24])
        streamed.run(streamed.feeds(24))
        assert all(streamed.exact)
    list(streamed.calls(streamed.feeds(61)))
    assert not streamed.exact[-1]


@pytest.mark.parametrize("name", DECODERS)
def test_any_cut_into_pushes_gives_the_offline_result(name):
    stream, feeds = lw.stream(DECODERS[name], capacity=300), {"x": noise(1, 300, 2)}
    expected = reference(DECODERS[name], feeds)
    for cuts in ([0], [0, 1, 2, 5, 6, 6, 140, 141, 143], list(range(300))):
        assert_close(joined(in_pushes(stream, feeds, cuts)), expected)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_random_network_takes_many_chunks_at_once(seed):
    source = Network(seed, may_be_unlimited=True).model
    lengths = Streamed(source, capacity=1000).chunks.lengths
    feeds = {"x": noise(1, 2, next(n for n in range(400, 900) if lengths.accepts(n)))}
    parts = in_pushes(lw.stream(source, capacity=1000), feeds, [0, 37, 38, 40, 51, 52], axis=2)
    assert_close(joined(parts, 2), reference(source, feeds))


def test_a_window_keeps_only_its_window_and_sets_no_limit():
    chunks = Streamed(CASES["attention with a mask by arithmetic"], capacity=64).chunks
    assert {state.shape[state.axis] for state in chunks.states[2:]} == {3}
    assert chunks.lengths.maximum is None


def test_the_refusal_suggests_a_capacity():
    with pytest.raises(lw.StreamError, match="capacity=2048"):
        lw.stream(DECODERS["causal"])


def test_a_push_past_the_capacity_leaves_the_stream_as_it_was():
    stream, x = lw.stream(DECODERS["causal"], capacity=10), noise(1, 11, 2)
    first = stream.push({"x": x[:, :8]})
    with pytest.raises(lw.FeedError, match="11 frames long, and the stream's capacity is 10"):
        stream.push({"x": x[:, 8:]})
    parts = [first, stream.push({"x": x[:, 8:10]})]
    assert_close(joined(parts), reference(DECODERS["causal"], {"x": x[:, :10]}))


def another_release(stream):
    restore, (record,) = stream.__reduce__()
    record["state"]["running"]["analysis"]["analyst"] = "another"
    return restore(record)


@pytest.mark.parametrize(
    "copy", [lw.Stream.__copy__, lambda s: pickle.loads(pickle.dumps(s)), another_release]
)
def test_copies_go_their_own_ways(copy):
    source, x = DECODERS["behind a delay and a running sum"], noise(2, 20, 2)
    x[1, :9] = x[0, :9]
    stream = lw.stream(source, capacity=1 << 10)
    head = stream.push({"x": x[:1, :9]})
    assert max(x.size for x in stream.__reduce__()[1][0]["state"]["running"]["states"]) == 18
    for own, signal in zip((copy(stream), stream), x[:, None], strict=True):
        parts = [head, *in_pushes(own, {"x": signal}, [9, 10, 15])]
        assert_close(joined(parts), reference(source, {"x": signal}))


def test_members_of_a_batch_hold_caches_of_their_own():
    source, x = DECODERS["causal"], noise(3, 1, 12, 2)
    batch = lw.stream(source, capacity=12).batch()
    heads = batch.push({key: {"x": x[key][:, : key + 1]} for key in range(3)})
    tails = batch.push({key: {"x": x[key][:, key + 1 :]} for key in range(3)})
    for key in range(3):
        assert_close(joined([heads[key], tails[key]]), reference(source, {"x": x[key]}))


@pytest.mark.parametrize(
    "weights",
    [
        "a = Softmax(masked)  b = Sigmoid(scores)  w = Add(a, b)",
        "a = Max(masked, nought)  w = Softmax(a)",
        "a = Clip(masked, nought)  w = Softmax(a)",
    ],
)
def test_weights_that_undo_their_mask_are_refused(weights):
    body = f"{weights}  y = MatMul(w, x)"
    with pytest.raises(lw.UnsupportedError, match="attend to the last one"):
        lw.stream(model(f"{SCORES} {CAUSAL} {body}"), capacity=20)
