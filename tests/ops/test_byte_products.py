import itertools

import numpy as np
import pytest

import loopwise as lw
from loopwise.targets.catalog import TARGETS
from tests.programs import ARM_WITH_PRODUCTS, assembly_of, hottest_loop, program_of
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
@pytest.mark.parametrize(("depth", "groups"), [(3, 1), (16, 1), (1, 10), (2, 4), (7, 2), (8, 5)])
def test_convolutions_are_exact(left, right, depth, groups, target):
    w, x = any_bytes(right, 20, depth, 3, 2), any_bytes(left, 2, depth * groups, 5, 9)
    attributes, zeros = (
        f"<pads = [1, 2, 0, 1], strides = [1, 2], group = {groups}>",
        any_bytes(right, 20),
    )
    integer = f"""g ({left}[2, C, 5, 9] x) => (int32[A, B, H, W] y) {{
        y = ConvInteger {attributes} (x, w, a, b) }}"""
    real = f"g (float[2, C, 5, 9] x) => (float[A, B, H, W] y) {{ y = Conv {attributes} (x, w) }}"
    centred = np.float32(w) - zeros.reshape(-1, 1, 1, 1)
    expected = reference(parse(real, w=centred), {"x": np.float32(x) - 9})["y"]
    model = parse(integer, w=w, a=np.array(9, left), b=zeros)
    assert_close(lw.compile(model).run({"x": x}), {"y": expected.astype(np.int32)})


def byte_layer(rows, depth=301, columns=192):
    text = f"""g (uint8[{rows}, {depth}] x) => (int32[{rows}, {columns}] y) {{
        y = MatMulInteger(x, w) }}"""
    return parse(text, w=(w := any_bytes("int8", depth, columns))), w


@pytest.mark.parametrize("rows", [1, 7, 70])
def test_large_weights_stay_bytes_unless_many_rows_use_them(rows, target):
    (model, w), x = byte_layer(rows), any_bytes("uint8", rows, 301)
    assert_close(lw.compile(model).run({"x": x}), {"y": x.astype(np.int32) @ w})
    assert program_of(model, target=target).weight_bytes < w.size * (1.1 if rows < 64 else 2.1)


def test_both_factors_may_be_fed_at_any_depth(target):
    compiled = lw.compile(
        parse("g (int8[5, K] x, uint8[K, 9] w) => (int32[5, 9] y) { y = MatMulInteger(x, w) }")
    )
    for depth in (6, 1, 0, 35, 64):
        x, w = any_bytes("int8", 5, depth), any_bytes("uint8", depth, 9)
        assert_close(compiled.run({"x": x, "w": w}), {"y": x.astype(np.int32) @ w})


@pytest.mark.parametrize(
    ("machine", "instruction", "most"),
    [
        (TARGETS["avx2"], "vpmaddwd", 3),
        (TARGETS["avx512"], "vpmaddwd", 2.8),
        (TARGETS["neon"], "smlal", 2.1),
        (ARM_WITH_PRODUCTS, "sdot", 1.7),
    ],
)
def test_few_instructions_go_with_each_product(machine, instruction, most):
    loop = hottest_loop(assembly_of(byte_layer(96, 256)[0], machine), instruction)
    assert len(loop) <= most * sum(line.startswith(instruction) for line in loop), loop


@pytest.mark.parametrize(
    ("product", "shape", "weights", "axis"),
    [
        ("MatMul(a, b)", [2, 5, 64], (64, 32), 1),
        ("Gemm <transB = 1> (a, b, bias)", [5, 64], (32, 64), 0),
        ("Conv <pads = [1, 1]> (a, b, bias)", [1, 16, 9], (32, 16, 3), 0),
        ("Conv <group = 2> (a, b, bias)", [1, 32, 9], (32, 16, 3), 0),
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
    plans = (program_of(model, target=ARM_WITH_PRODUCTS, skip=s) for s in ("", "integer_products"))
    assert ["<i8*i8>" in str(plan) for plan in plans] == [True, False]
