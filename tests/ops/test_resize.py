import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import check, one_node, run
from tests.support import noise, reference

FLOOR = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}


def scaled(scale, *lengths):
    return [[noise(1, 1, length), None, np.float32([1, 1, scale])] for length in lengths]


@pytest.mark.parametrize("scale", [0.2, 1 / 3, 0.1, 0.7, 1 / 7, 1.2, 10 / 3, 1 / 41, 0.7371])
def test_nearest_picks_the_samples_and_the_length_that_float32_gives(scale):
    check("Resize", *scaled(scale, 50, 210, 41, 82, 2000, 123_000), fixed=(2,), **FLOOR)


@pytest.mark.parametrize("rounding", ["ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("kind", ["half_pixel", "half_pixel_symmetric"])
def test_ties_of_a_rounded_scale(rounding, kind):
    options = {"nearest_mode": rounding, "coordinate_transformation_mode": kind}
    check("Resize", *scaled(1.1, 30, 900, 4410), fixed=(2,), **options)


@pytest.mark.parametrize("scale", [0.1, 1 / 300, 0.7, 1.1, 160 / 441])
def test_long_interpolation_does_not_drift(scale):
    check("Resize", *scaled(scale, 900, 150_000), fixed=(2,), mode="linear")


@pytest.mark.parametrize("scale", [300, 1 / 300, 3, 0.7])
def test_linear_weights_have_the_bits_of_onnx_runtime(scale):
    operands = [1e5 + 100 * noise(2, 900), None, np.float32([1, scale])]
    model, feeds = one_node("Resize", operands, fixed=(2,), mode="linear")
    # ONNX Runtime sums the halves of the last row twice, which rounds more.
    expected = reference(model, feeds)["y0"][0]
    np.testing.assert_array_equal(lw.compile(model).run(feeds)["y0"][0], expected)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_result_of_the_same_shape_is_a_copy(mode):
    check("Resize", *scaled(1.1, 5, 20, 9), fixed=(2,), mode=mode, nearest_mode="ceil")


@pytest.mark.parametrize(("size", "outputs"), [(21, 3), (2, 82), (26, 22), (14, 46), (30, 9)])
def test_given_sizes_are_exact_unless_both_runtimes_agree(size, outputs):
    at, scale = np.arange(outputs, dtype=np.float32), np.float32(outputs) / np.float32(size)
    divided, multiplied = np.floor(at / scale), np.floor(at * np.float32(size / outputs))
    expected = np.where(divided == multiplied, divided, np.arange(outputs) * size // outputs)
    operands = [np.arange(size, dtype=np.float32), None, None, np.int64([outputs])]
    np.testing.assert_array_equal(run("Resize", operands, fixed=(3,), **FLOOR)[0], expected)


@pytest.mark.parametrize("scale", [0.2, 1 / 7, 1.1])
def test_a_constant_is_resized_as_a_feed_is(scale):
    (operands,) = scaled(scale, 700)
    folded = run("Resize", operands, fixed=(0, 2), **FLOOR)
    np.testing.assert_array_equal(folded, run("Resize", operands, fixed=(2,), **FLOOR))


@pytest.mark.parametrize(("op", "opset", "scale"), [("Upsample", 9, 1.2), ("Resize", 10, 0.2)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_forms(op, opset, scale, mode):
    operands = [[x, scales] for x, _, scales in scaled(scale, 40, 900)]
    check(op, *operands, opset=opset, fixed=(1,), mode=mode)


@pytest.mark.parametrize("outputs", [7, 333])
def test_a_long_signal_is_interpolated_to_a_given_size_in_float32(outputs):
    operands = [[noise(1, 1, n), None, None, np.int64([1, 1, outputs])] for n in (48_000, 70_001)]
    check("Resize", *operands, fixed=(3,), mode="linear")
