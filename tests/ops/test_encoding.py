import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import check, integers, run
from tests.support import noise


@pytest.mark.parametrize("axis", [0, -1])
def test_one_hot(axis):
    sets = [[integers(-7, 7, 2, n), 5, np.float32([2, -1])] for n in (9, 20)]
    check("OneHot", *sets, axis=axis, fixed=[1])


def test_eye_like():
    check("EyeLike", [noise(3, 5)], [noise(20, 4)], k=-1, dtype=7)


def test_bit_cast_needs_equal_widths():
    x = noise(37)
    np.testing.assert_array_equal(run("BitCast", [x], opset=26, to=12)[0], x.view(np.uint32))
    with pytest.raises(lw.LoopwiseError, match="width"):
        run("BitCast", [x], opset=26, to=7)


def test_dropout_that_drops_nothing():
    check("Dropout", [noise(3), np.float32(0.5), False], outputs=2)
    check("Dropout", [noise(3), np.float32(0), True], outputs=2)
