"""Each rule as text: what is left of it, its near misses, and always the numbers."""

import json
import re

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.options import Options
from loopwise.rewrite.rules import BUILT_IN
from loopwise.tools.optimize import optimize_graph, prepared_graph
from tests.rewrite.checks import checked, feeds_for, operators
from tests.support import assert_close, noise, parse, reference

WEIGHTS = {
    "k": noise(4, 2, 3),
    "kt": noise(2, 3, 3),
    "m": noise(4, 3),
    "n": noise(4, 3, seed=1),
    "c3": noise(3),
    "c4": noise(4),
    "v4": noise(4, seed=1) ** 2,
    "c41": noise(4, 1),
    "c61": noise(6, 1),
}
NORM = """u = ReduceMean(x, [-1])  d = Sub(x, u)  s = Pow(d, 2.0)  v = ReduceMean(s, {axes})
    e = Add(v, 1e-5)  r = Sqrt(e)  q = Div(d, r)  g = Mul(q, c4)  y = Add(g, v4)"""
GELU = "a = Div(x, {root})  b = Erf(a)  c = Add(b, 1.0)  d = Mul(x, c)  y = Mul(d, 0.5)"

# The inputs, the nodes, the operators that are left, and the opset if it is not 18.
CASES = [
    ("[N] x", "a = Identity(x)  b = Sum(a)  c = Concat<axis=0>(b)  y = Exp(c)", "Exp"),
    ("[N] x", "a = Dropout(x)  b = Cast<to=1>(a)  y = Exp(b)", "Exp"),
    ("[N] x, int32[N] i", "a = CastLike(i, x)  y = Exp(a)", "Cast Exp"),
    (
        "[N,4] x",
        "a = Reshape(x, [0,4])  b = Expand(a, [1,4])  c = Tile(b, [1,1]) y = Exp(c)",
        "Exp",
    ),
    ("[N,4] x", "a = Slice(x, [0], [9], [1])  b = Pad(a, [0,0,0,0])  y = Exp(b)", "Exp"),
    ("[N,4] x", "y = Slice(x, [-1], [-9], [1], [-1])", "Slice"),
    ("[N,4] x", "y = Pad(x, [0,1,0,-1])", "Pad"),
    ("[N,4] x", "y = Gather<axis=1>(x, [1,0,2,3])", "Gather"),
    ("[N] x", "a = Mul(1.0, x)  b = Sub(a, 0.0)  c = Add(b, -0.0)  y = Exp(c)", "Exp"),
    ("[N] x", "y = Add(x, 0.0)", "Add"),
    ("[N] x", "y = Add(x, 1e-30)", "Add"),
    ("[N] x", "y = Mul(x, 1.0000001)", "Mul"),
    ("[N] x", "y = Div(1.0, x)", "Div"),
    ("[N] x", "a = Neg(x)  b = Neg(a)  c = Relu(b)  y = Relu(c)", "Relu"),
    ("[N,2,4] x", "a = Transpose<perm=[1,2,0]>(x)  y = Transpose<perm=[1,0,2]>(a)", "Transpose"),
    ("[N,2,4] x", "a = Transpose(x)  b = Transpose(a)  y = Exp(b)", "Exp"),
    ("[N,M,4] x", "a = Shape<end=2>(x) b = Concat<axis=0>(a, [2,2]) y = Reshape(x, b)", "Reshape"),
    ("[N,4] x", "a = Unsqueeze(x, [0])  b = Flatten(a)  y = Reshape(b, [-1,2])", "Reshape"),
    ("[N,M] x", "a = Unsqueeze(x, [0])  y = Unsqueeze(a, [-1])", "Unsqueeze"),
    ("[N,M] x", "a = Unsqueeze<axes=[0]>(x)  y = Unsqueeze<axes=[3]>(a)", "Unsqueeze", 11),
    (
        "[N,1,M] x",
        "a = Squeeze(x, [1])  b = Transpose(a)  y = Unsqueeze(b, [0])",
        "Transpose",
    ),
    (
        "[4,3] x",
        "a = Transpose(x)  b = Mul(a, c4)  c = Relu(b)  y = Transpose(c)",
        "Mul Relu",
    ),
    (
        "[N,4] x, [N,4] z",
        "a = Transpose(x)  b = Transpose(z)  c = Exp(b)  y = Sub(a, c)",
        "Exp Sub Transpose",
    ),
    (
        "[N,4] x, [N,4] z",
        "a = Unsqueeze(x, [1])  b = Unsqueeze(z, [1])  y = Sub(a, b)",
        "Sub Unsqueeze",
    ),
    (
        "[4] x, [4] z",
        "a = Unsqueeze(x, [1])  b = Unsqueeze(z, [0])  y = Sub(a, b)",
        "Sub Unsqueeze Unsqueeze",
    ),
    ("[N,4] x", "a = Gather<axis=1>(x, 2)  y = Unsqueeze(a, [1])", "Gather"),
    (
        "[N,4] x",
        "z = Exp(x)  a = Unsqueeze(x, [0])  b = Unsqueeze(z, [0])  y = Concat<axis=0>(a, b)",
        "Concat Exp Reshape",
    ),
    ("[N,9] x", "a = Slice(x, [1], [8], [1], [2])  y = Slice(a, [-3], [-1], [-1])", "Slice"),
    ("[N,9] x", "a = Slice(x, [1], [8], [1])  y = Slice(a, [-2], [9], [0])", "Slice"),
    ("[N] x", "a = Slice(x, [1], [4])  y = Slice(a, [-2], [9])", "Slice Slice"),
    ("[2,3] x, [2,4] z", "a = Concat<axis=1>(x, z)  y = Slice(a, [4], [6], [1])", "Slice"),
    ("[2,3] x, [2,4] z", "a = Concat<axis=1>(x, z)  y = Gather<axis=1>(a, -2)", "Gather"),
    ("[2,3] x, [2,4] z", "a = Concat<axis=1>(x, z)  y = Slice(a, [2], [6], [1])", "Concat Slice"),
    ("[2,3] x", "a = Concat<axis=1>(x, x)  y = Concat<axis=-1>(x, a)", "Concat"),
    ("[2,3] x", "a = Concat<axis=1>(x, x)  y = Concat<axis=0>(a, a)", "Concat Concat"),
    ("[4] x", "a, b = Split(x, [1,3])  c = Concat<axis=0>(a, b)  y = Exp(c)", "Exp"),
    ("[4] x", "a, b = Split(x, [1,3])  y = Concat<axis=0>(b, a)", "Concat Split"),
    ("[4] x", "a = Slice(x, [0], [2])  b = Slice(x, [2], [9])  y = Sub(a, b)", "Split Sub"),
    ("[5] x", "a = Slice(x, [0], [2])  b = Slice(x, [3], [9])  y = Sub(a, b)", "Slice Slice Sub"),
    (
        "[2,4] x, [1,4] z",
        "a = ScatterND(x, [[0]], z)  b = Gather(a, [1])  c = Exp(b)  y = ScatterND(a, [[1]], c)",
        "Concat Exp Gather",
    ),
    ("[N] x", "a = Cast<to=11>(x)  y = Cast<to=6>(a)", "Cast"),
    ("[N] x", "a = Cast<to=10>(x)  y = Cast<to=1>(a)", "Cast Cast"),
    ("int64[N] x", "a = Cast<to=11>(x)  y = Cast<to=7>(a)", "Cast Cast"),
    ("[N] x", "a = Relu(x)  y = Clip(a, -1.0, 0.5)", "Clip"),
    ("int64[N] x", "a = Add(x, 2)  y = Add(3, a)", "Add"),
    ("[N] x", "a = Mul(x, 1e30)  y = Mul(a, 1e-30)", "Mul Mul"),
    ("[N] x, bool[N] p", "a = Not(p)  y = Where(a, x, 2.0)", "Where"),
    ("[3,4] x, [4] z", "a = Expand(z, [3,4])  y = Add(x, a)", "Add"),
    ("[1,4] x, [4] z", "a = Expand(z, [3,4])  y = Add(x, a)", "Add Expand"),
    ("[N,2,9] x", "a = Conv(x, k)  b = Mul(c41, a)  c = Sub(b, c41)  y = Div(c, 3.0)", "Conv"),
    ("[N,2,9] x", "a = Conv(x, k)  y = Sub(c41, a)", "Conv Sub"),
    ("[N,2,9] x", "a = Conv(x, k)  y = Mul(a, 0.0)", "Conv Mul"),
    ("[N,2,9] x", "a = Conv(x, k)  y = Mul(a, 1e-38)", "Conv Mul"),
    ("[N,2,9] x", "a = Conv(x, k, c4)  y = BatchNormalization(a, c4, v4, c4, v4)", "Conv"),
    (
        "[N,2,9] x",
        "a = ConvTranspose<group=2>(x, kt)  b = Mul(a, c61)  y = Add(b, c61)",
        "ConvTranspose",
    ),
    (
        "[N,4,2] x",
        "a = BatchNormalization(x, c4, v4, c4, v4)  y = Mul(a, c41)",
        "BatchNormalization",
    ),
    ("[N,2,9] x", "a = Div(x, 255.0)  y = Conv<pads=[1,1]>(a, k, c4)", "Conv"),
    ("[N,2,9] x", "a = Pad(x, [0,0,2,0,0,1])  y = Conv<pads=[1,0]>(a, k)", "Conv"),
    ("[N,2,9] x", "a = Pad(x, [0,0,2,0,0,1], 1.0)  y = Conv(a, k)", "Conv Pad"),
    ("[N,2,9] x", 'a = Pad<mode="edge">(x, [0,0,2,0,0,1])  y = Conv(a, k)', "Conv Pad"),
    (
        "[N,2,9] x",
        "a = Pad(x, [0,0,1,0,0,0])  y = ConvTranspose<pads=[2,1], strides=[2]>(a, kt)",
        "ConvTranspose",
    ),
    ("[N,2,9] x", "a = Pad(x, [0,0,1,0,0,0])  y = ConvTranspose(a, kt)", "ConvTranspose Pad"),
    ("[N,4] x", "a = MatMul(x, m)  b = Add(a, c3)  y = Mul(b, c3)", "Gemm"),
    (
        "[N,4] x",
        "a = MatMul(x, m) b = MatMul(x, n) c = Add(a, b) y = Add(c, c3)",
        "Gemm Gemm",
    ),
    (
        "[N,4] x, [N,4] z",  # Either may have one row, and Gemm broadcasts only its addend.
        "a = MatMul(x, m) b = MatMul(z, n) y = Add(a, b)",
        "Add MatMul MatMul",
    ),
    ("[N,4] x", "a = MatMul(x, m)  y = Add(a, a)", "Add MatMul"),
    ("[N,2,4] x", "a = MatMul(x, m)  y = Add(a, c3)", "Add MatMul"),
    ("[4,N] x", "a = Transpose(x)  y = MatMul(a, m)", "Gemm"),
    (
        "[6,4] x",
        "a = Reshape(x, [2,3,4])  b = MatMul(a, m)  c = Add(b, c3)  y = Reshape(c, [9,2])",
        "Gemm Reshape",
    ),
    ("[N] x", GELU.format(root=1.4142135), "Gelu", 20),
    ("[N] x", GELU.format(root=1.4142135), "Add Div Erf Mul Mul"),
    ("[N] x", GELU.format(root=1.41), "Add Div Erf Mul Mul", 20),
    (
        "[N] x",
        """a = Pow(x, 3.0)  b = Mul(a, 0.044715)  c = Add(x, b)  d = Mul(c, 0.7978845608)
        e = Tanh(d)  f = Add(e, 1.0)  g = Mul(x, 0.5)  y = Mul(g, f)""",
        "Gelu",
        20,
    ),
    ("[N] x", "a = Softplus(x)  b = Tanh(a)  y = Mul(x, b)", "Mish"),
    (
        "[N] x",
        "a = Add(x, 3.0)  b = Clip(a, 0.0, 6.0)  c = Mul(x, b)  y = Div(c, 6.0)",
        "HardSwish",
    ),
    ("[N,4] x", NORM.format(axes="[1]"), "LayerNormalization"),
    ("[4,4] x", NORM.format(axes="[0]"), "Add Add Div Mul Pow ReduceMean ReduceMean Sqrt Sub"),
    (
        "[N,4] x",
        """s = Mul(x, x)  v = ReduceMean(s, [-1])  e = Add(v, 1e-6)  r = Sqrt(e)  q = Div(x, r)
        y = Mul(c4, q)""",
        "RMSNormalization",
        23,
    ),
    (
        "[N,M] x",
        """e = Exp(x)  a = Shape(e)  b = Gather(a, 1)  c = Sub(b, 1)  d = Unsqueeze(c, [0])
        f = Concat<axis=0>(d, [0,0,0])  g = Reshape(f, [2,2])  h = Transpose(g)
        i = Reshape(h, [-1])  y = Pad(e, i)""",
        "Add Concat Exp Pad Shape",
    ),
    ("[N,4] x", "a = RandomUniformLike(x)  b = Shape<start=1>(a)  y = Expand(1.0, b)", ""),
]
_LITERAL = re.compile(r"(?<=[(,])\s*(\[+[-\d,]+\]+|-?\d[\d.e-]*)(?=\s*[,)])")


