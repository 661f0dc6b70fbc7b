"""Folding within a budget of bytes."""

import numpy as np
import onnx

import loopwise as lw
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
