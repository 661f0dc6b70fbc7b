import itertools

import numpy as np
import pytest

import loopwise as lw
from tests.programs import program_of
from tests.support import assert_close, noise, parse, reference

TYPES = list(itertools.product(["uint8", "int8"], repeat=2))


def any_bytes(dtype, *shape):
    """With the extremes, at which saturating instructions would go wrong."""
    values = np.random.default_rng(shape).choice([0, 127, 128, 255, 1, 77, 200], shape)
    return np.asarray(values).astype(np.uint8).view(dtype)


@pytest.mark.parametrize(("left", "right"), TYPES)
@pytest.mark.parametrize(("depth", "columns"), [(3, 1), (64, 48), (70, 21)])
def test_matrix_products_are_exact(left, right, depth, columns, target):
    w, zeros = any_bytes(right, depth, columns), any_bytes(right, columns)
    text = f"""g ({left}[2, N, {depth}] x, {left} a) => (int32[2, N, {columns}] y) {{
        y = MatMulInteger(x, w, a, b) }}"""
    compiled = lw.compile(parse(text, w=w, b=zeros))
    for rows in (1, 13):
        x, zero = any_bytes(left, 2, rows, depth), np.array(100, left)
        expected = (x.astype(np.int32) - 100) @ (w.astype(np.int32) - zeros)
        assert_close(compiled.run({"x": x, "a": zero}), {"y": expected})


@pytest.mark.parametrize(("left", "right"), TYPES)
@pytest.mark.parametrize("channels", [3, 16])
def test_convolutions_are_exact(left, right, channels):
    w, x = any_bytes(right, 20, channels, 3, 2), any_bytes(left, 2, channels, 5, 9)
    attributes = "<pads = [1, 2, 0, 1], strides = [1, 2]>"
    integer = f"""g ({left}[2, C, 5, 9] x) => (int32[A, B, H, W] y) {{
        y = ConvInteger {attributes} (x, w, a, b) }}"""
    real = f"g (float[2, C, 5, 9] x) => (float[A, B, H, W] y) {{ y = Conv {attributes} (x, w) }}"
    expected = reference(parse(real, w=np.float32(w) - 3), {"x": np.float32(x) - 9})["y"]
    model = parse(integer, w=w, a=np.array(9, left), b=np.array(3, right))
    assert_close(lw.compile(model).run({"x": x}), {"y": expected.astype(np.int32)})


@pytest.mark.parametrize(
    ("product", "shape", "weights", "axis"),
    [
        ("MatMul(a, b)", [2, 5, 64], (64, 32), 1),
        ("Gemm <transB = 1> (a, b, bias)", [5, 64], (32, 64), 0),
        ("Conv <pads = [1, 1]> (a, b, bias)", [1, 16, 9], (32, 16, 3), 0),
    ],
)
def test_dequantized_factors_stay_bytes(product, shape, weights, axis):
    model = parse(
        f"""g (float{shape} x) => (float[{", ".join("?" * len(shape))}] y) {{
            q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
            b = DequantizeLinear <axis = {axis}> (w, t, zeros)
            y = {product} }}""",
        s=np.float32(0.03),
        z=np.uint8(120),
        w=any_bytes("int8", *weights),
        t=abs(noise(32)) / 100,
        zeros=np.zeros(32, np.int8),
        bias=noise(32),
    )
    feeds = {"x": noise(*shape)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))
    assert (
        2 * program_of(model).weight_bytes < program_of(model, skip="integer_products").weight_bytes
    )
