import pytest

import loopwise as lw
from tests.recurrence.cells import ELMAN, bodies, cell, hoisted
from tests.support import assert_close, noise, reference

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
