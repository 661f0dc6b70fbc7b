"""Attributes and opsets that the standard's own cases leave out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference


def check(body, shape, opset=19, outputs="float y", **weights):
    """At three lengths, so that the specialised and the general code both run."""
    leading = "".join(f"{size}, " for size in shape[:-1])
    model = parse(f"g (float[{leading}T] x) => ({outputs}) {{ {body} }}", opset, **weights)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    compiled = lw.compile(model)
    for extra in (0, 5, 18):
        feeds = {"x": noise(*shape[:-1], shape[-1] + extra)}
        assert_close(compiled.run(feeds), reference(model, feeds))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_automatic_padding(mode, stride):
    attributes = f'auto_pad = "{mode}", strides = [{stride}]'
    check(f"y = Conv <{attributes}> (x, w)", (2, 3, 9), w=noise(5, 3, 4))
    check(f"y = ConvTranspose <{attributes}> (x, w)", (2, 3, 9), w=noise(3, 5, 4))
    check(f"y = AveragePool <{attributes}, kernel_shape = [4]> (x)", (2, 3, 9))


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(1, 3, 1), (2, 5, 1), (7, 3, 1), (8, 4, 1), (3, 2, 3)]
)
def test_transposed_convolution_phases(taps, stride, dilation):
    attributes = (
        f"strides = [{stride}], dilations = [{dilation}], pads = [1, 0], output_padding = [1]"
    )
    check(f"y = ConvTranspose <{attributes}, group = 2> (x, w)", (1, 4, 5), w=noise(4, 3, taps))


def test_transposed_convolution_keeps_infinity_in_its_place():
    model = parse(
        "g (float[1, 1, 4] x) => (float[1, 1, 9] y) { y = ConvTranspose <strides = [2]> (x, w) }",
        w=np.ones((1, 1, 3), np.float32),
    )
    feeds = {"x": np.float32([[[1, np.inf, 1, 1]]])}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))


def test_three_dimensional_convolution():
    body = "y = Conv <pads = [1, 0, 2, 0, 1, 1], strides = [1, 2, 1]> (x, w)"
    check(body, (1, 2, 3, 5, 4), w=noise(17, 2, 2, 3, 3))


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices(order):
    attributes = f"kernel_shape = [2, 3], pads = [1, 1, 0, 2], storage_order = {order}"
    check(f"y, i = MaxPool <{attributes}> (x)", (2, 3, 4, 5), outputs="float y, int64 i")


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "kind", ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"]
)
def test_resize(mode, kind):
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{kind}"'
    check(f'y = Resize <{attributes}> (x, "", s)', (1, 2, 4, 6), s=np.float32([1, 1, 2, 0.75]))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Slice <starts = [1], ends = [-1], axes = [2]> (x)"),
        (7, "y = Pad <pads = [0, 1, 2, 0, 0, 1], value = 1.5> (x)"),
        (7, "y = Clip <min = -0.5> (x)"),
        (7, 'y = Upsample <scales = [1.0, 1.0, 2.0], mode = "nearest"> (x)'),
        (9, "a = Unsqueeze <axes = [0, 2]> (x) y = Squeeze <axes = [2]> (a)"),
        (11, "y = Softmax <axis = 1> (x)"),
        (11, "a, y = Split <axis = 1, split = [1, 2]> (x)"),
        (11, "y = ReduceSum <axes = [0, -1], keepdims = 0> (x)"),
        (13, "y = Flatten <axis = 2> (x)"),
    ],
)
def test_older_forms(opset, body):
    check(body, (2, 3, 6), opset)


RECURRENT = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}


@pytest.mark.parametrize(
    ("op", "direction"), list(itertools.product(RECURRENT, ["reverse", "bidirectional"]))
)
@pytest.mark.parametrize("units", [5, 40])
def test_recurrent_layers_with_every_input(op, direction, units):
    (gates, functions), count = RECURRENT[op], 1 + (direction == "bidirectional")
    names = ", ".join(['"HardSigmoid"', '"Softsign"', '"Tanh"'][:functions] * count)
    rest = ", h, p" if op == "LSTM" else ""
    model = parse(
        f"""g (float[T, 3, 4] x, int32[3] lengths) => (float[T, {count}, 3, {units}] y,
                                                       float[{count}, 3, {units}] last) {{
            y, last = {op} <hidden_size = {units}, direction = "{direction}", clip = 1.5,
                            activations = [{names}]> (x, w, r, b, lengths, h{rest})
        }}""",
        w=noise(count, gates * units, 4),
        r=noise(count, gates * units, units) / units,
        b=noise(count, 2 * gates * units),
        h=noise(count, 3, units),
        p=noise(count, 3 * units),
    )
    compiled = lw.compile(model)
    for steps in (1, 4, 9):
        feeds = {"x": noise(steps, 3, 4), "lengths": np.int32([steps, 1, (steps + 1) // 2])}
        assert_close(compiled.run(feeds), reference(model, feeds))


def test_long_sums_do_not_drift():
    model = parse("g (float[N] x) => (float[1] y) { y = ReduceMean(x) }")
    result = lw.compile(model).run({"x": np.full(5_000_000, 1.1, np.float32)})
    assert_close(result, {"y": np.float32([1.1])})


@pytest.mark.parametrize("body", ["Relu(x)", "Mul(x, zero)", "Max(zero, x)", "Min(x, x)", "Elu(x)"])
def test_nan_propagates(body):
    model = parse(f"g (float[3] x) => (float[3] y) {{ y = {body} }}", zero=np.float32(0))
    result = lw.compile(model).run({"x": np.float32([1, np.nan, -1])})["y"]
    assert np.isnan(result).tolist() == [False, True, False]


def test_integer_division_truncates_and_never_traps():
    model = parse("g (int32[5] a, int32[5] b) => (int32[5] y) { y = Div(a, b) }")
    feeds = {"a": np.int32([7, -7, 7, -(2**31), 0]), "b": np.int32([2, 2, -2, -1, 3])}
    assert lw.compile(model).run(feeds)["y"].tolist() == [3, -3, -3, -(2**31), 0]


def test_a_branch_meant_for_other_shapes_fails_only_when_taken():
    compiled = lw.compile(
        parse(
            """g (float[N] x, bool flag) => (float[N] y) {
                y = If (flag) <
                    then_branch = t () => (float[N] a) { a = Neg(x) },
                    else_branch = e () => (float[N] b) { b = Add(x, three) }>
            }""",
            three=np.float32([1, 2, 3]),
        )
    )
    assert compiled.run({"x": np.float32([1, 2]), "flag": True})["y"].tolist() == [-1, -2]
    assert compiled.run({"x": np.float32([1, 1, 1]), "flag": False})["y"].tolist() == [2, 3, 4]
    with pytest.raises(lw.LoopwiseError, match="do not broadcast"):
        compiled.run({"x": np.float32([1, 2]), "flag": False})


@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [((2, 35, 9, 17), (3, 3), 1), ((1, 3, 13, 40), (5, 5), 2), ((1, 48, 30), (17,), 1)],
)
def test_depthwise_filters_slide_over_their_tiles(shape, kernel, stride, target):
    attributes = f'group = {shape[1]}, strides = {[stride] * len(kernel)}, auto_pad = "SAME_UPPER"'
    body = f"a = Relu(x)  b = Conv <{attributes}> (a, w)  y = Conv(b, mix)"
    weights = {"w": noise(shape[1], 1, *kernel), "mix": noise(7, shape[1], *[1] * len(kernel))}
    check(body, shape, **weights)
