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


def test_one_element_holds_for_all_steps():
    model = parse(
        "g (float[8] x, float[8] h, int64 sr) => (float[8] y, float[8] n) {"
        "  k = Cast <to = 1> (sr)  y = Mul(x, k)  n = Add(h, x) }"
    )
    stream = lw.stream(model, state={"h": "n"})
    batch = stream.batch()
    for steps in (1, 1, 3, 0, 1, 3):
        feeds = {"x": (x := noise(steps, 8)), "sr": np.array([3])}
        assert_close(stream.push(feeds), {"y": 3 * x})
        assert_close(batch.push(dict.fromkeys("ab", feeds))["b"], {"y": 3 * x})
