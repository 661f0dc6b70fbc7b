import numpy as np

from tests.ops.comparisons import check
from tests.support import noise


def test_determinants():
    awkward = np.float32([[[0, 1], [1, 0]], [[0, 1], [0, 2]], [[1, 2], [2, 4]]])
    check("Det", [noise(3, 5, 5)], [awkward], [noise(2, 9, 9)], [noise(2, 1, 1)])
