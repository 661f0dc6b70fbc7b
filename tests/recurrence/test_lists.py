import numpy as np
import pytest

import loopwise as lw
from tests.recurrence.cells import ELMAN, bodies, cell, hoisted
from tests.support import assert_close, noise, parse, reference

SCRIPTED = f"""g (float[T,2,#] x) => (float[2,#] last, RESULT y) {{
    xs = SplitToSequence<keepdims = 0>(x)  n = SequenceLength(xs)  none = SequenceEmpty()
    ys, last = Loop <body = step (int64 i, bool go, seq(float[2,#]) before, float[2,#] h)
        => (bool more, seq(float[2,#]) after, float[2,#] next) {{
        more = Identity(go)  xt = SequenceAt(xs, i)  {ELMAN}  after = SequenceInsert(before, out)
    }}> (n, yes, none, h0)
    y = ConcatFromSequence<JOIN>(ys) }}"""


def scripted(join, result, *changes):
    text = SCRIPTED.replace("JOIN", join).replace("RESULT", result)
    for change in changes:
        text = text.replace(*change)
    return cell(text)


@pytest.mark.parametrize(
    "model",
    [
        scripted("axis = 0, new_axis = 1", "float[T,2,#]"),
        scripted("axis = -1, new_axis = 1", "float[2,#,T]"),
        scripted("axis = 0", "float[N,#]"),
        scripted("axis = 1", "float[2,N]"),
        scripted(
            "axis = 0, new_axis = 1",
            "float[T,2,#]",
            ("SplitToSequence<keepdims = 0>(x)", "SplitToSequence(x, one)"),
            ("xt = SequenceAt(xs, i)", "row = SequenceAt(xs, i)  xt = Squeeze(row, first)"),
        ),
    ],
)
def test_a_scripted_loop_over_lists(model):
    result, compiled = hoisted(model), lw.compile(model)
    assert bodies(result) == [{"Gather": 1, "MatMul": 1, "Add": 1, "Tanh": 1}]
    for length in (1, 6):
        feeds = {"x": noise(length, 2, 8)}
        assert_close(reference(result, feeds), reference(model, feeds))
        assert_close(compiled.run(feeds), reference(model, feeds))


def test_an_insert_at_the_front_is_left_alone():
    model = scripted("axis = 0", "float[N,#]", ("(before, out)", "(before, out, zero)"))
    result, feeds = hoisted(model), {"x": noise(4, 2, 8)}
    assert bodies(result)[0]["SequenceInsert"] == 1
    assert_close(reference(result, feeds), reference(model, feeds))


UNBIND = ("SplitToSequence<keepdims = 0>(x)", "SplitToSequence<keepdims = 0>(x, one)")


def test_unbind_as_pytorch_writes_it_drops_the_axis():
    model, feeds = scripted("axis = 0, new_axis = 1", "float[T,2,#]", UNBIND), {"x": noise(6, 2, 8)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))
    assert_close(reference(hoisted(model), feeds), reference(model, feeds))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("join", "change"),
    [
        ("axis = 1, new_axis = 1", ("SequenceEmpty()", "SequenceConstruct(h0, h0)")),
        ("axis = -1", ("SequenceEmpty()", "SequenceConstruct(h0)")),
        ("", ("ConcatFromSequence<>(ys)", "SequenceAt(ys, one)")),
    ],
)
def test_a_list_that_a_loop_appends_to(join, change):
    model, feeds = scripted(join, "float[]", change), {"x": noise(3, 2, 8)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))
    assert_close(reference(lw.optimize(model), feeds), reference(model, feeds))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    "nodes",
    [
        "s = SplitToSequence<axis=1>(x, two)  y = SequenceAt(s, back)",
        "s = SplitToSequence<axis=-1, keepdims=0>(x, sizes)  y = SequenceAt(s, back)",
        "s = SplitToSequence<keepdims=0>(x, one)  y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
        "s = SplitToSequence<axis=1, keepdims=0>(x)  y = ConcatFromSequence<axis=0>(s)",
        "s = SplitToSequence<axis=1>(x)  y = ConcatFromSequence<axis=0>(s)",
        "s = SplitToSequence(x)  y = ConcatFromSequence<axis=0>(s)",
        "s = SplitToSequence<axis=1>(x)  r = SequenceErase(s, one)  y = SequenceAt(r, i)",
        "e = Exp(x)  s = SequenceConstruct(x, x)  r = SequenceInsert(s, e, back)"
        "  q = SequenceErase(r)  y = ConcatFromSequence<axis=1, new_axis=1>(q)",
        "e = Exp(x)  s = SequenceConstruct(x, e)  c = Less(i, two)"
        "  y = If(c) <then_branch=t () => (float[] u) { u = SequenceAt(s, one) },"
        "             else_branch=e () => (float[] v) { v = SequenceAt(s, back) }>",
    ],
)
def test_lists_of_known_structure_become_tensors(nodes, opset):
    text = f"g (float[T, 5] x, int64 i) => (float[] y) {{ {nodes} }}"
    model = parse(text, opset, one=1, two=2, back=-1, sizes=[1, 4])
    feeds = {"x": noise(3, 5), "i": np.array(1)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))


def test_empty_frames_are_joined_to_the_right_shape():
    nodes = "s = SplitToSequence<keepdims=0>(x)  y = ConcatFromSequence<axis=0>(s)"
    model = parse(f"g (float[T, 2, N] x) => (float[] y) {{ {nodes} }}")
    for width in (0, 4):
        feeds = {"x": noise(3, 2, width)}
        assert_close(lw.compile(model).run(feeds), reference(model, feeds))


@pytest.mark.parametrize("length", ["1500", "T"])
def test_python_drives_a_collecting_loop_that_is_too_long_to_unroll(length):
    text = f"""g (float[{length}] x) => (float[] y) {{ none = SequenceEmpty()  n = Size(x)
        ys = Loop(n, "", none) <body=b (int64 i, bool c, seq(float[]) old)
            => (bool d, seq(float[]) new) {{ d = Identity(c)  end = Unsqueeze(i, first)
            head = Slice(x, first, end)  sum = ReduceSum(head)  new = SequenceInsert(old, sum) }}>
        y = ConcatFromSequence<axis=0>(ys) }}"""
    model, feeds = parse(text, first=[0]), {"x": noise(1500)}
    with pytest.warns(lw.ReferenceWarning, match="Loop"):
        assert_close(lw.compile(model).run(feeds), reference(model, feeds))
