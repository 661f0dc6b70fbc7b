"""The cases of Theano's destroy handler, and those that its fast mode gets wrong."""

import random

import numpy as np
import pytest

from loopwise.errors import EditError
from loopwise.graph import Context, Editor, Graph, Port, Value
from loopwise.schedule.memory.aliases import Aliasing, AliasTracker

MODES = ("incremental", "full", "fast")
every_mode = pytest.mark.parametrize("mode", MODES)
exact_modes = pytest.mark.parametrize("mode", MODES[:2])


class Sketch:
    def __init__(self, mode, graph=None):
        self.graph = graph or Graph(Context({}, lambda *_: None, preserve=frozenset({"kept"})))
        self.tracker = AliasTracker(self.graph, mode)
        self.editor = Editor(self.graph, [self.tracker])

    def op(self, *inputs, **aliasing):
        with self.editor.transaction():
            return self.editor.add("Op", inputs, {"aliasing": Aliasing(**aliasing)}).outputs[0]

    def view(self, x):
        return self.op(x, views={0: 0})

    def add_into(self, x, y, **waivers):
        return self.op(x, y, overwrites=[0], **waivers)

    def copy(self, x):
        """Slot 1 can make it a view, and slot 2 an overwriter."""
        return self.op(x, None, None, views={1: 0}, overwrites=[2], tolerates_same=[(2, 0)])

    def set(self, result, slot, value):
        with self.editor.transaction():
            self.editor.set_input(result.producer, slot, value)

    def allows(self, edit, *args, **keywords):
        before = {node: list(node.inputs) for node in self.graph.members}
        try:
            edit(*args, **keywords)
        except EditError:
            assert {node: node.inputs for node in self.graph.members} == before
            self.tracker.validate()
            AliasTracker(self.graph, "full").validate()
            return False
        return True


@every_mode
def test_a_value_cannot_be_read_after_it_is_overwritten(mode):
    g = Sketch(mode)
    x = g.op()
    total = g.add_into(x, g.op())
    assert not g.allows(g.op, total, x)

    def read_through_a_view():
        with g.editor.transaction():
            g.op(total, g.view(x))

    assert not g.allows(read_through_a_view)


@exact_modes
def test_a_copy_may_be_read_afterwards_until_it_becomes_a_view(mode):
    g = Sketch(mode)
    x = g.op()
    total, copy = g.add_into(x, g.op()), g.copy(x)
    product = g.op(total, copy)
    assert copy.producer in g.graph.members
    assert total.producer in g.tracker.successors(copy.producer)
    assert not g.allows(g.set, copy, 1, x)
    g.set(product, 0, None)
    assert g.allows(g.set, copy, 1, x)
    assert not g.allows(g.set, product, 0, total)
    g.set(copy, 1, None)
    assert g.allows(g.set, product, 0, total)


@exact_modes
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("first", [0, 1])
def test_the_update_that_closes_a_ring_is_refused(mode, size, first):
    g = Sketch(mode)
    values = [g.op() for _ in range(size)]
    pairs = [(values[(first + i) % size], values[(first + i + 1) % size]) for i in range(size)]
    assert [g.allows(g.add_into, *pair) for pair in pairs] == [True] * (size - 1) + [False]


@every_mode
def test_an_overwriter_needs_a_waiver_to_read_its_target_again(mode):
    g = Sketch(mode)
    x, y = g.op(), g.op()
    assert not g.allows(g.add_into, x, x)
    assert g.allows(g.add_into, x, x, tolerates_same=[(0, 1)])
    view = g.view(y)
    assert not g.allows(g.add_into, view, y, tolerates_same=[(0, 1)])


@exact_modes
def test_a_root_has_one_overwriter(mode):
    g = Sketch(mode)
    x = g.op()
    near, far = g.view(x), g.view(g.view(x))
    assert g.allows(g.add_into, near, None)
    assert not any(g.allows(g.add_into, value, None) for value in (x, near, far))


@every_mode
def test_protection_holds_through_views_and_in_a_clone(mode):
    g = Sketch(mode)
    fed, kept, output = Value("fed"), g.op(), g.op()
    kept.name = "kept"
    g.graph.inputs.append(fed)
    g.graph.add_output(output, Port("y"))
    for value in (fed, kept, output, Value.constant(np.ones(2))):
        g.view(g.view(value)).name = "end"
    for each in (g, Sketch(mode, g.graph.clone())):
        ends = [node.outputs[0] for node in each.graph.members if node.outputs[0].name == "end"]
        assert [each.allows(each.add_into, end, None) for end in ends] == [False] * 4


@exact_modes
def test_one_of_five_copies_must_stay(mode):
    g = Sketch(mode)
    chain = [g.op()]
    for _ in range(5):
        chain.append(g.copy(chain[-1]))
    g.op(g.add_into(chain[0], None), chain[-1])
    assert sum(g.allows(g.set, chain[i + 1], 1, chain[i]) for i in range(5)) == 4


@every_mode
def test_an_operand_that_is_only_read_may_become_a_constant(mode):
    g = Sketch(mode)
    total, constant = g.add_into(g.op(), g.op()), Value.constant(np.ones(2))
    assert g.allows(g.set, total, 1, constant)
    assert g.allows(g.set, total, 1, g.view(constant))
    assert not g.allows(g.set, total, 0, constant)


@every_mode
def test_chains_of_views_and_updates_are_followed(mode):
    g = Sketch(mode)
    value = g.op()
    for _ in range(6):
        value = g.add_into(g.add_into(g.view(g.view(value)), None), None)
    assert len(g.graph.members) == 25


@every_mode
def test_a_later_edit_cannot_add_a_late_reader(mode):
    g = Sketch(mode)
    x = g.op()
    product = g.op(g.add_into(x, None), g.op())
    assert not g.allows(g.set, product, 1, x)


@pytest.mark.parametrize("seed", range(40))
def test_random_edits_are_decided_as_a_full_search_decides_them(seed):
    choose = random.Random(seed)
    sketches = [Sketch(mode) for mode in ("incremental", "full", "fast", "full")]
    values = [[g.op(None, None, None, None)] for g in sketches]
    for count in range(1, 25):
        first, second = choose.randrange(count), choose.randrange(count)
        for g, made in zip(sketches, values, strict=True):
            aliasing = {"views": {1: 0}, "overwrites": [2], "tolerates_same": [(2, 0)]}
            made.append(g.op(made[first], None, None, made[second], **aliasing))

    def edit(which, node, slot, other):
        result = values[which][node]
        value = values[which][other] if slot in (0, 3) else other % 4 and result.producer.inputs[0]
        return sketches[which].allows(sketches[which].set, result, slot, value or None)

    decisions = set()
    for _ in range(100):
        change = choose.randrange(1, 25), choose.choice([0, 1, 2, 2, 3]), choose.randrange(25)
        decisions.add(decision := edit(0, *change))
        assert decision == edit(1, *change)
        assert not edit(2, *change) or edit(3, *change)
        for node in sketches[0].graph.members:
            assert all(node.rank < later.rank for later in sketches[0].tracker.successors(node))
    assert decisions == {True, False}
