import pytest

from loopwise import pipeline
from loopwise.ops.decisions import decisive_values
from loopwise.ops.inference import infer_graph
from loopwise.options import Options
from tests.support import parse

BRANCH = """y = If (c) <
    then_branch = t () => (float[4] p) { p = %s (a) },
    else_branch = e () => (float[4] q) { q = Neg (a) }
>"""


@pytest.mark.parametrize(
    ("tail", "is_decisive"),
    [
        ("b = Cast <to = 6> (a)  y = Cast <to = 1> (b)", True),
        ("b = Exp (a)  y = Round (b)", True),
        ("b = Greater (a, x)  y = Where (b, x, x)", True),
        ("y = Hardmax (a)", True),
        (BRANCH % "Floor", True),
        (BRANCH % "Tanh", False),
        ("y = Softmax (a)", False),
        ("b = IsNaN (a)  y = Where (b, x, a)", False),
        ("b = Shape (a)  y = Reshape (a, b)", False),
        ("b = Greater (x, x)  y = Where (b, a, x)", False),
    ],
)
def test_a_value_is_decisive_if_it_leads_to_a_step(tail, is_decisive):
    model = parse(f"g (float[4] x, bool c) => (float[4] y) {{ a = Sin (x)  {tail} }}")
    graph = pipeline.prepare(model, Options())
    infer_graph(graph)
    assert ("a" in {value.name for value in decisive_values(graph)}) == is_decisive
