import random

import pytest

from loopwise.errors import EditError
from loopwise.frontends.sources import load_graph
from loopwise.graph import Editor, Listener, format_graph, verify
from tests.support import parse

CHAIN = "g (float[2] x) => (float[2] y) { a = Relu(x) b = Neg(a) y = Add(b, x) }"


class Journal(Listener):
    def __init__(self, veto=False):
        self.events, self.veto = [], veto

    def node_added(self, node):
        self.events.append(f"+{node.op_type}")

    def input_changed(self, node, slot, old):
        self.events.append(f"{node.op_type}.{slot}")

    def node_removed(self, node):
        self.events.append(f"-{node.op_type}")

    def validate(self):
        if self.veto:
            raise EditError("vetoed")


def swap_relu_for_abs(editor):
    relu = editor.graph.nodes()[0]
    editor.replace(relu.outputs[0], editor.add("Abs", relu.inputs).outputs[0])
    editor.remove(relu)


def test_listeners_hear_each_edit():
    graph, journal = load_graph(parse(CHAIN)), Journal()
    swap_relu_for_abs(Editor(graph, [journal]))
    verify(graph)
    assert journal.events == ["+Abs", "Neg.0", "-Relu"]
    assert [node.op_type for node in graph.nodes()] == ["Abs", "Neg", "Add"]


def test_a_veto_rolls_everything_back():
    graph, journal = load_graph(parse(CHAIN)), Journal(veto=True)
    before, editor = format_graph(graph), Editor(graph, [journal])
    with pytest.raises(EditError, match="vetoed"), editor.transaction():
        swap_relu_for_abs(editor)
    verify(graph)
    assert format_graph(graph) == before
    assert journal.events[3:] == ["+Relu", "Neg.0", "-Abs"]


def test_an_outer_failure_undoes_a_finished_inner_transaction():
    graph = load_graph(parse(CHAIN))
    before, editor = format_graph(graph), Editor(graph)
    with pytest.raises(KeyError), editor.transaction():
        with editor.transaction():
            swap_relu_for_abs(editor)
        raise KeyError
    assert format_graph(graph) == before


def test_a_node_in_use_stays():
    graph = load_graph(parse(CHAIN))
    with pytest.raises(EditError, match="still reads"):
        Editor(graph).remove(graph.nodes()[-1])


def test_the_verifier_sees_an_edit_that_went_round_the_editor():
    graph = load_graph(parse(CHAIN))
    graph.nodes()[1].inputs[0] = graph.inputs[0]
    with pytest.raises(EditError):
        verify(graph)


def test_a_clone_is_independent():
    graph = load_graph(parse(CHAIN))
    twin = graph.clone()
    swap_relu_for_abs(Editor(twin))
    assert "Relu" in format_graph(graph)
    assert "Relu" not in format_graph(twin)


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_edges_that_close_a_cycle_are_refused(seed):
    rng = random.Random(seed)
    graph = load_graph(parse(CHAIN))
    editor = Editor(graph)
    nodes = [editor.add("Add", graph.inputs * 2) for _ in range(30)]

    def descendants(node):
        found, pending = {node}, [node]
        while pending:
            fresh = set(pending.pop().successors()) - found
            found |= fresh
            pending += fresh
        return found

    for _ in range(300):
        source, reader = rng.choice(nodes), rng.choice(nodes)
        if source in descendants(reader):
            with pytest.raises(EditError, match="cycle"):
                editor.set_input(reader, 0, source.outputs[0])
        else:
            editor.set_input(reader, rng.randrange(2), source.outputs[0])
        verify(graph)
