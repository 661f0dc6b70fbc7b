"""Folding within a budget of bytes."""

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.options import Options
from loopwise.tools.optimize import optimize_graph, prepared_graph
from tests.rewrite.checks import checked, operators
from tests.support import noise, parse


def test_a_weight_that_is_cut_up_whole_is_folded():
    text = """g (float[N,64] x) => (float[N,64] y)
        <int64[1] b = {0}, int64[1] m = {64}, int64[1] e = {128}> {
        top = Slice(w, b, m)  low = Slice(w, m, e)  t = Transpose(low)
        h = MatMul(x, top)  y = MatMul(h, t) }"""
    model = parse(text, w=noise(128, 64))
    result = checked(model)
    assert operators(result) == "MatMul MatMul"
    assert result.ByteSize() <= model.ByteSize()


def test_a_small_result_of_a_large_constant_is_folded():
    text = """g (int64[N] x) => (int64[N] y) <int64[1] n = {50000}> {
        big = Expand(w, n)  sum = ReduceSum(big)  y = Add(x, sum) }"""
    assert operators(checked(parse(text, w=np.int64([2])))) == "Add"


def test_a_huge_constant_is_never_computed():
    text = """g (float x) => (float[?,?] y) <int64[2] n = {1000000, 1000000}> {
        big = ConstantOfShape(n)  e = Exp(big)  y = Add(x, e) }"""
    assert operators(lw.optimize(parse(text))) == "Add ConstantOfShape Exp"


def test_tied_weights_are_not_copied_by_rules():
    text = """g (float[N,64] x, float[N,64] z) => (float[N,64] y) <float two = {2}> {
        a = MatMul(x, w)  b = Mul(a, two)  c = MatMul(z, w)  y = Max(b, c) }"""
    assert operators(checked(parse(text, w=noise(64, 64)))) == "MatMul MatMul Max Mul"


def test_a_weight_from_outside_is_not_copied_into_a_branch():
    text = """g (float[64,64] x, bool p) => (float[64,64] y) {
        y = If(p) <then_branch = t () => (float[64,64] r) { n = Neg(w)  r = Add(x, n) },
                   else_branch = e () => (float[64,64] s) { s = Add(x, w) }> }"""
    model = parse(text, w=noise(64, 64))
    assert checked(model).ByteSize() <= model.ByteSize()


def test_quantized_and_half_weights_stay():
    text = """g (float[N,64] x) => (float[N,64] y) <float s = {0.1}> {
        a = DequantizeLinear(q, s)  b = Cast<to=1>(h)  c = MatMul(x, a)  y = MatMul(c, b) }"""
    model = parse(text, q=np.int8(noise(64, 64) * 9), h=np.float16(noise(64, 64)))
    assert operators(checked(model)) == "Cast DequantizeLinear MatMul MatMul"


def test_sparse_weights_stay_sparse():
    model = parse("g (float[N,900] x) => (float[N,900] y) { t = Neg(w)  y = MatMul(x, t) }")
    values = onnx.numpy_helper.from_array(np.float32([1, 2]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([5, 907]))
    model.graph.sparse_initializer.append(
        onnx.helper.make_sparse_tensor(values, indices, [900] * 2)
    )
    assert checked(model).ByteSize() <= model.ByteSize()


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(w, w)",
        "y = Gemm<transA=1, alpha=0.5, beta=2.0>(w, w, w)",
        "y = Softmax<axis=0>(w)",
        "y = LogSoftmax(w)",
        "y = CumSum(w, one)",
        "y = ScatterND(w, rows, w)",
        "i = ArgMax<select_last_index=1>(w)  y = Cast<to=1>(i)",
        *(
            f"y = Reduce{name}(w, one)"
            for name in ("L1", "L2", "Max", "Min", "Mean", "Prod", "Sum")
        ),
    ],
)
def test_arithmetic_on_weights_is_folded(body):
    weights = {"w": noise(3, 3), "one": np.int64([1]), "rows": np.int64([[2], [-3], [1]])}
    assert operators(checked(parse(f"g () => (float[?,?] y) {{ {body} }}", **weights))) == ""


def test_strings_are_not_taken_for_dimensions():
    model = parse(
        'g () => (bool[2] y) <string[2] a = {"p", "q"}, string b = {"q"}> { y = Equal(a, b) }', 19
    )
    checked(model)


def test_a_computed_zero_beside_minus_one_copies_a_size():
    text = """g (float[3,N] x) => (int64[2] y) <int64[1] rest = {-1}> {
        n = Shape<start=1>(x)  t = Concat<axis=0>(n, rest)  r = Reshape(x, t)  y = Shape(r) }"""
    checked(parse(text), sizes=(0, 2))


def test_replaced_weights_are_released_and_their_names_kept():
    text = """g (float[N,600] x) => (float[N,600] y) <float two = {2}> {
        a = MatMul(x, w)  y = Mul(a, two) }"""
    model = parse(text, w=noise(600, 600))
    graph = prepared_graph(model, Options())
    old = graph.nodes()[0].input(1)
    optimize_graph(graph, Options())
    assert old.weights is None
    assert [tensor.name for tensor in checked(model).graph.initializer] == ["w"]


@pytest.mark.parametrize(
    ("attributes", "shape", "weights"),
    [
        ("<dilations=[3], pads=[4,1]>", (2, 4, 30), (3, 4, 3)),
        ('<group=2, strides=[2,3], auto_pad="SAME_LOWER">', (1, 4, 9, 11), (6, 2, 3, 2)),
    ],
)
def test_a_convolution_of_constants_is_folded(attributes, shape, weights):
    sizes = ",".join("?" * len(shape))
    text = (
        f"g (float[1] x) => (float[{sizes}] y) {{ c = Conv{attributes}(h, w, b)  y = Add(x, c) }}"
    )
    model = parse(text, h=noise(*shape), w=noise(*weights), b=noise(weights[0]))
    assert operators(checked(model)) == "Add"
