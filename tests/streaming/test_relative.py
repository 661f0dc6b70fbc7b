"""Relative positions from the centre of a table, however they are skewed."""

import numpy as np
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed, run
from tests.streaming.test_operators import LENGTHS, model
from tests.support import assert_close, noise

SKEWS = {
    "a Reshape with -1": "a = Pad(wide, front)  turn = Concat<axis=0>(second, back, size)"
    " b = Reshape(a, turn)  c = Slice(b, second, end, second)  like = Shape(wide)"
    " d = Reshape(c, like)  bias = Slice(d, first, size, third)",
    "a Gather": "last = Sub(n, one)  at = Sub(last, gap)  i = Unsqueeze(at, first)"
    " bias = GatherElements<axis=2>(wide, i)",
}


def conformer(skew, rows, behind=2, hidden=-1000):
    """Attention in chunks of two frames, behind a stride of two."""
    return model(
        "z = Slice(x, first, end, second, third)  s = Shape(z)  n = Gather(s, one)"
        " size = Unsqueeze(n, first)  start = Sub(centre, size)  stop = Add(centre, size)"
        " stop2 = Sub(stop, second)  window = Slice(table, start, stop2, second)"
        " wide = MatMul(z, window)  p = Range(zero, n, one)  q = Unsqueeze(p, second)"
        f" gap = Sub(q, p)  {SKEWS[skew]}  k = Transpose<perm=[0,2,1]>(z)  own = MatMul(z, k)"
        " scores = Add(own, bias)  pc = Div(p, two)  qc = Div(q, two)  far = Sub(qc, pc)"
        " late = Less(far, zero)  old = Greater(far, behind)  out = Or(late, old)"
        " masked = Where(out, hidden, scores)  w = Softmax(masked)  y = MatMul(w, z)",
        table=noise(2, 2 * rows - 1),
        centre=[rows],
        front=[0, 0, 1, 0, 0, 0],
        back=[-1],
        behind=behind,
        hidden=np.float32(hidden),
    )


@pytest.mark.parametrize("skew", SKEWS)
def test_it_streams_exactly(skew):
    for chunk in (4, 12):
        Streamed(conformer(skew, 40), chunk=chunk).check_lengths(LENGTHS)


@pytest.mark.parametrize("skew", SKEWS)
def test_the_stream_outlasts_the_table(skew):
    """A longer table with the same centre gives the offline result."""
    long = conformer(skew, 60)
    short = conformer(skew, 10)
    table = next(each for each in short.graph.initializer if each.name == "table")
    table.raw_data = noise(2, 119)[:, 50:69].tobytes()
    streamed, feeds = Streamed(short, chunk=4), {"x": noise(1, 101, 2)}
    assert streamed.chunks.lengths.maximum is None
    assert_close(streamed.run(feeds), run(Streamed(long, chunk=4).offline, feeds))


def test_scores_that_are_only_dimmed_are_not_hidden():
    with pytest.raises(lw.StreamError, match="attend to the last"):
        lw.to_streaming(conformer("a Gather", 10_000, hidden=-20), chunk=4)
