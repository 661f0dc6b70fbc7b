"""Old opsets keep their meaning when they are raised."""

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.sources import load_graph
from loopwise.rewrite.opsets import raise_opset
from loopwise.streaming.preparation import in_recent_opset
from tests.rewrite.checks import operators
from tests.support import assert_close, noise, parse, reference

X = noise(3, 3, 3, 3)  # Equal sizes, so that a wrong axis fails by its values.
V, M, P = noise(3), noise(3, 3), abs(noise(3, seed=1)) + 1
WEIGHTS = {"v": V, "m": M, "p": P, "one": noise(1, 1), "row": V[:, None, None]}
WEIGHTS |= {"two": np.float32(2), "lengths": np.array([1, 2], "f")}
CHANNELS, PER_CHANNEL = V[:, None, None], P[:, None, None]
NORMALIZED = (X - CHANNELS) / np.sqrt(PER_CHANNEL + 1e-5) * CHANNELS + CHANNELS
TRAINED = (X - X.mean((0, 2, 3), keepdims=True)) / np.sqrt(X.var((0, 2, 3), keepdims=True) + 1e-5)
BRANCH = "{0} () => (float[?,?,?,?] {0}_y) {{ {0}_y = {0}<broadcast=1, axis=1>(x, v) }}"

# The opset, the nodes, and the result by the specification.
LEGACY = [
    (6, "y = Add<broadcast=1, axis=0>(x, v)", X + V[:, None, None, None]),
    (6, "y = Sub<broadcast=1, axis=1>(x, m)", X - M[:, :, None]),
    (6, "y = Mul<broadcast=1, axis=2>(x, v)", X * V[:, None]),
    (6, "y = Div<broadcast=1, axis=3>(x, p)", X / P),
    (6, "y = Add<broadcast=1>(x, m)", X + M),
    (6, "y = Add<broadcast=1, axis=-1>(x, m)", X + M),
    (6, "y = Add<broadcast=1, axis=-3>(x, v)", X + CHANNELS),
    (6, "y = Add<broadcast=1, axis=3>(x, one)", X + WEIGHTS["one"]),
    (6, "y = Mul<broadcast=1, axis=1>(x, two)", X * 2),
    (1, "y = Mul<broadcast=1, axis=1, consumed_inputs=[0, 0]>(x, v)", X * CHANNELS),
    (1, "a = Abs(x) y = Pow<broadcast=1, axis=1>(a, p)", abs(X) ** PER_CHANNEL),
    (
        6,
        "s = ReduceMax<axes=[2, 3], keepdims=0>(x) y = Sub<broadcast=1, axis=0>(x, s)",
        X - X.max((2, 3), keepdims=True),
    ),
    (6, "a = Less<broadcast=1, axis=1>(x, v) y = Cast<to=1>(a)", X < CHANNELS),
    (
        6,
        "a = Greater<broadcast=1>(x, v) n = Neg(v) b = Less(v, n) "
        "c = Xor<broadcast=1, axis=1>(a, b) y = Cast<to=1>(c)",
        (X > V) ^ (CHANNELS < 0),
    ),
    (6, "y = PRelu(x, v)", np.where(X < 0, X * CHANNELS, X)),
    (6, "s = Neg(v) y = PRelu(x, s)", np.where(X < 0, X * -CHANNELS, X)),
    (6, "s = Neg(row) y = PRelu(x, s)", np.where(X < 0, X * -CHANNELS, X)),
    (6, "y = PRelu(v, p)", np.where(V < 0, V * P, V)),
    (6, "y = Gemm<broadcast=1>(m, m, v)", M @ M + V),
    (6, "y = BatchNormalization(x, v, v, v, p)", NORMALIZED),
    (6, "y, a, b, c, d = BatchNormalization<is_test=1, spatial=0>(x, v, v, v, p)", NORMALIZED),
    (6, "y = BatchNormalization<is_test=0>(x, v, v, v, p)", TRAINED * CHANNELS + CHANNELS),
    (1, "y = BatchNormalization<is_test=1, consumed_inputs=[0]>(x, v, v, v, p)", NORMALIZED),
    (1, "y, mask = Dropout<is_test=1, consumed_inputs=[0]>(x)", X),
    (1, "y = Clip<min=0.5, consumed_inputs=[0]>(x)", X.clip(0.5)),
    (1, "y = Selu(x)", 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
    (1, 'a = Cast<to="INT32">(x) y = Cast<to="FLOAT">(a)', np.trunc(X)),
    (1, "y = Concat(x, x)", np.concatenate([X, X], 1)),
    (1, "y = Reshape<shape=[0, -1]>(x)", X.reshape(3, -1)),
    (1, "a, y = Split<axis=1>(x, lengths)", X[:, 1:]),
    (1, "y = Tile(x, two, two)", np.tile(X, (1, 1, 2, 1))),
    (1, "y = Pad<paddings=[0, 1, 2, 0]>(m)", np.pad(M, [(0, 2), (1, 0)])),
    (1, "y = GlobalLpPool<p=1.0>(x)", abs(X).sum((2, 3), keepdims=True)),
    (1, "y = Upsample<height_scale=1.0, width_scale=2.0>(x)", X.repeat(2, 3)),
    (
        6,
        "s = ReduceSum<keepdims=0>(x) c = Less(s, s) "
        f"y = If<then_branch={BRANCH.format('Add')}, else_branch={BRANCH.format('Mul')}>(c)",
        X * CHANNELS,
    ),
]


@pytest.mark.parametrize(("opset", "nodes", "wanted"), LEGACY, ids=[case[1] for case in LEGACY])
def test_opsets_below_7(opset, nodes, wanted):
    unknown = ",".join("?" * wanted.ndim)
    model = parse(f"g (float[N,C,H,W] x) => (float[{unknown}] y) {{ {nodes} }}", opset, **WEIGHTS)
    expected = {"y": wanted.astype(np.float32)}
    assert_close(lw.compile(model).run({"x": X}), expected)
    for result in (lw.optimize(model), lw.optimize(model, skip="all")):
        onnx.checker.check_model(result, full_check=True)
        assert_close(reference(result, {"x": X}), expected)


def test_an_axis_needs_no_declared_rank_and_leaves_no_arithmetic():
    text = "g (float[N,3,T] x) => (float[N,3,T] y) { y = Mul<broadcast=1, axis=1>(x, v) }"
    model = parse(text, 6, v=V)
    assert operators(lw.optimize(model)) == "Mul"
    assert "Mul" in operators(lw.to_streaming(model, shapes={"x": [1, 3, "T"]}))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert_close(reference(lw.optimize(model), {"x": X}), {"y": X * CHANNELS})


@pytest.mark.parametrize(
    "nodes", ["y = Dropout<is_test=0>(x)", "y = GlobalLpPool<p=1.5>(x)", "y = Tile(x, x, x)"]
)
def test_what_has_no_later_form_is_refused(nodes):
    with pytest.raises(lw.UnsupportedError, match='giving "y"'):
        lw.optimize(parse(f"g (float[1,1,2] x) => (y) {{ {nodes} }}", 1))


STEP = (
    "step (float[3,3] h, float[3] f) => (float[3,3] n, float[3,3] o) { n = Add(h, f) o = Neg(n) }"
)
RAISED = [
    *(
        (11, f"y = {name}<axis={axis}>(x)")
        for name in ("Softmax", "Hardmax")
        for axis in (0, 3, -2)
    ),
    (7, "y = LogSoftmax(x)"),
    (7, "y = Upsample<scales=[1.0, 1.0, 1.5, 3.0]>(x)"),
    (9, 'y = Upsample<mode="linear">(x, grow)'),
    *((10, f"y = Resize(x, {scales})") for scales in ("grow", "shrink", "mixed")),
    (10, 'y = Resize<mode="linear">(x, mixed)'),
    (7, "y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0>(x)"),
    (7, 'y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], mode="edge", value=3.0>(x)'),
    (
        7,
        "a = Cast<to=11>(x) b = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0>(a) y = Cast<to=1>(b)",
    ),
    (7, "f = Floor(x) a = Cast<to=10>(f) b = Clip<min=0.5>(a) y = Cast<to=1>(b)"),
    (7, "a = Sub(x, x) b = Div(x, a) c = Clip<min=0.0>(b) y = Mul(c, a)"),
    (9, "y = Slice<starts=[1], ends=[9], axes=[2]>(x)"),
    (9, "y, where = TopK<k=2, axis=1>(x)"),
    (11, "a = ReduceSum<axes=[1]>(x) b = Squeeze<axes=[1]>(a) y = Unsqueeze<axes=[-1]>(b)"),
    (11, "a, y = Split<axis=2, split=[1, 2]>(x)"),
    (7, "y = Dropout<ratio=0.3>(x)"),
    (9, "y = Scatter<axis=1>(x, places, x)"),
    (7, "a = Abs(cube) y = BatchNormalization<spatial=0>(x, cube, cube, cube, a)"),
    (7, "y = BatchNormalization<spatial=1>(x, v, v, v, p)"),
    (8, f'h, y = Scan<num_scan_inputs=1, directions=[1], body={STEP}>("", cube, cube)'),
]


@pytest.mark.parametrize(("opset", "nodes"), RAISED)
def test_opsets_below_13(opset, nodes):
    scales = {"grow": [1, 1, 1.5, 3], "shrink": [1, 1, 0.75, 0.75], "mixed": [1, 1, 0.75, 1.5]}
    weights = {name: np.array(each, np.float32) for name, each in scales.items()}
    weights |= {"cube": X[0], "places": X.argsort(1), "v": V, "p": P}
    model = parse(f"g (float[N,C,H,W] x) => (float[?,?,?,?] y) {{ {nodes} }}", opset, **weights)
    raised = write_model(in_recent_opset(load_graph(model)))
    assert raised.opset_import[0].version == 13
    onnx.checker.check_model(raised, full_check=True)
    assert_close(reference(raised, {"x": X}), reference(model, {"x": X}))


def test_negative_classes_stay_cold():
    text = "g (int64[N] x) => (float[N,3] y) { y = OneHot(x, depth, values) }"
    model = parse(text, 9, depth=np.int64(3), values=np.array([0, 1], np.float32))
    feeds = {"x": np.array([-1, 2, 5])}
    raised = write_model(in_recent_opset(load_graph(model)))
    assert_close(reference(raised, feeds), lw.compile(model).run(feeds))


def test_a_stream_raises_functions_and_ignores_stale_declarations():
    text = """g (float[T,3,3] x) => (float[T,3,3] y) <float[1,9] a> { a = Neg(x) y = my.Soft(a) }
        <domain: "my", opset_import: ["": 11]> Soft (p) => (q) { q = Softmax(p) }"""
    model = parse(text, 11)
    model.opset_import.add(domain="my", version=1)
    onnx.checker.check_model(lw.to_streaming(model), full_check=True)
    powers = np.exp(-X[0])
    wanted = powers / powers.sum((1, 2), keepdims=True)
    assert_close(lw.stream(model).push({"x": X[0]}), {"y": wanted})


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "a = ReduceMax<axes=[1]>(x) y = Softmax(a)"),
        (13, "a = ReduceMean<axes=[1, -1]>(x) b = ReduceL2(x) y = Add(a, b)"),
        (13, "a, y, b = Split<axis=2>(x)"),
        (17, "a = Slice(x, zero, one, last) y = DFT(a)"),
        (16, 'a = Slice(x, zero, two, last) y = GridSample<mode="bicubic">(x, a)'),
        (13, "y = RoiAlign<output_height=2>(x, boxes, zero)"),
        (13, 'y, "", "", "", "" = BatchNormalization(x, v, v, v, p)'),
        (18, "a = Concat<axis=1>(x, x) y = GroupNormalization<num_groups=3>(a, v, p)"),
    ],
)
def test_opsets_below_21(opset, nodes):
    weights = {name: np.array([n]) for n, name in enumerate(("last", "zero", "one", "two"), -1)}
    weights |= {"boxes": np.float32([[0, 0.5, 2, 2]]), "v": V, "p": P}
    model = parse(f"g (float[N,C,H,W] x) => (float[?,?,?,?] y) {{ {nodes} }}", opset, **weights)
    raise_opset(graph := load_graph(model), 21)
    onnx.checker.check_model(raised := write_model(graph), full_check=True)
    assert_close(reference(raised, {"x": X}), lw.compile(model).run({"x": X}))
