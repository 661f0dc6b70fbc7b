import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import check, integers, run
from tests.support import noise


@pytest.mark.parametrize("k", [1, 5, 70])
@pytest.mark.parametrize(("dtype", "largest"), [(np.float32, 1), (np.float64, 0), (np.int32, 1)])
def test_top_k_keeps_ties_in_order(k, dtype, largest):
    sets = [[integers(-20, 20, 2, n, 3, dtype=dtype), [k]] for n in (70, 200, 129, 300)]
    check("TopK", *sets, outputs=2, fixed=[1], axis=1, largest=largest)


@pytest.mark.parametrize("copies", [1, 20])
def test_top_k_orders_special_numbers(copies):
    x = np.array([0.0, np.nan, -np.inf, -0.0, np.inf, -1, -np.nan] * copies, np.float32)
    values, places = run("TopK", [x, [x.size]], outputs=2, largest=0)
    np.testing.assert_array_equal(places, np.argsort(x, kind="stable"))
    assert values.tobytes() == x[places].tobytes()


def test_top_k_of_none_and_of_too_many():
    check("TopK", [noise(2, 3), [0]], outputs=2)
    check("TopK", [noise(2, 3)], outputs=2, opset=9, k=2)
    with pytest.raises(lw.LoopwiseError, match="larger than its axis"):
        run("TopK", [noise(2, 3), [4]], outputs=2)


@pytest.mark.parametrize("opset", [11, 13])
def test_hardmax(opset):
    sets = [[integers(0, 3, 2, n, 4, dtype=np.float32)] for n in (3, 18)]
    check("Hardmax", *sets, opset=opset, axis=1)
