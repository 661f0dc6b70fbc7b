import subprocess

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.targets.catalog import TARGETS
from tests.programs import ARM_WITH_PRODUCTS, X86_WITH_PRODUCTS, assembly_of, hottest_loop
from tests.support import assert_close, noise, reference
from tests.tools.export.tools import needs


def layer(rows, depth=256, columns=72, size=32, has_zeros=False, level=4):
    random, blocks = np.random.default_rng(size), -(-depth // size)
    arrays = {
        "b": random.integers(0, 256, (columns, blocks, size // 2), np.uint8),
        "s": np.float32(random.uniform(-0.02, 0.02, columns * blocks)),
    }
    arrays["b"][0] = 255  # The most that a sum of 16 bits must hold.
    if has_zeros:
        arrays["z"] = random.integers(0, 256, columns * -(-blocks // 2), np.uint8)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float[{rows}, {depth}] x) => (float[{rows}, {columns}] y) {{
            y = com.microsoft.MatMulNBits <K = {depth}, N = {columns}, bits = 4,
                block_size = {size}, accuracy_level = {level}> (x, {", ".join(arrays)}) }}"""
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    return model


def rounded(x, size):
    blocks = x.reshape(len(x), -1, size)
    units = abs(blocks).max(-1, keepdims=True) / 127
    return (np.rint(blocks * (1 / np.where(units > 0, units, 1))) * units).reshape(x.shape)


def signal(rows, depth=256):
    x = noise(rows, depth)
    x[:, :32], x[:, 128:160] = 0, 3
    return x


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize(("size", "has_zeros"), [(32, False), (16, True), (128, True)])
def test_rows_are_rounded_block_by_block(rows, size, has_zeros, target):
    x, form = signal(rows), {"size": size, "has_zeros": has_zeros}
    is_integer = target.dot_product("short") or target.dot_product("i8*i8")
    exact = layer(rows, level=0, **form)
    expected = reference(exact, {"x": rounded(x, size) if is_integer else x})
    assert_close(lw.compile(layer(rows, **form)).run({"x": x}), expected)


@pytest.mark.parametrize(
    ("form", "skip"), [({"level": 3}, ""), ({}, "integer_products"), ({"depth": 240}, "")]
)
def test_otherwise_products_are_of_float32(form, skip):
    feeds = {"x": signal(3, form.get("depth", 256))}
    expected = reference(layer(3, **form | {"level": 0}), feeds)
    assert_close(lw.compile(layer(3, **form), skip=skip).run(feeds), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_spoils_only_its_row(value):
    x = signal(3)
    x[1, 70] = value
    y = lw.compile(layer(3)).run({"x": x})["y"]
    assert np.isfinite(y[::2]).all() and not np.isfinite(y[1]).any()


def test_streams_batches_and_streaming_files_agree():
    model, feeds = layer("T"), {"x": signal(6)}
    stream, expected = lw.stream(model, time={"x": 0}, chunk=2), lw.compile(model).run(feeds)
    assert_close(stream.batch().push(dict.fromkeys(range(8), feeds))[5], expected)
    assert_close(stream.push(feeds), expected)
    written = lw.to_streaming(model, time={"x": 0}, chunk=6)
    onnx.checker.check_model(written)
    assert_close({"y": lw.compile(written, outputs=["y"]).run(feeds)["y"]}, expected)


@needs("cc")
def test_an_export_passes_its_own_check(tmp_path):
    lw.export(layer(4), tmp_path)
    subprocess.run(["cc", "example.c", "model.o", "-lm", "-o", "example"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "example"], check=True)


@pytest.mark.parametrize(("rows", "most"), [(1, 5.2), (48, 4.8)])
@pytest.mark.parametrize(
    ("machine", "instruction"),
    [(X86_WITH_PRODUCTS, "vpdpbusd"), (TARGETS["avx2"], "vpmaddubsw"), (ARM_WITH_PRODUCTS, "sdot")],
)
def test_few_instructions_go_with_each_product(machine, instruction, rows, most):
    loop = hottest_loop(assembly_of(layer(rows, 576, 384), machine), instruction)
    assert len(loop) <= most * sum(line.startswith(instruction) for line in loop)
