import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import integers, one_node
from tests.support import noise


def compiled(op, operands, **options):
    return lw.compile(one_node(op, operands, **options)[0])


@pytest.mark.parametrize("opset", [9, 21])
def test_non_zero(opset):
    arrays = [integers(-1, 2, 3, n, 2, dtype=np.float32) for n in (4, 4, 0, 50, 9)]
    arrays[1] = np.zeros_like(arrays[1])
    arrays[4][0, 0] = np.nan, -0.0
    model = compiled("NonZero", arrays[:1], opset=opset)
    for x in arrays:
        np.testing.assert_array_equal(model.run({"x0": x})["y0"], np.nonzero(x), strict=True)


@pytest.mark.parametrize("axis", [None, -1])
def test_compress(axis):
    x = noise(2, 6)
    model = compiled("Compress", [x, [True]], axis=axis)
    for mask in ([True, False, True], [False] * 6, [True] * 6, [False, True]):
        y = model.run({"x0": x, "x1": np.array(mask)})["y0"]
        np.testing.assert_array_equal(y, np.compress(mask, x, axis), strict=True)
    with pytest.raises(lw.FeedError, match="out of range"):
        model.run({"x0": x, "x1": np.ones(13, bool)})
