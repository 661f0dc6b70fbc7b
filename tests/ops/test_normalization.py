import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import check, one_node, run
from tests.streaming.driver import Streamed
from tests.support import assert_close, noise, parse

ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)
# The operator, its other operands, its options, and the axes of [2, 2, 2, T] that it normalizes.
FORMS = {
    "group": ("GroupNormalization", [ONES, ZEROS], {"num_groups": 2}, (2, 3)),
    "group-18": (
        "GroupNormalization",
        [ONES[:2], ZEROS[:2]],
        {"num_groups": 2, "opset": 18},
        (2, 3),
    ),
    "instance": ("InstanceNormalization", [ONES, ZEROS], {}, (3,)),
    "layer": ("LayerNormalization", [ONES[:, None]], {"axis": 1}, (1, 2, 3)),
    "batch": (
        "BatchNormalization",
        [ONES, ZEROS, ZEROS, ONES],
        {"training_mode": 1, "outputs": 3},
        (0, 3),
    ),
    "mean-variance": ("MeanVarianceNormalization", [], {"axes": [0, 2]}, (0, 3)),
    "mean-variance-9": ("MeanVarianceNormalization", [], {"axes": [2], "opset": 9}, (3,)),
}


def hard_inputs():
    for length in (200, 1, 37, 3000):
        for offset, spread in ((-23.03, 0), (-23.03, 1e-3), (1000.1, 0.01), (1e6, 1), (0, 1)):
            yield np.float32(offset + spread * noise(2, 4, length))
    for place in (0, -1):
        x = noise(2, 4, 500)
        x[:, place, place] = 1e9
        yield x


@pytest.mark.parametrize("form", FORMS)
def test_nearly_constant_data_far_from_zero(form):
    op, parameters, options, axes = FORMS[form]
    fixed = range(1, len(parameters) + 1)
    model = lw.compile(one_node(op, [noise(2, 4, 5), *parameters], fixed=fixed, **options)[0])
    for x in hard_inputs():
        wide = x.astype(np.float64).reshape(2, 2, 2, -1)
        variance = wide.var(axes, keepdims=True)
        deviation = np.sqrt(variance + 1e-5) if parameters else np.sqrt(variance) + 1e-9
        expected = np.float32((wide - wide.mean(axes, keepdims=True)) / deviation)
        assert_close({"y": model.run({"x0": x})["y0"]}, {"y": expected.reshape(x.shape)})


def test_an_empty_first_run_costs_later_ones_no_digits():
    model = lw.compile(one_node("InstanceNormalization", [noise(2, 4, 5), ONES, ZEROS])[0])
    for length in (7, 0, 300, 0):
        x = np.full((2, 4, length), 1000.1, np.float32)
        assert not model.run({"x0": x, "x1": ONES, "x2": ZEROS})["y0"].any()


def test_a_mean_that_is_taken_off_constant_data_leaves_nothing():
    text = "g (float[3,T] x) => (float[3,T] y) { m = ReduceMean<axes=[1]>(x) y = Sub(x, m) }"
    x = np.full((3, 700), -23.03, np.float32)
    assert not lw.compile(parse(text, 13)).run({"x": x})["y"].any()


@pytest.mark.parametrize(("opset", "count"), [(18, 3), (21, 6)])
@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 5), (1, 6, 3, 4)])
def test_group_normalization_scales_by_group_or_by_channel(opset, count, shape):
    operands = [noise(*shape), noise(count), noise(count, seed=1)]
    x = operands[0].astype(np.float64).reshape(shape[0], 3, -1)
    unit = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5)
    expected = unit.reshape(shape[0], count, -1) * operands[1][:, None] + operands[2][:, None]
    (y,) = run("GroupNormalization", operands, opset=opset, num_groups=3)
    assert_close({"y": y}, {"y": np.float32(expected).reshape(shape)})


def test_groups_must_divide_the_channels():
    with pytest.raises(lw.ModelError, match="channels"):
        run("GroupNormalization", [noise(1, 4, 3), ONES, ZEROS], num_groups=3)


def test_mean_variance_normalization_of_images():
    check("MeanVarianceNormalization", [noise(2, 3, 4, 5)], [noise(1, 2, 9, 3)], opset=13)


@pytest.mark.parametrize(
    "call",
    ["GroupNormalization<num_groups=2>(x, gain, bias)", "MeanVarianceNormalization<axes=[1,2]>(x)"],
)
def test_frames_are_normalized_one_by_one_in_a_stream(call):
    text = f"g (float[T,4,3] x) => (float[T,4,3] y) {{ y = {call} }}"
    Streamed(parse(text, 21, gain=noise(4), bias=noise(4, seed=1)), chunk=2).check_lengths([5])
