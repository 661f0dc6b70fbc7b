import numpy as np
import pytest

from loopwise.graph import Weights
from loopwise.tools.quantize.formats import HALF, INT4, INT8, PRODUCT
from loopwise.tools.quantize.layers import WeightLayer
from loopwise.tools.quantize.moments import InputMoments
from loopwise.tools.quantize.rounding import encode
from tests.support import noise
from tests.tools.quantize.models import error


def layer_of(matrix):
    return WeightLayer("layer", "w", Weights.of(matrix), "Gemm", 1, 1, False, True)


def moments_of(rows):
    gram = (rows.T.astype(float) @ rows)[None]
    return InputMoments(len(rows), np.diag(gram[0])[None, None], gram)


def correlated(seed):
    return noise(1000, 12, seed=seed) @ noise(12, 96) + noise(1000, 96, seed=seed) / 4 + 2


@pytest.mark.parametrize("form", [INT8, INT4, PRODUCT])
def test_fitting_more_than_halves_the_error_on_other_inputs(form):
    matrix, x = noise(64, 96), correlated(1)
    plain, fitted = (
        x @ encode(layer_of(matrix), form, moments).decoded()[0].T
        for moments in (None, moments_of(correlated(0)))
    )
    expected = x @ matrix.T
    assert error(fitted, expected) < error(plain, expected) / 2
    assert abs((fitted - expected).mean(0)).max() < abs((plain - expected).mean(0)).max() / 2


@pytest.mark.parametrize("form", [INT8, PRODUCT])
def test_inputs_that_the_samples_leave_silent_are_still_served(form):
    matrix, rows = noise(64, 96), correlated(0)[:20]
    rows[:, 48:] = 0
    assert error(encode(layer_of(matrix), form, moments_of(rows)).decoded()[0], matrix) < 0.03


@pytest.mark.parametrize("form", [INT8, INT4, PRODUCT])
def test_each_row_has_its_own_scale_and_zeros_stay_zeros(form):
    matrix = noise(4, 96) * np.array([[0], [1e-12], [1], [1e12]], np.float32)
    zeros, *rows = encode(layer_of(matrix), form, moments_of(correlated(0))).decoded()[0]
    assert not zeros.any()
    assert max(map(error, rows, matrix[1:].astype(float))) < 0.2


def test_float16_declines_weights_beyond_its_range():
    assert encode(layer_of(noise(64, 96) * 1e5), HALF, None) is None
