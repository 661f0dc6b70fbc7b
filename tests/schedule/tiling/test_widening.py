import numpy as np
import onnx
import pytest
from onnx import helper

import loopwise as lw
from loopwise.targets.catalog import TARGETS
from tests.programs import assembly_of, program_of
from tests.support import assert_close, noise, parse, reference

RANGES = {"int8": (-128, 128), "uint8": (0, 256), "int4": (-8, 8), "uint4": (0, 16)}
RANGES |= {"int2": (-2, 2), "uint2": (0, 4)}


def typed(array, kind):
    return array.astype(helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper())))


def quantized(name, shape, kind="int8", axis=0, block=0, has_zeros=False):
    """The text of a node that gives `name`, its initializers, and the weights as float32."""
    random = np.random.default_rng([*name.encode(), *shape])
    codes = random.integers(*RANGES[kind], shape)
    sizes = () if axis is None else (shape[axis],)
    if block:
        sizes = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])
    scales = np.float32(random.uniform(0.05, 0.2, sizes) / RANGES[kind][1])
    zeros = random.integers(*RANGES[kind], sizes) * has_zeros

    def spread(x):
        if block:
            return x.repeat(block, axis).take(range(shape[axis]), axis)
        return x if axis is None else x.reshape(-1, *[1] * (len(shape) - axis - 1))

    arrays = {f"{name}_c": typed(codes, kind), f"{name}_s": scales}
    arrays |= {f"{name}_z": typed(np.asarray(zeros), kind)} if has_zeros else {}
    attributes = f"<axis = {axis or 0}, block_size = {block}>"
    text = f"{name} = DequantizeLinear {attributes} ({', '.join(arrays)})"
    return text, arrays, np.float32(codes - spread(zeros)) * spread(scales)


def both(ports, body, weights, **others):
    """The model with small weights, and its twin with the same weights as float32."""
    texts, arrays, wide = zip(*weights.values(), strict=True)
    stored = {name: array for each in arrays for name, array in each.items()}
    small = parse(f"g {ports} {{ {' '.join(texts)} {body} }}", 25, **stored, **others)
    return small, parse(
        f"g {ports} {{ {body} }}", **dict(zip(weights, wide, strict=True)), **others
    )


def check(models, feeds, share):
    small, wide = models
    assert_close(lw.compile(small).run(feeds), reference(wide, feeds))
    shapes = {name: x.shape for name, x in feeds.items()}
    assert program_of(small, shapes).weight_bytes <= share * program_of(wide, shapes).weight_bytes


def product(rows, depth=256, columns=192, **form):
    ports = f"(float[{rows}, {depth}] x) => (float[{rows}, {columns}] y)"
    return both(ports, "y = MatMul(x, w)", {"w": quantized("w", (depth, columns), **form)})


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize(
    ("form", "share"),
    [
        ({"kind": "int8", "axis": 1}, 0.26),
        ({"kind": "uint8", "axis": None, "has_zeros": True}, 0.26),
        ({"kind": "uint8", "axis": 1, "has_zeros": True}, 0.26),
        ({"kind": "int4", "block": 32}, 0.16),
        ({"kind": "uint4", "block": 32, "has_zeros": True}, 0.17),
    ],
)
def test_products_read_small_weights(rows, form, share, target):
    check(product(rows, **form), {"x": noise(rows, 256)}, share)


