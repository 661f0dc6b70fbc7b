"""The small cases of faults that the fuzzers found."""

import numpy as np
import onnx
import pytest

import loopwise as lw
from fuzz.cases import Case
from fuzz.judging import judge
from loopwise.targets.native import native_target
from tests.support import noise, parse


def check(way, model, *feeds, **request):
    assert judge(Case(way, model, list(feeds), request, target=native_target().name)) == (
        "passed",
        "",
    )


@pytest.mark.parametrize("way", ["stream", "to_streaming"])
def test_an_old_pad_with_a_value_that_it_does_not_use_streams(way):
    pad = 'Pad<mode = "edge", pads = [0, 2, 0, 1], value = 0.5>(x)'
    model = parse(f"g (float[3,T] x) => (float[3,U] y) {{ y = {pad} }}", 9)
    check(way, model, {"x": noise(3, 20)}, time={"x": 1})


@pytest.mark.parametrize("offset", [[], [1, 2]])
def test_the_diagonal_of_trilu_is_one_number(offset):
    model = parse("g (float[3,3] x) => (float[3,3] y) { y = Trilu(x, k) }")
    model.graph.initializer.append(onnx.helper.make_tensor("k", 7, [len(offset)], offset))
    with pytest.raises(lw.ModelError, match="one number"):
        lw.compile(model)


def test_notes_that_are_not_utf8_do_not_stop_optimize():
    model = parse("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    model.doc_string = model.graph.doc_string = model.graph.name = model.graph.node[0].name = "caf#"
    optimized = lw.optimize(model.SerializeToString().replace(b"caf#", "café".encode("latin-1")))
    assert (
        optimized.doc_string == optimized.graph.name == optimized.graph.node[0].name == "caf\ufffd"
    )


def test_a_state_may_come_from_an_operator_that_is_not_known():
    model = parse(
        """g (float[2] x, float[2] h) => (float[2] y, float[2] next) {
        a = Exp(x)  s = Add(a, h)  next = own.Cell(s)  y = Neg(s) }"""
    )
    model.opset_import.add(domain="own", version=1)
    assert "Cell" in onnx.printer.to_text(lw.to_streaming(model, state={"h": "next"}))


def test_a_loop_that_is_left_with_nothing_to_do_compiles():
    model = parse(
        """g (float[6] x, float[6] z) => (float[6] y) { y, other, all = Loop<body = b
        (int64 i, bool go, float[6] p, float[6] q) => (more, p2, q2, each) {
        s = Add(p, z)  more = Identity(go)  p2 = Identity(p)  q2 = Tanh(s)  each = Identity(q)
        }>(n, yes, x, z) }""",
        9,
        n=3,
        yes=True,
    )
    check("compile", model, {"x": noise(6), "z": noise(6, seed=1)})


def test_expanding_an_operator_does_not_make_an_old_model_look_malformed():
    model = parse(
        "g (float[4] x, float[4] h) => (y, next) { next = Add(x, h)  y = NonZero(x) }", 12
    )
    with pytest.raises(lw.UnsupportedError, match="depends on computed data"):
        lw.stream(model, state={"h": "next"}).push({"x": noise(2, 4)})


def test_a_window_with_an_empty_result_is_refused():
    model = parse("g (float[2,9] x) => (float[0,9] y) { y = Slice(x, at, at) }", at=[1])
    with pytest.raises(lw.StreamError, match="no rows"):
        lw.stream(model, time={"x": 1}, hop=2)


def test_attention_over_no_keys_gives_zeros():
    text = "g (float[4,T] s, float[T,3] v) => (float[4,3] y) { p = Softmax(s)  y = MatMul(p, v) }"
    check("compile", parse(text), *({"s": noise(4, n), "v": noise(n, 3)} for n in (2, 5, 0)))


def test_a_product_of_one_term_is_never_minus_zero():
    text = "g (float[6,1] x) => (float[6,2] y) { a = MatMul(x, w)  y = Reciprocal(a) }"
    check("compile", parse(text, w=np.float32([[1, 0]])), {"x": noise(6, 1)})


def test_a_slice_with_scalar_bounds_in_a_step():
    body = "part = Slice(x, first, last, axis)  y = Exp(part)  next = Add(h, x)"
    text = f"g (float[6] x, float[6] h) => (float[3] y, float[6] next) {{ {body} }}"
    stream = lw.stream(parse(text, first=1, last=4, axis=0), state={"h": "next"})
    x = noise(5, 6)
    np.testing.assert_allclose(stream.push({"x": x})["y"], np.exp(x[:, 1:4]), rtol=1e-6)