def model_of(inputs, body, opset=18):
    """Numbers and lists among the operands become initializers; `y` is the output."""
    weights = {name: array for name, array in WEIGHTS.items() if re.search(rf"\b{name}[,)]", body)}

    def store(found):
        array = np.array(json.loads(found[1]))
        name = f"w{len(weights)}"
        weights[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    pieces = re.split(r"(<[^>]*>)", body)
    pieces[::2] = [_LITERAL.sub(store, piece) for piece in pieces[::2]]
    declared = re.sub(r"(^|, )\[", r"\1float[", inputs)
    model = parse(f"g ({declared}) => (y) {{ {''.join(pieces)} }}", opset, **weights)
    y = reference(model, feeds_for(model, 3))["y"]
    code = onnx.helper.np_dtype_to_tensor_dtype(y.dtype)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", code, [None] * y.ndim))
    return model


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case[1].split())[:70])
def test_what_is_left(case):
    inputs, body, left, *opset = case
    assert operators(checked(model_of(inputs, body, *opset))) == left


def test_every_rule_has_a_case_and_a_reason():
    applied = set()
    for inputs, body, _, *opset in CASES:
        graph = prepared_graph(model_of(inputs, body, *opset), Options())
        applied.update(optimize_graph(graph, Options()))
    assert applied >= {each.name for each in BUILT_IN}
    assert all(each.__doc__ for each in BUILT_IN)


