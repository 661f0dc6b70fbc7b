"""A computed 0 in the target of a Reshape copies a size, in the optimized model too."""

from itertools import product

import numpy as np
import pytest

import loopwise as lw
from tests.support import assert_close, parse, reference_session

SIZES = "a = Shape<end=1>(z)  b = Shape<start=1>(z)  ab = Mul(a, b)  a3 = Mul(a, three)"
TARGETS = ["a3, b", "b, a3", "b, three, a", "three, ab", "ab, three", "a, b, three", "b, one, a3"]
USES = {
    "measured": "r = Reshape(x, t)  y = Shape(r)",
    "reshaped again": "r = Reshape(x, t)  u = Unsqueeze(r, zero)  y = Shape(u)",
    "in a branch": "r = If<then_branch=p () => (float[] m) { m = Reshape(x, t) },"
    " else_branch=q () => (float[] n) { e = Neg(x)  n = Reshape(e, t) }>(c)  y = Shape(r)",
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("source", ["A,3,B", "N"])
def test_empty_results_keep_their_shape(source, use):
    compared = 0
    for target in TARGETS:
        original = parse(
            f"g (float[{source}] x, float[A,B] z, bool c) => (int64[?] y)"
            f" {{ {SIZES}  t = Concat<axis=0>({target})  {USES[use].replace('float[] ', '')} }}",
            zero=[0],
            one=[1],
            three=[3],
        )
        before, after = map(reference_session, (original, lw.optimize(original)))
        for a, b, n in product((0, 1, 2), (0, 1, 2), (0, 3, 6) if source == "N" else [None]):
            x = np.zeros((a, 3, b) if n is None else n, np.float32)
            feeds = {"x": x, "z": np.zeros((a, b), np.float32), "c": np.array(True)}
            try:
                (expected,) = before.run(None, feeds)
            except Exception:  # The sizes do not fit.
                continue
            assert_close({"y": after.run(None, feeds)[0]}, {"y": expected})
            compared += 0 in (a, b)
    assert compared


def test_a_size_that_cannot_be_zero_is_still_seen_through():
    original = parse(
        "g (float[N] x, float[T] z) => (int64[1] y, float[?] w) { w = Pad(z, crop)"
        " v = Shape(w)  t = Add(v, one)  r = Reshape(x, t)  y = Shape(r) }",
        crop=[-1, 0],
        one=[1],
    )
    assert "Reshape" not in {node.op_type for node in lw.optimize(original).graph.node}
