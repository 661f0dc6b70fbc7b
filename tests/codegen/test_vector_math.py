import math

import numpy as np
import pytest

import loopwise as lw
from tests.support import parse

EXACT = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Erf": np.vectorize(math.erf),
}
SPECIAL = np.float32(
    [0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 3e38, -3e38, 88.72, 88.73, 1]
)


def run(op, x):
    return lw.compile(parse(f"g (float[N] x) => (float[N] y) {{ y = {op}(x) }}")).run({"x": x})["y"]


@pytest.mark.parametrize("op", EXACT)
def test_within_four_ulp_over_all_of_float32(op, target):
    everywhere = np.arange(0, 2**32, 30011, dtype=np.uint32).view(np.float32)
    x = np.concatenate([everywhere, np.linspace(-20, 20, 100_001, dtype=np.float32), SPECIAL])
    with np.errstate(all="ignore"):
        exact = EXACT[op](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    result, is_finite = run(op, x), np.isfinite(rounded)
    np.testing.assert_array_equal(result[~is_finite], rounded[~is_finite])
    # Sigmoid gives zero in place of its smallest denormal results.
    floor = 2.0**-126 if op == "Sigmoid" else 0
    ulp = np.maximum(np.spacing(abs(rounded[is_finite])).astype(np.float64), floor)
    assert (abs(result[is_finite] - exact[is_finite]) / ulp).max() <= 4


@pytest.mark.parametrize("op", ["Tanh", "Erf"])
def test_odd_functions_keep_the_sign_of_zero(op):
    assert np.signbit(run(op, np.float32([0, -0.0]))).tolist() == [False, True]


def test_sigmoid_reaches_its_limits():
    assert run("Sigmoid", np.float32([-np.inf, 0, np.inf])).tolist() == [0, 0.5, 1]