def test_a_rule_can_be_skipped():
    model = model_of("[N,2,4] x", "a = Neg(x)  b = Neg(a)  y = Exp(b)")
    assert operators(checked(model, skip="drop_double_negation")) == "Exp Neg Neg"
    assert operators(checked(model, skip="all")) == "Exp Neg Neg"


def test_an_empty_batch_still_runs():
    """A constant shape of [0, 2, 2, -1] would have no meaning for it."""
    body = """a = Shape<end=1>(x)  b = Shape<start=2>(x)  c = Concat<axis=0>(a, [2,2], b)
        y = Reshape(x, c)"""
    model = model_of("[N,4,T] x", body)
    feeds = {"x": noise(0, 4, 5)}
    assert_close(reference(lw.optimize(model), feeds), reference(model, feeds))


def test_a_size_in_a_branch_says_nothing_outside_it():
    model = parse(
        """g (float[1,2,T] x) => (int64[1] y) <int64[1] two = {2}, int64[1] zero = {0}> {
        s = Shape<start=2>(x)  t = Sub(s, two)  p = Greater(s, two)
        z = If(p) <then_branch = a () => (int64[1] r) { c = Conv(x, k)  r = Shape<start=2>(c) },
            else_branch = b () => (int64[1] q) { q = Identity(s) }>
        u = Sub(s, two)  less = Less(u, zero)  y = Where(less, t, z) }""",
        k=WEIGHTS["k"],
    )
    checked(model, sizes=(1, 5))
