"""The editor's order and transactions, against a plain search for cycles."""

import random

import pytest

from loopwise.errors import EditError
from loopwise.frontends.sources import load_graph
from loopwise.graph import Editor, Listener, format_graph, verify
from tests.support import parse


def depends_on(value, node):
    pending, seen = [value.producer], set()
    while pending:
        earlier = pending.pop()
        if earlier and earlier not in seen:
            seen.add(earlier)
            pending += earlier.predecessors()
    return node in seen


@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_cycles_are_refused(seed):
    choose = random.Random(seed)
    body = " ".join(f"v{n + 1} = Add(v{choose.randint(0, n)}, v0)" for n in range(30))
    graph = load_graph(parse(f"g (float v0) => (float v30) {{ {body} }}"))
    editor, nodes = Editor(graph), graph.nodes()
    for _ in range(200):
        node, value = choose.choice(nodes), choose.choice(nodes).outputs[0]
        if depends_on(value, node):
            with pytest.raises(EditError, match="cycle"):
                editor.set_input(node, 1, value)
        else:
            editor.set_input(node, choose.randrange(2), value)
        verify(graph)


def test_a_veto_rolls_back_every_kind_of_edit():
    class Veto(Listener):
        def validate(self):
            raise EditError("no")

    text = """g (float x, bool p) => (float y) { a = Exp(x)
        y = If(p) <then_branch = t () => (float r) { r = Sin(a) },
                   else_branch = e () => (float s) { s = Neg(x) }> }"""
    graph = load_graph(parse(text))
    before, editor = format_graph(graph), Editor(graph, [Veto()])
    exp, branch = graph.nodes()
    with pytest.raises(EditError, match="no"), editor.transaction():
        editor.replace(exp.outputs[0], editor.add("Tanh", graph.inputs[:1]).outputs[0])
        editor.remove(exp)
        editor.keep_captures(branch, [1])
    verify(graph)
    assert format_graph(graph) == before
