import numpy as np
import pytest

import loopwise as lw
from tests.support import noise, parse


@pytest.mark.parametrize("rows", [1, 30])
def test_long_products_round_as_short_ones_do(rows, target):
    model = parse("g (float[M, K] x, float[K, 40] w) => (float[M, 40] y) { y = MatMul(x, w) }")
    compiled = lw.compile(model)
    for depth in (3001, 4096, 129, 1):
        x, w = noise(rows, depth), noise(depth, 40)
        exact = x.astype(float) @ w
        assert np.std(compiled.run({"x": x, "w": w})["y"] - exact) < 3e-7 * exact.std()
