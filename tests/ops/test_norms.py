import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import check, run, standard
from tests.support import noise, parse

SETS = [[noise(2, 5, n, 4)] for n in (6, 19)]


@pytest.mark.parametrize("p", [1, 2, 3])
def test_lp_pools(p):
    check("LpPool", *SETS, p=p, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1])
    check("GlobalLpPool", *SETS, p=p)


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization(p):
    check("LpNormalization", *SETS, [np.zeros((1, 1, 2, 2), np.float32)], p=p, axis=2)


def test_lp_normalization_of_extremes():
    (y,) = run("LpNormalization", [np.array([[3e30, 4e30], [3e-30, 4e-30]], np.float32)])
    np.testing.assert_allclose(y, [[0.6, 0.8]] * 2, rtol=1e-6)


def test_local_response():
    check("LRN", *SETS, size=3, alpha=0.7)
    check("LRN", SETS[0], size=4, alpha=0.7, beta=0.4, against=standard)


def test_log_softmax_keeps_its_digits_near_zero():
    x = np.float32([[0, -18, -40], [5, 5, -30], [-np.inf, 2, -50], [1, 2, 3]])
    model = parse("g (float[4, 3] x) => (float[4, 3] y) { y = LogSoftmax(x) }")
    gaps = x.astype(float) - x.max(1, keepdims=True)
    exact = gaps - np.log1p(np.exp(np.sort(gaps)[:, :-1]).sum(1, keepdims=True))
    np.testing.assert_allclose(lw.compile(model).run({"x": x})["y"], exact, rtol=1e-5)
    np.testing.assert_allclose(lw.compile(model, constants={"x": x}).run({})["y"], exact, rtol=1e-5)
