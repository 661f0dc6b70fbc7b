"""A band is proved for all positions, so a mask that changes late is never taken for a band."""

import os

import numpy as np
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed
from tests.streaming.test_operators import GAP, POSITIONS, SCORES, attention, model

NEAR = f"{GAP}  far = Abs(gap)  near = Less(far, three)"


def masked(test, fill=-np.inf, **weights):
    body = f"{NEAR} {test}  masked = Where(seen, scores, fill)"
    return attention(body, fill=np.float32(fill), **weights)


REFUSED = {
    "a query that sees all, now and then": masked(
        "r = Mod(q, n1)  g = Equal(r, n2)  seen = Or(near, g)", n1=100_000, n2=99_999
    ),
    "one late query that sees all": masked("g = Equal(q, n1)  seen = Or(near, g)", n1=20_000),
    "one late key that all see": masked("g = Equal(p, n1)  seen = Or(near, g)", n1=1_000_000),
    "a second band far away": masked("g = Equal(gap, n1)  seen = Or(near, g)", n1=300_000),
    "a band that widens slowly": masked(
        "d = Div(q, n1)  width = Add(d, three)  seen = Less(far, width)", n1=200_000
    ),
    "a band that widens late": masked(
        "g = Greater(q, n1)  width = Where(g, four, two)  seen = Less(far, width)", n1=500_000
    ),
    "positions that wrap around": masked(
        "a = Cast<to=5>(q)  b = Cast<to=5>(p)  c = Cast<to=7>(a)  d = Cast<to=7>(b)"
        " e = Sub(c, d)  f = Abs(e)  seen = Less(f, three)"
    ),
    "a query that sees nothing": masked(
        "g = Equal(q, n1)  h = Not(g)  seen = And(near, h)", -1e9, n1=20_000
    ),
    "a head that sees nothing": masked("seen = Less(far, widths)", -1e9, widths=[[[3]], [[0]]]),
    "a mask that is scaled away": attention(
        f"{NEAR}  a = Where(near, scores, fill)  b = Tanh(a)  masked = Mul(a, small)",
        fill=np.float32(-1e4),
        small=np.float32(1e-3),
    ),
    "a softmax over the heads": model(
        f"{SCORES} {NEAR}  a = Where(near, scores, fill)  w = Softmax<axis=0>(a)  y = MatMul(w, x)",
        "float[2,T,2] x",
        fill=np.float32(-1e9),
    ),
    "indices that jump late": model(
        f"{POSITIONS}  g = Equal(p, n1)  i = Where(g, zero, p)  y = Gather<axis=1>(x, i)", n1=20_000
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_no_band_everywhere_is_refused(name):
    with pytest.raises(lw.StreamError):
        lw.to_streaming(REFUSED[name], chunk=4)


EXACT = {
    "a band that is wider for a while": masked(
        "a = Sub(q, n1)  b = Abs(a)  g = Less(b, two)  width = Where(g, n2, two)"
        " seen = Less(far, width)",
        n1=300,
        n2=9,
    ),
    "a band that is wider now and then": masked(
        "r = Mod(q, n1)  g = Equal(r, n2)  width = Where(g, four, two)  seen = Less(far, width)",
        n1=250,
        n2=249,
    ),
    "a width for each head": masked("seen = Less(far, widths)", -1e4, widths=[[[1]], [[5]]]),
    "blocks found by rounding": masked(
        "f = Cast<to=1>(p)  d = Mul(f, quarter)  b = Floor(d)  c = Unsqueeze(b, second)"
        " seen = Equal(c, b)",
        quarter=np.float32(0.25),
    ),
    "a start that is clamped": masked(
        "a = Sub(q, four)  s1 = Max(a, zero)  s2 = Max(q, three)  g = GreaterOrEqual(p, s1)"
        " h = LessOrEqual(p, s2)  seen = And(g, h)"
    ),
    "weights that leave the first query nothing": model(
        f"{SCORES} {NEAR}  past = Greater(gap, zero)  seen = And(near, past)"
        " w = Where(seen, scores, nought)  y = MatMul(w, x)"
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_irregular_band_streams_exactly(name):
    Streamed(EXACT[name], chunk=8).check_lengths([1, 9, 520])


def test_the_last_queries_need_a_key_that_exists():
    source = model(
        f"{POSITIONS}  z = Slice(x, first, back, second)  k = Transpose<perm=[0,2,1]>(z)"
        " h = Slice(p, first, back)  q = Unsqueeze(p, second)  gap = Sub(q, h)  far = Abs(gap)"
        " near = Less(far, three)  scores = MatMul(x, k)  masked = Where(near, scores, fill)"
        " w = Softmax(masked)  y = MatMul(w, z)",
        back=[-4],
        fill=np.float32(-1e9),
    )
    with pytest.raises(lw.StreamError, match="last queries no key"):
        lw.to_streaming(source)


def random_mask(seed):
    """Each end of the band is a random function of the query, compared with one of the key."""
    random, lines, numbers = np.random.default_rng(seed), [], {}

    def node(kind, *operands):
        for operand in operands:
            if not isinstance(operand, str):
                numbers[f"c{operand}"] = operand
        names = ", ".join(x if isinstance(x, str) else f"c{x}" for x in operands)
        lines.append(f"v{len(lines)} = {kind}({names})")
        return f"v{len(lines) - 1}"

    def bent(x):
        small, large = int(random.integers(2, 6)), int(random.integers(20, 90))
        steps = [
            lambda: x,
            lambda: node("Add", bent(x), small),
            lambda: node("Sub", bent(x), small),
            lambda: node("Mul", node("Div", bent(x), small), small),
            lambda: node("Sub", x, node(f"Mod<fmod={small % 2}>", bent(x), small)),
            lambda: node("Max", bent(x), large),
            lambda: node("Min", bent(x), node("Add", x, small) if small > 2 else large),
            lambda: node("Where", node("Less", node("Mod", x, large), small), bent(x), x),
            lambda: node("Where", node("Greater", x, large), bent(x), x),
        ]
        return steps[max(random.integers(-4, len(steps)), 0)]()

    low, high = (
        node("Less", bent("q"), node("Add", bent("p"), 4)),
        node("Less", bent("p"), bent("q")),
    )
    node("Or", node("And", low, high), node("Equal", "p", "q"))
    return masked(" ".join(lines) + f" seen = Identity(v{len(lines) - 1})", -1e9, **numbers)


def test_random_masks_stream_exactly_or_are_refused():
    count, streamed = int(os.environ.get("LOOPWISE_SEEDS", 20)), 0
    for seed in range(count):
        try:
            stream = Streamed(random_mask(seed), chunk=7)
        except lw.StreamError:
            continue
        stream.check_lengths([5, 400])
        streamed += 1
    assert streamed > count * 2 // 3
