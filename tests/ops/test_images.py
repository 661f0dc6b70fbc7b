import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import check, run
from tests.support import noise


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space(mode):
    check("DepthToSpace", *([noise(2, 8, 3, n)] for n in (5, 18)), blocksize=2, mode=mode)


def test_space_to_depth():
    check("SpaceToDepth", *([noise(2, 2, 3, n)] for n in (6, 21)), blocksize=3)
    with pytest.raises(lw.LoopwiseError, match="height or width"):
        run("SpaceToDepth", [noise(1, 1, 3, 4)], blocksize=3)


@pytest.mark.parametrize("stride", [1, 4])
def test_col2im_adds_overlapping_frames(stride):
    sets = [[noise(2, 32, n), [1, (n - 1) * stride + 13], [1, 16]] for n in (5, 40)]
    check("Col2Im", *sets, fixed=[2], strides=[1, stride], pads=[0, 1, 0, 2])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding, align_corners):
    operands = [noise(2, 2, 4, 5), noise(2, 3, 6, 2) * 2]
    check("GridSample", operands, mode=mode, padding_mode=padding, align_corners=align_corners)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_wild_coordinates_stay_inside_the_input(padding):
    grid = np.float32([np.nan, np.inf, -np.inf, 1e30]).reshape(1, 4, 1)
    x = np.ones((1, 1, 3), np.float32)
    (y,) = run("GridSample", [x, grid], mode="nearest", padding_mode=padding)
    assert (y == (padding != "zeros")).all()
