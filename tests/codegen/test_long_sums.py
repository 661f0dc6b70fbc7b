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


@pytest.mark.parametrize(("rows", "terms", "columns"), [(33, 17, 33), (1, 200, 145), (29, 90, 67)])
def test_equal_terms_give_equal_bits_in_every_tile(rows, terms, columns, target):
    text = f"g (float[{rows}, {terms}] a, float[{terms}, {columns}] b) => (float[?, ?] y)"
    feeds = {"a": noise(1, terms).repeat(rows, 0), "b": noise(terms, 1, seed=1).repeat(columns, 1)}
    y = lw.compile(parse(text + "{ y = MatMul(a, b) }")).run(feeds)["y"]
    assert len(np.unique(y)) == 1
