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
    "Sin": np.sin,
    "Cos": np.cos,
    "Atan": np.arctan,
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
    ulp = np.spacing(abs(rounded[is_finite])).astype(np.float64)
    assert (abs(result[is_finite] - exact[is_finite]) / ulp).max() <= 4


@pytest.mark.parametrize("op", ["Tanh", "Erf", "Sin", "Atan"])
def test_odd_functions_keep_the_sign_of_zero(op):
    assert np.signbit(run(op, np.float32([0, -0.0]))).tolist() == [False, True]


def test_powers_are_within_one_ulp_and_exact_where_they_can_be(target):
    model = lw.compile(parse("g (float[N] x, float[N] e) => (float[N] y) { y = Pow(x, e) }"))
    bases = np.concatenate([np.arange(0, 2**32, 3000017, dtype=np.uint32).view("f4"), SPECIAL])
    bases[np.isnan(bases)] = np.nan  # Libraries differ on signalling ones.
    exponents = np.concatenate([np.float32([0.3, -0.7, 2.5, 3, -2, 41, 900, 5000]), SPECIAL])
    x, e = (each.ravel() for each in np.meshgrid(bases, exponents))
    with np.errstate(all="ignore"):
        exact = np.power(x.astype(float), e.astype(float)).astype(np.float32)
    result, is_number = model.run({"x": x, "e": e})["y"], ~np.isnan(exact)
    assert np.isnan(result[~is_number]).all()
    np.testing.assert_array_max_ulp(result[is_number], exact[is_number], 1)
    x, e = np.float32([2, 3, 10, 16, 7]), np.float32([20, 15, 7, 0.25, 0])
    assert model.run({"x": x, "e": e})["y"].tolist() == [2**20, 3**15, 10**7, 2, 1]


def test_sigmoid_reaches_its_limits():
    assert run("Sigmoid", np.float32([-np.inf, 0, np.inf])).tolist() == [0, 0.5, 1]


def test_gelu_is_as_close_as_its_spelled_out_sum_can_be(target):
    x = np.concatenate([np.linspace(-30, 30, 200_001, dtype=np.float32), SPECIAL])
    model = parse("g (float[N] x) => (float[N] y) { y = Gelu(x) }", opset=20)
    with np.errstate(all="ignore"):
        exact = x.astype(float) / 2 * (1 + EXACT["Erf"](x.astype(float) / math.sqrt(2)))
    result, is_finite = lw.compile(model).run({"x": x})["y"], np.isfinite(exact)
    np.testing.assert_array_equal(result[~is_finite], exact[~is_finite])
    assert (abs(result[is_finite] - exact[is_finite]) <= 3e-7 * abs(x[is_finite]) + 1e-45).all()
    np.testing.assert_allclose(result[is_finite], exact[is_finite], 1e-3, 1e-7)  # As ONNX's cases.
    assert not result[x < -13].any(where=is_finite[x < -13])


def test_softmax_gives_masked_scores_nothing(target):
    x = np.float32([[0, -1e4, -np.inf, -3e38, -80], [1, np.nan, 0, 0, 0], [-np.inf] * 5])
    y = lw.compile(parse("g (float[3, 5] x) => (float[3, 5] y) { y = Softmax(x) }")).run({"x": x})
    np.testing.assert_allclose(y["y"][0], [1, 0, 0, 0, math.exp(-80)], rtol=1e-6)
    assert np.isnan(y["y"][1:]).all()