@pytest.mark.parametrize("seed", range(24))
def test_any_form_and_shape(seed):
    random = np.random.default_rng(seed)
    rows, depth = int(random.choice([1, 2, 7, 300])), int(random.choice([64, 100, 192, 1024]))
    columns = max(int(random.choice([5, 48, 77, 200])), 4100 // depth + 1)
    form = {"kind": random.choice(list(RANGES)), "axis": int(random.integers(2))}
    form |= {"block": int(random.choice([0, 16, 32, 128])), "has_zeros": seed % 2}
    check(product(rows, depth, columns, **form), {"x": noise(rows, depth)}, 0.6)


@pytest.mark.parametrize(
    ("shape", "body", "sizes", "axis"),
    [
        ([3, 128], "v = Transpose(w)  y = MatMul(x, v)", (96, 128), 1),
        ([3, 128], "v = Reshape(w, flat)  y = Gemm <transB = 1> (x, v)", (96, 4, 32), 2),
        ([128, 2], "y = MatMul(w, x)", (96, 128), 1),
        ([1, 32, 9], "y = Conv <pads = [1, 1]> (x, w)", (64, 32, 3), 1),
        ([1, 32, 900], "y = Conv <strides = [2]> (x, w)", (64, 32, 3), 1),
        ([1, 64, 5], "y = Conv <group = 2> (x, w)", (64, 32, 3), 1),
        ([1, 64, 5], "y = ConvTranspose <strides = [2]> (x, w)", (64, 32, 4), 0),
    ],
)
@pytest.mark.parametrize(("kind", "block"), [("int8", 0), ("uint4", 16)])
def test_layers_and_rearranged_weights(shape, body, sizes, axis, kind, block):
    ports = f"(float{shape} x) => (float[{', '.join('?' * len(shape))}] y)"
    weights = {"w": quantized("w", sizes, kind, axis, block, has_zeros=bool(block))}
    check(both(ports, body, weights, flat=[96, 128]), {"x": noise(*shape)}, 0.3)


def recurrent(steps):
    gates = {name: quantized(name, (1, 64, 64), axis=1) for name in "abcd"}
    weights = gates | {"w": quantized("w", (1, 256, 96), "int4", 2, 32)}
    body = "r = Concat <axis = 1> (a, b, c, d)  y = LSTM <hidden_size = 64> (x, w, r)"
    return both(f"(float[{steps}, 1, 96] x) => (float[{steps}, 1, 1, 64] y)", body, weights)


def test_gates_that_are_joined_stay_small(target):
    check(recurrent(5), {"x": noise(5, 1, 96)}, 0.25)


def test_streams_read_small_weights():
    (small, wide), x = recurrent("T"), noise(8, 1, 96)
    stream = lw.stream(small, time={"x": 0}, chunk=1)
    assert_close(stream.push({"x": x}), reference(wide, {"x": x}))


@pytest.mark.parametrize(
    ("form", "share"),
    [
        ({"kind": "int8", "axis": 0}, 0.27),
        ({"kind": "int4", "axis": 1, "block": 32}, 0.16),
        ({"kind": "uint4", "axis": 0, "block": 16, "has_zeros": True}, 0.21),
    ],
)
def test_embeddings_stay_small(form, share, target):
    ports, weights = "(int64[2, 3] x) => (float[2, 3, 128] y)", quantized("w", (600, 128), **form)
    feeds = {"x": np.array([[0, 599, -1], [17, 300, -600]])}
    check(both(ports, "y = Gather(w, x)", {"w": weights}), feeds, share)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_halves_that_are_cast_stay_small(kind, rows, target):
    halves = typed(noise(200, 96), kind)
    weights = {"w": ("w = Cast <to = 1> (h)", {"h": halves}, halves.astype(np.float32))}
    ports = f"(float[{rows}, 200] x) => (float[{rows}, 96] y)"
    small, wide = both(ports, "p = MatMul(x, w)  y = Mul(p, gain)", weights, gain=noise(96))
    feeds = {"x": noise(rows, 200)}
    assert_close(lw.compile(small).run(feeds), reference(wide, feeds))
    assert program_of(small).weight_bytes < 1.05 * halves.nbytes


def test_float32_that_fits_bfloat16_is_stored_so(target):
    w = typed(noise(300, 128) * 1e-9, "bfloat16").astype(np.float32)
    model = parse(
        """g (int64[1] x) => (float[1, 300] y) {
            e = Gather(w, x)  large = Mul(e, gain)  y = Gemm <transB = 1> (large, w) }""",
        w=w,
        gain=np.full((1, 128), 1e18, np.float32) + noise(1, 128) * 1e17,
    )
    feeds = {"x": np.array([7])}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))
    assert program_of(model).weight_bytes < 1.1 * w.nbytes


def test_a_branch_may_dequantize_what_it_captures():
    text, arrays, w = quantized("w", (128, 64), "int4", 0, 32)
    model = parse(
        f"""g (bool c, float[1, 128] x) => (float[1, 64] y) {{ y = If(c) <
            then_branch = a () => (float[1, 64] p) {{ {text}  p = MatMul(x, w) }},
            else_branch = b () => (float[1, 64] q) {{ q = Identity(none) }}> }}""",
        21,
        none=noise(1, 64),
        **arrays,
    )
    x = noise(1, 128)
    assert_close(lw.compile(model).run({"c": np.array(True), "x": x}), {"y": x @ w})
    assert program_of(model).weight_bytes < w.nbytes / 5


def test_sums_of_round_weights_stay_exact():
    codes = np.random.default_rng(0).integers(-1, 2, (128, 64), np.int8) * 127
    model = parse(
        """g (float[1, 128] x) => (float[1, 64] y) {
            w = DequantizeLinear(c, s)  y = MatMul(x, w) }""",
        c=codes,
        s=np.float32(1 / 127),
    )
    x = np.rint(noise(1, 128) * 1000)
    np.testing.assert_array_equal(lw.compile(model).run({"x": x})["y"], x @ np.sign(codes))


@pytest.mark.parametrize("name", ["avx512", "avx2", "sse", "neon"])
@pytest.mark.parametrize("form", [{"axis": 1}, {"kind": "uint4", "block": 32, "has_zeros": True}])
def test_no_target_widens_one_weight_at_a_time(name, form):
    text = assembly_of(product(1, **form)[0], TARGETS[name])
    assert "cvtsi2ss" not in text and "scvtf\ts" not in text
    assert any(word in text for word in ("cvtdq2ps", "vpermps", "scvtf\tv"))
