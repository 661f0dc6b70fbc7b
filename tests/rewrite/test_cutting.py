import pickle

import numpy as np
import onnx
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference

W = noise(2, 2, 2)
MODEL = parse(
    """g (float[B, 2, T] x, float gain) => (float[B, 2, ?] y, float[B, 2, T] z) {
      [first] a = Relu(x)
      b = Conv <strides = [2]> (a, w)
      c = Conv <pads = [1, 0]> (b, w)
      y = Mul(c, gain)
      z = Neg(x)
    }""",
    w=W,
)
FEEDS = {"x": noise(1, 2, 12), "gain": np.array(3, np.float32)}


def signature(model, **options):
    compiled = lw.compile(model, **options)
    return [f"{each.name}: {each}" for each in compiled.inputs], list(compiled.output_names)


@pytest.mark.parametrize(
    ("options", "inputs", "outputs"),
    [
        ({"outputs": ["b", "a"]}, ["x: float32[B, 2, T]"], ["b", "a"]),
        ({"inputs": "a", "outputs": "c"}, ["a: float32[B, 2, T]"], ["c"]),
        (
            {"inputs": ["b"]},
            ["b: float32[B, 2, T_1]", "x: float32[B, 2, T]", "gain: float32[]"],
            ["y", "z"],
        ),
        (
            {"inputs": ["gain", "x"], "outputs": "z"},
            ["gain: float32[]", "x: float32[B, 2, T]"],
            "z",
        ),
        ({"inputs": "b", "outputs": "c", "shapes": {"x": [1, 2, 8]}}, ["b: float32[1, 2, 4]"], "c"),
        ({"inputs": "b", "outputs": "c", "shapes": {"b": [1, 2, 5]}}, ["b: float32[1, 2, 5]"], "c"),
        ({"inputs": "b", "outputs": "b"}, ["b: float32[B, 2, T_1]"], "b"),
        (
            {"inputs": ["c", "gain"], "outputs": "y", "constants": {"gain": 2}},
            ["c: float32[B, 2, T_1]"],
            "y",
        ),
        ({"inputs": "c", "outputs": "y", "constants": {"c": W}}, ["gain: float32[]"], "y"),
    ],
)
def test_the_interface_of_a_part(options, inputs, outputs):
    assert signature(MODEL, **options) == (inputs, list(outputs))


def test_two_halves_give_the_whole_in_every_form():
    whole = {"y": reference(MODEL, FEEDS)["y"]}
    front = lw.optimize(MODEL, outputs=["b"])
    feeds = reference(front, {"x": FEEDS["x"]}) | {"gain": FEEDS["gain"]}
    cut = {"inputs": ["b"], "outputs": ["y"]}
    back = lw.optimize(MODEL, **cut)
    for part in (front, back):
        onnx.checker.check_model(part, full_check=True)
    assert_close(reference(back, feeds), whole)
    assert_close(pickle.loads(pickle.dumps(lw.compile(MODEL, **cut))).run(feeds), whole)

    stream = lw.stream(MODEL, chunk=2, **cut)
    first = stream.push(feeds | {"b": feeds["b"][..., :3]})["y"]
    stream = pickle.loads(pickle.dumps(stream))
    rest = [stream.push(feeds | {"b": feeds["b"][..., 3:]})["y"], stream.flush()["y"]]
    assert_close({"y": np.concatenate([first, *rest], 2)}, whole)

    fixed = cut | {"shapes": {"b": [1, 2, 6]}}
    assert lw.to_streaming(MODEL, time={"b": 2}, **fixed).graph.input[0].name == "b"
    assert lw.plan(MODEL, **fixed).kernels
    assert [feed.name for feed in lw.explain(MODEL, seconds=0, **fixed).feeds] == ["b", "gain"]


def test_a_stream_and_an_export_with_a_constant_at_the_cut(tmp_path):
    options = {"inputs": ["b", "w"], "outputs": ["c"], "constants": {"w": 0 * W}}
    assert not lw.stream(MODEL, **options).push({"b": noise(1, 2, 4)})["c"].any()
    exported = lw.export(MODEL, tmp_path, time={"b": 2}, shapes={"b": [1, 2, None]}, **options)
    assert "gain" not in exported.header.read_text()


def test_each_cut_has_its_own_cache_entry(tmp_path):
    for _ in range(2):
        for name in "az":
            model = lw.compile(MODEL, outputs=[name], cache=tmp_path)
            assert list(model.run({"x": FEEDS["x"]})) == [name]


