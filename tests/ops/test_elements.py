import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import check, integers, run, standard
from tests.support import noise


@pytest.mark.parametrize("axis", [0, -1])
def test_gather_elements(axis):
    sets = [[noise(5, n, 5), integers(-5, 5, 4, n - 1, 3, dtype=np.int32)] for n in (4, 20, 2)]
    check("GatherElements", *sets, axis=axis)


@pytest.mark.parametrize("reduction", ["add", "mul", "max"])
def test_scatter_elements_combines_repeats(reduction):
    sets = [[noise(3, 4), integers(-4, 4, 2, n), noise(2, n)] for n in (9, 33)]
    check("ScatterElements", *sets, axis=1, reduction=reduction)


@pytest.mark.parametrize("batch_dims", [0, 1])
def test_gather_nd(batch_dims):
    sets = [[noise(3, 4, 5, n), integers(-3, 3, 3, n, 2)] for n in (2, 19)]
    check("GatherND", *sets, batch_dims=batch_dims)


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 4]), ("circular", [-3, 13])])
def test_tensor_scatter(mode, starts):
    sets = [[noise(2, 2, 7, 5), noise(2, 2, n, 5), starts] for n in (3, 1)]
    check("TensorScatter", *sets, opset=24, mode=mode, against=standard)


def test_reverse_sequence():
    check("ReverseSequence", *([noise(n, 3, 2), [n, 1, 3]] for n in (4, 21)))


X = noise(2, 3)
OUT_OF_RANGE = [
    ("GatherElements", [X, [[2, 0, 0]]], {}),
    ("GatherElements", [noise(0, 3), [[0, 0, 0]]], {}),
    ("GatherND", [X, [[0, -4]]], {}),
    ("ScatterElements", [X, [[0, -3, 0]], X[:1]], {}),
    ("TensorScatter", [X, X[:, :2], [0, 2]], {"axis": 1, "opset": 24}),
    ("TensorScatter", [X, X[:, :2], [0, 2**63 - 1]], {"axis": 1, "opset": 24}),
    ("ReverseSequence", [X, [1, 3, 1]], {}),
    ("ReverseSequence", [X, [1, -1, 1]], {}),
    ("MaxUnpool", [X[None], np.full((1, 2, 3), 8)], {"kernel_shape": [2]}),
]


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(("op", "operands", "options"), OUT_OF_RANGE)
def test_positions_are_checked(op, operands, options, is_constant):
    with pytest.raises(lw.LoopwiseError, match="out of range"):
        run(op, operands, fixed=range(len(operands) * is_constant), **options)


def test_indices_must_lie_within_the_other_axes():
    with pytest.raises(lw.LoopwiseError, match="outgrow"):
        run("GatherElements", [X, [[0, 0, 0, 0]]])
