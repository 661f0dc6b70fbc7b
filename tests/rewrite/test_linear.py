"""Folds into weights that must be declined, since their rounding would show."""

import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import standard
from tests.support import assert_close, noise, parse


def check(body, x, result="float", **weights):
    model = parse(f"g (float{list(x.shape)} x) => ({result}[?,?] y) {{ {body} }}", **weights)
    expected = standard(model, {"x": x})
    assert_close(lw.compile(model).run({"x": x}), expected)
    assert_close(standard(lw.optimize(model), {"x": x}), expected)


@pytest.mark.parametrize("product", ["MatMul", "Gemm"])
@pytest.mark.parametrize(
    "standardized", ["y = BatchNormalization(p, one, zero, m, v)", "d = Sub(p, m) y = Div(d, v)"]
)
def test_a_large_mean_is_taken_off_before_the_scale(product, standardized):
    numbers = {"one": 1, "zero": 0, "m": 1100, "v": 1e-4}
    stored = {name: np.float32([number]) for name, number in numbers.items()}
    x = 1000 + noise(50, 1) / 100
    check(f"p = {product}(x, w) {standardized}", x, w=np.float32([[1.1]]), **stored)


@pytest.mark.parametrize("count", [3, 7, 10, 41])
def test_a_quotient_of_whole_sums_stays_whole(count):
    x = np.arange(500, dtype=np.float32)[:, None].repeat(count, 1)
    weights = {"w": np.ones((count, 1), np.float32), "n": np.float32(count)}
    check("p = MatMul(x, w) q = Div(p, n) y = Cast<to=7>(q)", x, "int64", **weights)


def test_a_difference_is_taken_before_the_scale():
    weights = {"w": np.float32([[1], [-1]]), "k": np.float32(333.3)}
    check("p = MatMul(x, w) y = Mul(p, k)", 1000 + noise(50, 2) / 100, **weights)


def test_terms_that_cancel_do_not_overflow():
    weights = {"w": np.float32([[1], [-1]]), "k": np.float32(2.0**120)}
    check("p = MatMul(x, w) y = Mul(p, k)", np.float32([[1000, 1000], [3, 2]]), **weights)