def test_a_state_at_the_cut():
    model = parse("g (float[2] x) => (float[2] y) { h = Neg(x) n = Add(h, x) y = Exp(n) }")
    stream = lw.stream(model, inputs=["h"], outputs=["n", "y"], state={"h": "n"})
    assert np.allclose(stream.push({"x": np.ones((2, 2), np.float32)})["y"][1], np.exp(2))


SIZED = """g (float[T] x, float[T] other) => (float[?] y)
<int64[1] two = {{2}}, float one = {{1}}> {{
  a = Concat <axis = 0> (x, x)
  n = Shape({measured})
  m = Div(n, two)
  r = Expand(one, m)
  y = Concat <axis = 0> (a, r, {more})
}}"""


def test_an_input_is_not_needed_for_a_size_that_the_cut_tells():
    model = parse(SIZED.format(measured="x", more="a"))
    assert signature(model, inputs=["a"]) == (["a: float32[T_1]"], ["y"])
    assert lw.compile(model, inputs=["a"]).run({"a": noise(14)})["y"].shape == (14 + 3 + 14,)


def test_an_input_that_stays_gives_its_own_sizes():
    model = lw.compile(parse(SIZED.format(measured="x", more="x")), inputs=["a"])
    assert model.run({"a": noise(1), "x": noise(8)})["y"].shape == (1 + 4 + 8,)


def test_equal_names_do_not_make_an_input_needless():
    model = lw.compile(parse(SIZED.format(measured="other", more="a")), inputs=["a"])
    assert model.run({"a": noise(2), "other": noise(8)})["y"].shape == (2 + 4 + 2,)


def test_a_constant_that_is_cut_is_not_computed_with():
    model = lw.compile(parse(SIZED.format(measured="x", more="a")), inputs=["a", "two"])
    assert model.run({"a": noise(12), "two": np.array([3])})["y"].shape == (12 + 2 + 12,)


def test_one_result_of_a_node_is_cut_and_the_other_stays():
    model = parse(
        "g (float[4] x) => (float[2] y) {a, b = Split <num_outputs = 2> (x) y = Add(a, b)}"
    )
    feeds = {"a": noise(2), "x": noise(4)}
    expected = {"y": feeds["a"] + feeds["x"][2:]}
    assert_close(lw.compile(model, inputs=["a"]).run(feeds), expected)
    assert_close(reference(lw.optimize(model, inputs=["a"]), feeds), expected)


def test_cutting_around_a_custom_operator():
    head = '<ir_version: 10, opset_import: ["": 18, "own": 1]> g (float[T] x) => (float[T] y) '
    body = "{ a = Neg(x)  b = own.Odd(a)  c = Abs(b)  y = Add(c, x) }"
    assert signature(head + body, outputs="a") == (["x: float32[T]"], ["a"])
    declared = signature(head + "<float[7] b>" + body, inputs="c")
    assert declared[0] == ["c: float32[size_1]", "x: float32[T]"]
    model = lw.compile(head + body, inputs="c")
    assert model.run({"c": noise(2), "x": -noise(2)})["y"].tolist() == [0, 0]
    with pytest.raises(lw.OptionError, match="element type is not known: Odd"):
        lw.compile(head + body, inputs="b")


def test_a_part_with_a_reference_stage():
    model = parse(
        "g (float[2] x) => (float[2] y)"
        "{ a = Neg(x)  s = Cast <to = 8> (a)  b = Cast <to = 1> (s)  c = Abs(b)  y = Exp(c) }"
    )
    with pytest.warns(lw.ReferenceWarning):
        part = lw.compile(model, inputs=["a"], outputs=["c"])
    assert part.run({"a": np.array([-1, 2], np.float32)})["c"].tolist() == [1, 2]


BRANCH = parse(
    """g (bool c, float x) => (float y) { y = If(c) <
      then_branch = t () => (float p) { p = Neg(x) },
      else_branch = e () => (float q) { q = Abs(x) }> }"""
)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (MODEL, {"inputs": ["gian"]}, 'no value of the model. Did you mean "gain"'),
        (MODEL, {"outputs": ["first"]}, 'is a node.\n  Name its result, "a"'),
        (MODEL, {"outputs": [1]}, "must be names of values"),
        (MODEL, {"inputs": {"a": [1, 2, 3]}}, "must be names of values"),
        (MODEL, {"inputs": "b", "shapes": {"c": [1]}}, '"c", which is not an input'),
        (BRANCH, {"outputs": ["p"]}, "lies inside If"),
    ],
)
def test_wrong_names(model, options, message):
    with pytest.raises(lw.OptionError, match=message):
        lw.compile(model, **options)
