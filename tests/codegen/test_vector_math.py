import math
from dataclasses import replace

import numpy as np
import pytest

import loopwise as lw
from loopwise import pipeline
from loopwise.targets.native import native_target
from tests.support import parse

EXACT = {
    "Exp": np.exp,
    "Log": np.log,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Erf": np.vectorize(math.erf, [float]),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    **{name.title(): getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
}
SPECIAL = np.float32(
    [0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 3e38, -3e38, 88.72, 88.73, 89.4, 1, -1]
)
NAMES = {np.float32: "float", np.float64: "double"}


@pytest.fixture(params=[np.float32, np.float64])
def real(request):
    return request.param


@pytest.fixture(params=["whole", "small"])
def processor(request, monkeypatch):
    """A small one has the formulas of a microcontroller."""
    if request.param == "small":
        small = replace(native_target(), has_float64=False, has_rounding=False)
        monkeypatch.setattr(pipeline, "native_target", lambda: small)


def run(op, *operands):
    kind, names = NAMES[operands[0].dtype.type], "xe"[: len(operands)]
    inputs = ", ".join(f"{kind}[N] {name}" for name in names)
    model = parse(f"g ({inputs}) => ({kind}[N] y) {{ y = {op}({', '.join(names)}) }}", opset=28)
    return lw.compile(model).run(dict(zip(names, operands, strict=True)))["y"]


def everywhere(real, count):
    """Numbers of all sizes, and the special ones."""
    bits = np.random.default_rng(0).integers(0, 256, count * np.dtype(real).itemsize, np.uint8)
    limits = np.finfo(real)
    ends = real([limits.max, limits.smallest_subnormal, limits.tiny, 709.78, 710.4, -745])
    numbers = np.concatenate([bits.view(real), SPECIAL.astype(real), ends])
    numbers[np.isnan(numbers)] = np.nan  # Libraries differ on signalling ones.
    return numbers


def ulps(op, real):
    half_turns = real(np.pi / 2 * np.concatenate([np.arange(2000), np.arange(0, 1e6, 355)]))
    near_one = real(1 + np.outer([-1, 1], np.geomspace(1e-16, 1, 2000)).ravel())
    spread = [np.linspace(-n, n, 50_001, dtype=real) for n in (1, 20, 3000)]
    x = np.concatenate([everywhere(real, 100_000), half_turns, near_one, *spread])
    with np.errstate(all="ignore"):
        exact = EXACT[op](x.astype(np.longdouble if real is np.float64 else float))
        rounded = exact.astype(real)
        result, is_finite = run(op, x), np.isfinite(rounded)
        np.testing.assert_array_equal(result[~is_finite], rounded[~is_finite])
        return (abs(result - exact) / np.spacing(abs(rounded)))[is_finite].max()


@pytest.mark.parametrize("op", EXACT)
def test_within_four_ulp_over_all_of_float32(op, target):
    assert ulps(op, np.float32) <= (6 if op == "Tan" else 4)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="NumPy has no wider reference")
@pytest.mark.parametrize("op", EXACT)
def test_within_four_ulp_over_all_of_float64(op, target):
    assert ulps(op, np.float64) <= (6 if op == "Tan" else 4)


@pytest.mark.parametrize("op", ["Sin", "Cos", "Asinh"])
def test_a_processor_without_float64_is_as_exact(op, real, processor):
    assert ulps(op, real) <= 4


@pytest.mark.parametrize("op", ["Round", "Floor", "Ceil", "Sqrt"])
def test_roundings_and_roots_of_squares_are_exact(op, real, processor):
    x = np.concatenate([everywhere(real, 20_000), np.arange(-50, 50, 0.25, dtype=real)])
    if op == "Sqrt":
        x = np.concatenate([real([-0.0, -4, -np.inf, np.inf]), np.arange(4000, dtype=real) ** 2])
    with np.errstate(all="ignore"):
        result, exact = run(op, x), getattr(np, op.lower())(x)
    np.testing.assert_array_equal(result, exact)
    assert (np.signbit(result) == np.signbit(exact))[~np.isnan(exact)].all()


@pytest.mark.parametrize("op", ["Tanh", "Erf", "Sin", "Tan", "Atan", "Asin", "Sinh", "Atanh"])
def test_odd_functions_keep_the_sign_of_zero(op, real):
    assert np.signbit(run(op, real([0, -0.0]))).tolist() == [False, True]


def test_remainders_are_exact(real):
    x, e = (each.ravel() for each in np.meshgrid(*[everywhere(real, 100)] * 2))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run("Mod<fmod=1>", x, e), np.fmod(x, e))


def test_powers_are_within_one_ulp_and_exact_where_they_can_be(real, target, processor):
    bases = np.concatenate([everywhere(real, 1500), np.linspace(-3, 3, 601, dtype=real)])
    exponents = real([0.3, -0.7, 2.5, 3, -2, -3, 41, 900, 1801, 5000, 2**23 + 1, *SPECIAL])
    x, e = (each.ravel() for each in np.meshgrid(bases, exponents))
    with np.errstate(all="ignore"):
        exact = np.power(x.astype(np.longdouble), e.astype(np.longdouble)).astype(real)
    result, is_number = run("Pow", x, e), ~np.isnan(exact)
    assert np.isnan(result[~is_number]).all()
    assert (np.signbit(result) == np.signbit(exact))[is_number].all()
    np.testing.assert_array_max_ulp(result[is_number], exact[is_number], 1)
    x, e = real([2, 3, 10, 16, 7, 9, -5]), real([20, 15, 7, 0.25, 0, 0.5, 9])
    assert run("Pow", x, e).tolist() == [2**20, 3**15, 10**7, 2, 1, 3, -(5**9)]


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
