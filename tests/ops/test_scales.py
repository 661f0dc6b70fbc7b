from fractions import Fraction

import numpy as np
import pytest

from loopwise.graph import Symbol, dims
from loopwise.graph.context import Assumptions, Context
from loopwise.ops.scales import meant_ratio, rounded_size, stored


@pytest.mark.parametrize("ratio", ["1/5", "1/300", "160/441", "7371/10000", "10/3"])
def test_the_meant_ratio_is_found(ratio):
    assert meant_ratio(stored(Fraction(ratio))) == Fraction(ratio)


@pytest.mark.parametrize("scale", [0.9, 1 / 7, 1 / 41, 441 / 160, 0.7371, np.pi, 1e-5])
@pytest.mark.parametrize("example", [41, 160, 1000, 41 * 160 * 30, 2_000_001])
def test_a_size_is_right_wherever_its_assumptions_hold(scale, example):
    length, sizes = Symbol(), np.arange(max(example - 50_000, 0), example + 50_000)
    assumptions = Assumptions({length: example})
    context = Context({}, lambda *_: None, assumptions=assumptions)
    size = rounded_size(context, length, stored(Fraction(scale)))
    for condition in assumptions.nonnegative:
        sizes = sizes[dims.evaluate(condition, {length: sizes}) >= 0]
    expected = (sizes.astype(np.float32) * np.float32(scale)).astype(np.int64)
    assert example in sizes
    np.testing.assert_array_equal(dims.evaluate(size, {length: sizes}), expected)
