import pickle
import subprocess

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.kernel.casts import bfloat16_bits
from loopwise.targets.catalog import TARGETS
from tests.programs import (
    ARM_WITH_PRODUCTS,
    X86_WITH_PRODUCTS,
    assembly_of,
    hottest_loop,
    program_of,
)
from tests.support import assert_close, noise, parse, reference
from tests.tools.export.tools import needs

BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
LOW = {"precision": "bfloat16"}
LAYERS = {
    "matrix": ("MatMul(x, w)", (2, 9, 67), (67, 80), 3),
    "transposed": ("Gemm <transB = 1> (x, w)", (9, 64), (77, 64), 2),
    "weights first": ("MatMul(w, x)", (65, 12), (70, 65), 2),
    "einsum": ('Einsum <equation = "bkt,nk->btn"> (x, w)', (2, 65, 9), (70, 65), 3),
    "filter": ("Conv <pads = [1, 2], strides = [2]> (x, w)", (1, 33, 21), (48, 33, 3), 3),
    "spread": ("ConvTranspose <strides = [3]> (x, w)", (1, 33, 9), (33, 64, 2), 3),
}


def rounded(x):
    return x.astype(BFLOAT16).astype(np.float32)


def layer(call, shape, rank, **weights):
    ports = f"(float[{', '.join(map(str, shape))}] x) => (float[{', '.join('?' * rank)}] y)"
    return parse(f"g {ports} {{ y = {call} }}", **weights)


def relative_error(actual, expected):
    return np.linalg.norm(actual["y"] - expected["y"]) / np.linalg.norm(expected["y"])


def test_rounding_is_to_nearest_and_keeps_what_is_not_finite():
    bits = np.random.default_rng(0).integers(0, 2**32, 4096, np.uint32)
    x = np.concatenate([bits, bits & 0xFFFF8000, np.uint32([0x7F800001, 0xFF800000, 2**32 - 1])])
    ours = bfloat16_bits(x.view(np.float32)).view(BFLOAT16).astype(np.float32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ours, rounded(x.view(np.float32)))


@pytest.mark.parametrize("name", LAYERS)
def test_layers_round_their_operands_and_nothing_else(name, target):
    call, shape, sizes, rank = LAYERS[name]
    x, w = noise(*shape), noise(*sizes)
    model = layer(call, shape, rank, w=w)
    given = rounded(x) if target.dot_product("bf16*bf16") else x
    expected = reference(layer(call, shape, rank, w=rounded(w)), {"x": given})
    assert_close(lw.compile(model, **LOW).run({"x": x}), expected)
    for machine in (target, X86_WITH_PRODUCTS):
        sizes = [program_of(model, target=machine, **kind).weight_bytes for kind in (LOW, {})]
        assert sizes[0] < 0.62 * sizes[1]


def attention(length="T"):
    return parse(
        f"""g (float[2, {length}, 32] q, float[2, 32, {length}] k, float[2, {length}, 32] v)
            => (float[2, {length}, 32] y) {{
            s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }}"""
    )


def test_attention_of_any_length():
    compiled = lw.compile(attention(), **LOW)
    for length in (16, 33, 1, 2, 401):
        q, k, v = noise(3, 2, length, 32) / 2
        feeds = {"q": q, "k": k.swapaxes(1, 2), "v": v}
        assert relative_error(compiled.run(feeds), reference(attention(), feeds)) < 6e-3


def test_attention_uses_pairs_twice_and_keeps_no_full_matrix():
    program = program_of(attention(1024), target=X86_WITH_PRODUCTS, **LOW)
    assert str(program).count("<bf16*bf16>") == 3  # The last sums the rounded powers.
    assert program.arena_bytes < 1024 * 1024 * 2


def test_scores_are_scaled_without_a_division():
    model = parse(
        """g (float[16, 32] q, float[32, 16] k) => (float[16, 16] y) <float root = {5.657}> {
            s = MatMul(q, k)  y = Div(s, root) }"""
    )
    feeds = {"q": rounded(noise(16, 32)), "k": rounded(noise(32, 16))}
    assert_close(lw.compile(model, **LOW).run(feeds), reference(model, feeds))
    assert "vdivps" not in assembly_of(model, X86_WITH_PRODUCTS, **LOW)


def test_a_bad_element_stays_in_its_row():
    x, w = noise(9, 67), noise(67, 80)
    x[2, 33], x[4, 0], x[6] = np.nan, np.inf, 0
    y = lw.compile(layer("MatMul(x, w)", x.shape, 2, w=w), **LOW).run({"x": x})["y"]
    assert np.isfinite(y).all(1).tolist() == [row not in (2, 4) for row in range(9)]
    assert np.isnan(y[2]).all() and np.isinf(y[4]).all() and not y[6].any()


def recurrent():
    return parse(
        "g (float[T, 1, 48] x) => (float[T, 1, 1, 64] y) { y = GRU <hidden_size = 64> (x, w, r) }",
        w=noise(1, 192, 48) / 7,
        r=noise(1, 192, 64) / 8,
    )


def test_the_option_reaches_streams_pickles_and_the_cache_key(tmp_path):
    model, feeds = recurrent(), {"x": noise(16, 1, 48)}
    expected = reference(model, feeds)
    low = lw.compile(model, cache=tmp_path, **LOW)
    stream = lw.stream(model, time={"x": 0}, chunk=1, **LOW)
    copies = [pickle.loads(pickle.dumps(each)) for each in (low, stream)]
    for run in (low.run, stream.push, copies[0].run, copies[1].push):
        assert 2e-4 < relative_error(run(feeds), expected) < 1e-2
    assert_close(lw.compile(model, cache=tmp_path).run(feeds), expected)


@needs("cc")
def test_an_export_has_half_the_weights_and_passes_its_own_check(tmp_path):
    model = layer("MatMul(x, w)", (16, 128), 2, w=(w := noise(128, 96)))
    assert lw.export(model, tmp_path, **LOW).weight_bytes < 0.55 * w.nbytes
    subprocess.run(["cc", "example.c", "model.o", "-lm", "-o", "example"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "example"], check=True)


def test_another_precision_is_refused():
    with pytest.raises(lw.OptionError, match=r'`precision` must be one of.*"bfloat16"'):
        lw.compile(recurrent(), precision="bf16")


@pytest.mark.parametrize(
    ("machine", "instruction"),
    [(X86_WITH_PRODUCTS, "vdpbf16ps"), (ARM_WITH_PRODUCTS, "bfdot"), (TARGETS["neon"], "fmla")],
)
def test_the_processors_own_products_are_used(machine, instruction):
    model = layer("MatMul(x, w)", (48, 129), 2, w=noise(129, 192))
    text = assembly_of(model, machine, **LOW)
    loop = hottest_loop(text, instruction)
    assert len(loop) <= 1.8 * sum(line.startswith(instruction) for line in loop)
    assert "truncsfbf" not in text
    assert "bf16" not in str(program_of(model, target=machine))
