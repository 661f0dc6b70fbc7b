import numpy as np
import pytest

import loopwise as lw
from loopwise.kernel.program import kernels
from tests.ops.comparisons import check, integers, one_node, run
from tests.support import noise

HALF, STEP = np.float32(0.5), np.float32(0.013)


def octets(*shape, seed=0):
    return integers(0, 256, *shape, dtype=np.uint8, seed=seed)


def scales(*shape):
    return abs(noise(*shape)) / 50 + STEP


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_quantize_rounds_to_even_and_saturates(dtype):
    x = np.append(np.arange(-600, 600) / 4, [1e9, -1e9, np.inf, -np.inf]).astype(np.float32)
    check("QuantizeLinear", [x, HALF, dtype(3)])


@pytest.mark.parametrize(("shape", "block"), [((7,), 0), ((3, 3, 5), 3)])
def test_parameters_per_axis_and_block(shape, block):
    parameters = [scales(*shape), octets(*shape)]
    check("QuantizeLinear", [noise(3, 7, 5), *parameters], block_size=block)
    check("DequantizeLinear", [octets(3, 7, 5), *parameters], block_size=block, fixed=range(3))
    with pytest.raises(lw.LoopwiseError, match="sizes"):
        run("DequantizeLinear", [octets(3, 11, 5), *parameters], block_size=block)


def test_dynamic_quantization():
    sets = [[x] for x in (noise(3, 50), abs(noise(2, 9)), np.zeros((2, 2), np.float32))]
    check("DynamicQuantizeLinear", *sets, outputs=3)


def test_integer_matrix_products():
    sets = [[octets(2, n, 700), octets(700, 19), np.uint8(3), octets(19)] for n in (5, 1)]
    check("MatMulInteger", *sets, fixed=[1, 3])
    check("MatMulInteger", [octets(9), octets(2, 9, 4)])
    left, right = [octets(6, 33), STEP, np.uint8(120)], [octets(33, 9), scales(9), octets(9)]
    check("QLinearMatMul", [*left, *right, HALF, np.uint8(127)])


def test_a_zero_point_for_each_row():
    left, right, zeros = octets(4, 4), octets(4, 4, seed=1), octets(4)
    expected = (left.astype(np.int32) - zeros[:, None]) @ right
    np.testing.assert_array_equal(run("MatMulInteger", [left, right, zeros])[0], expected)


def test_integer_convolutions_pad_with_the_zero_point():
    options = {"pads": [2, 1], "strides": [2], "group": 2}
    sets = [[octets(2, 4, n), octets(6, 2, 3), np.uint8(9), np.uint8(130)] for n in (11, 40)]
    check("ConvInteger", *sets, fixed=[1], **options)
    x = [octets(2, 4, 30), STEP, np.uint8(121)]
    w = [octets(6, 2, 3), scales(6), np.full(6, 128, np.uint8)]
    bias = integers(-999, 999, 6, dtype=np.int32)
    check("QLinearConv", [*x, *w, STEP * 9, np.uint8(101), bias], fixed=range(1, 9), **options)


@pytest.mark.parametrize("seed", range(8))
def test_convolutions_of_few_channels(seed):
    random = np.random.default_rng(seed)
    channels, taps, rank = (1, 2, 3, 5)[seed % 4], int(random.integers(2, 12)), 1 + seed // 4
    strides, dilations = random.integers(1, 4, (2, rank)).tolist()
    window = {"strides": strides, "dilations": dilations, "pads": [seed % 3, 1] * rank}
    weights = octets(3, channels, *[2] * (rank - 1), taps)
    zeros = [np.uint8(9), np.uint8(130)][: seed % 3]
    sets = [[octets(2, channels, *[6] * (rank - 1), n), weights, *zeros] for n in (40, 51, 33)]
    check("ConvInteger", *sets, fixed=[1] if seed else [], **window)


@pytest.mark.parametrize(("op", "shape"), [("MatMulInteger", (9, 7)), ("ConvInteger", (7, 1, 9))])
def test_weights_that_fill_no_whole_word_are_packed_in_advance(op, shape):
    x = octets(2, 9) if op == "MatMulInteger" else octets(1, 1, 30)
    plan = lw.plan(one_node(op, [x, octets(*shape)], fixed=[1])[0], shapes={"x0": x.shape})
    buffers = {load.buffer for kernel in kernels(plan.program.commands) for load in kernel.reads}
    assert all(each.dtype == np.int32 for each in buffers if each.data is not None)
