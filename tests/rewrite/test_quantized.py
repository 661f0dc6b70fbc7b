"""QDQ files in native code. tests/ops/test_byte_products.py has the products with weights."""

import numpy as np
import pytest

import loopwise as lw
from loopwise import pipeline
from loopwise.options import Options
from loopwise.rewrite.quantized import use_integer_products
from tests.support import assert_close, noise, parse, reference

GRIDS = {"s": np.float32(0.013), "z": np.uint8(120), "t": np.float32(0.02), "u": np.int8(120)}
EVERY_BYTE = np.arange(256, dtype=np.uint8).reshape(16, 16)


def rewritten(model, feeds):
    """The operators that are compiled."""
    shapes, options = {name: x.shape for name, x in feeds.items()}, Options()
    graph = pipeline.specialize(pipeline.prepare(model, options), options, shapes, {}, {})
    use_integer_products(graph)
    return [node.op_type for node in graph.nodes()]


@pytest.mark.parametrize(
    ("middle", "grid", "stays"),
    [
        ("b = Identity(a)", "s, z", False),
        ("c = Transpose(a)  d, b = Split<num_outputs=2>(c)", "s, z", False),
        ("b = Gather(a, rows)", "s, z", False),
        ("b = Transpose(a)", "t, z", True),
        ("b = Transpose(a)", "s", True),
        ("b = Transpose(a)", "s, u", True),
        ("b = Neg(a)", "s, z", True),
        ("c = Neg(a)  b = Concat<axis=0>(a, c)", "s, z", True),
    ],
)
def test_bytes_that_only_move_are_not_rounded_again(middle, grid, stays):
    nodes = f"a = DequantizeLinear(x, s, z)  {middle}  y = QuantizeLinear(b, {grid})"
    model = parse(f"g (uint8[16, 16] x) => (y) {{ {nodes} }}", rows=np.array([3, 0, 9]), **GRIDS)
    feeds = {"x": EVERY_BYTE}
    assert ("QuantizeLinear" in rewritten(model, feeds)) == stays
    np.testing.assert_array_equal(lw.compile(model).run(feeds)["y"], reference(model, feeds)["y"])


PRODUCT = """g (float{} x, float{} w) => (y) {{
    p = QuantizeLinear(x, s, z)  a = DequantizeLinear(p, s, z)
    q = QuantizeLinear(w, t, u)  b = DequantizeLinear(q, t, u)
    y = MatMul(a, b)
}}"""


@pytest.mark.parametrize(
    ("left", "right"),
    [("[2, 3, 5, K]", "[2, 3, K, 7]"), ("[5, K]", "[3, K, 7]"), ("[K]", "[K, 4]")],
)
def test_two_activations_are_multiplied_as_bytes(left, right):
    model = parse(PRODUCT.format(left, right), **GRIDS)
    compiled = lw.compile(model)
    for terms in (8, 13, 1):
        sizes = (each.replace("K", str(terms))[1:-1].split(",") for each in (left, right))
        feeds = {name: noise(*map(int, each)) for name, each in zip("xw", sizes, strict=True)}
        assert_close(compiled.run(feeds), reference(model, feeds))
    assert "MatMulInteger" in rewritten(model, feeds)


def test_a_sum_that_could_overflow_stays_real():
    compiled = lw.compile(parse(PRODUCT.format("[1, K]", "[K, 1]"), **GRIDS))
    for terms in (8, 13, 100_000):
        feeds = {"x": np.full((1, terms), 9, np.float32), "w": np.full((terms, 1), -9, np.float32)}
        assert_close(compiled.run(feeds), {"y": np.float32([[terms * 135 * 0.013 * -248 * 0.02]])})
