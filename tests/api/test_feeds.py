"""A scalar input takes an array of one element."""

import numpy as np
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse

MODEL = parse("g (float[T] x, int64 sr) => (float[T] y) { k = Cast <to = 1> (sr)  y = Mul(x, k) }")
X = noise(8)


@pytest.mark.parametrize("sr", [np.array([3]), np.array([[3]]), [3]])
def test_one_element_stands_for_a_scalar(sr):
    feeds, compiled = {"x": X, "sr": sr}, lw.compile(MODEL)
    stream = lw.stream(MODEL, time={"x": 0})
    for results in (
        *(compiled.run(feeds) for _ in range(2)),
        *(stream.push(feeds) for _ in range(2)),
        {"y": lw.InferenceSession(MODEL).run(None, feeds)[0]},
        lw.compile(MODEL, constants={"sr": sr}).run({"x": X}),
    ):
        assert_close(results, {"y": 3 * X})


def test_two_elements_do_not():
    with pytest.raises(lw.FeedError, match="needs 0 dimensions"):
        lw.compile(MODEL).run({"x": X, "sr": np.array([3, 3])})
