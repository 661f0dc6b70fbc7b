import numpy as np
import onnxruntime
import pytest

import loopwise as lw
from loopwise.frontends.sources import load_graph

HEAD = '<ir_version: 10, opset_import: ["": 18, "own": 1]> g '
X, AT = np.arange(4, dtype=np.float32), np.array([3, -4, 3], np.int32)
SIGNATURE = "(float[4] x, int32[N] at) => (float[?] y) <int64[1] last = {-1}>"
SCATTER = 'u = Gather(x, at)  y = ScatterND <reduction = "add"> (x, rows, u)'
BODIES = {
    "scatter": (f"{{ rows = Unsqueeze(at, last)  {SCATTER} }}", [0, 1, 2, 9]),
    "gather": ("{ rows = Unsqueeze(at, last)  y = GatherND(x, rows) }", [3, 0, 3]),
    "folded": (
        "{ rows = Constant <value = int32[2, 1] {1, 0}> ()  t = Constant <value = float[2] {5, 6}>"
        " ()  y = GatherND(t, rows) }",
        [6, 5],
    ),
    "in a branch": (
        """{ rows = Unsqueeze(at, last)  n = Size(at)  c = Cast <to = 9> (n)
        y = If(c) <then_branch = a () => (float[?] p) { p = GatherND(x, rows) },
                   else_branch = b () => (float[?] q) { q = Neg(x) }> }""",
        [3, 0, 3],
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_int32_indexes_compile_and_are_written_as_the_standard_wants(name):
    body, expected = BODIES[name]
    text, feeds = HEAD + SIGNATURE + body, {"x": X, "at": AT}
    assert lw.compile(text).run(feeds)["y"].tolist() == expected
    session = onnxruntime.InferenceSession(lw.optimize(text).SerializeToString())
    assert session.run(None, feeds)[0].tolist() == expected


def test_int32_indexes_in_a_function():
    function = '<domain: "own", opset_import: ["": 18]> F (a, b) => (c) { c = GatherND(a, b) }'
    text = HEAD + SIGNATURE + "{ rows = Unsqueeze(at, last)  y = own.F(x, rows) }" + function
    assert lw.compile(text).run({"x": X, "at": AT})["y"].tolist() == [3, 0, 3]


def test_int32_indexes_in_a_reference_stage():
    text = HEAD + "(string[2] x, int32[1, 1] at) => (string[1] y) { y = GatherND(x, at) }"
    with pytest.warns(lw.ReferenceWarning):
        model = lw.compile(text)
    feeds = {"x": np.array(["a", "b"], object), "at": np.array([[1]], np.int32)}
    assert model.run(feeds)["y"].tolist() == ["b"]


def test_other_indexes_are_left_alone():
    text = HEAD + SIGNATURE + BODIES["gather"][0]
    assert len(load_graph(text.replace("int32", "int64")).members) == 2
    with pytest.raises(lw.ModelError, match="cannot be float32"):
        lw.compile(text.replace("int32[N]", "float[3]"))
