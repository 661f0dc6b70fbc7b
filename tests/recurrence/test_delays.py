import numpy as np
import pytest

import loopwise as lw
from loopwise.graph import verify
from loopwise.graph.components import strong_components
from loopwise.recurrence import order_loops
from loopwise.recurrence.delays import DelayLoop
from tests.recurrence.cells import bodies, hoisted, weights
from tests.support import assert_close, noise, reference

W, U, BIAS = weights(3, 4), weights(4, 4), noise(4)


def run(graph, **feeds):
    verify(graph)
    return reference(hoisted(graph), feeds)


def delayed(builder, direction, *arguments):
    return getattr(builder, direction)(*arguments)


def stepwise(step, length, direction, delays, initial):
    """Evaluate `h[t] = step(t, h[t -+ d] for each d)` by its definition."""
    h, sign = {}, 1 if direction == "past" else -1
    for t in range(length)[::sign]:
        h[t] = step(t, *(h.get(t - sign * delay, initial) for delay in delays))
    return np.array([h[t] for t in range(length)], np.float32)


@pytest.mark.parametrize("direction", ["past", "future"])
def test_an_accumulator_matches_its_closed_form(direction):
    b = lw.Builder()
    x, h = b.input("x", ["T", 3]), b.forward("h", ["T", 4])
    b.define(h, x @ W + BIAS + delayed(b, direction, h, 1, 0.5))
    order = slice(None, None, 1 if direction == "past" else -1)
    for length in (1, 9):
        data = noise(length, 3)
        expected = np.cumsum((data @ W + BIAS)[order], 0)[order] + np.float32(0.5)
        assert_close(run(b.build(y=h), x=data), {"y": expected})


@pytest.mark.parametrize("direction", ["past", "future"])
@pytest.mark.parametrize("delays", [(3, 3), (1, 2), (4, 6), (2, 40), (33, 50)])
def test_any_delays(direction, delays):
    b = lw.Builder()
    x, h = b.input("x", ["T", 3]), b.forward("h", ["T", 4])
    near, far = (delayed(b, direction, h, delay, BIAS) for delay in delays)
    b.define(h, b.op("Tanh", x @ W + near @ U - far * 0.5))
    graph = b.build(y=h)
    for length in (1, 5, 66, 101):
        data = noise(length, 3)

        def step(t, near, far, data=data):
            return np.tanh(data[t] @ W + near @ U - far * 0.5)

        expected = stepwise(step, length, direction, delays, BIAS)
        assert_close(run(graph, x=data), {"y": expected})


@pytest.mark.parametrize("length", [0, 1, 2, 5])
def test_a_delay_on_no_cycle_is_a_shift(length):
    b, edge = lw.Builder(), noise(2, 3)
    x, data = b.input("x", ["T", 3]), noise(length, 3)
    graph = b.build(early=b.future(x, 2, edge), late=b.past(x, 2, edge))
    assert bodies(hoisted(graph)) == []
    early, late = np.concatenate([data, edge])[2:], np.concatenate([edge, data])[:length]
    assert_close(run(graph, x=data), {"early": early, "late": late})


def test_separate_loops_may_differ_in_direction():
    b = lw.Builder()
    x, up, down = b.input("x", ["T", "B"]), b.forward("up", ["T", "B"]), b.forward("d", ["T", "B"])
    b.define(down, up + b.future(down))
    b.define(up, x + b.past(up))
    data = noise(6, 2)
    expected = np.cumsum(np.cumsum(data, 0)[::-1], 0)[::-1]
    assert_close(run(b.build(y=down, again=down), x=data), {"y": expected, "again": expected})


def test_stacked_projected_lstms():
    b, data = lw.Builder(), noise(7, 3)
    term, expected = b.input("x", ["T", 3]), data
    for layer in range(2):
        gates, projection = weights(6, 16, layer), weights(4, 3, layer)
        h, c = b.forward(f"h{layer}", ["T", 3]), b.forward(f"c{layer}", ["T", 4])
        total = b.op("Concat", term, b.past(h), axis=1) @ gates
        i, f, o, g = b.ops("Split", b.op("Sigmoid", total), outputs=4, axis=1, num_outputs=4)
        b.define(c, f * b.past(c) + i * g)
        b.define(h, (o * b.op("Tanh", c)) @ projection)
        term, rows, hidden, memory = h, [], np.zeros(3), np.zeros(4)
        for frame in expected:
            i, f, o, g = np.split(1 / (1 + np.exp(-np.concatenate([frame, hidden]) @ gates)), 4)
            memory = f * memory + i * g
            hidden = (o * np.tanh(memory)) @ projection
            rows.append(hidden)
        expected = np.array(rows, np.float32)
    graph = b.build(y=term)
    assert [body["Concat"] for body in bodies(hoisted(graph))] == [0, 0]
    assert_close(run(graph, x=data), {"y": expected})


def test_padding_behind_a_short_sequence_does_not_reach_it():
    b, data = lw.Builder(), noise(5, 2)
    x, h = b.input("x", ["T", 2]), b.forward("h", ["T", 2])
    b.define(h, b.op("Where", b.op("IsNaN", x), 0, x + b.future(h)))
    data[3:, 1] = np.nan
    expected = np.cumsum(np.nan_to_num(data)[::-1], 0)[::-1]
    assert_close(run(b.build(y=h), x=data), {"y": expected})


def test_a_loop_that_reads_no_sequence():
    b = lw.Builder()
    b.input("x", ["T"])
    n = b.forward("n", ["T"], np.int64)
    b.define(n, b.past(n) + 1)
    assert_close(run(b.build(y=n), x=noise(4)), {"y": np.arange(1, 5)})


def test_a_delay_that_feeds_itself_is_a_loop():
    b = lw.Builder()
    delay = b.past(b.forward("h", ["T"])).value.producer
    delay.graph.unlink(delay)
    delay.inputs[0] = delay.outputs[0]
    delay.graph.link(delay)
    assert order_loops(delay.graph) == [DelayLoop([delay], is_backward=False)]


def test_reshapes_inside_a_loop():
    b, data = lw.Builder(), noise(5, 4)
    x, h = b.input("x", [5, 4]), b.forward("h", [5, 4])
    pairs = b.op("Transpose", b.op("Reshape", b.past(h), [5, 2, 2]), perm=[0, 2, 1])
    b.define(h, x + b.op("Reshape", pairs, [-1, 4]))
    expected = stepwise(lambda t, h: data[t] + h[[0, 2, 1, 3]], 5, "past", [1], np.zeros(4))
    assert_close(run(b.build(y=h), x=data), {"y": expected})


def test_a_cycle_with_no_delay_names_its_nodes():
    b = lw.Builder()
    x, h = b.input("x", ["T", 4]), b.forward("h", ["T", 4])
    mixed = b.op("Add", x + b.past(h), h, name="mix")
    b.define(h, b.op("Tanh", mixed, name="squash"))
    with pytest.raises(lw.ModelError, match="cycle with no delay") as error:
        b.build(y=h)
    assert all(f'"{name}"' in str(error.value) for name in ("mix", "squash", "h"))
    assert "Delay" not in str(error.value)


def test_a_value_defined_as_itself_is_a_cycle():
    b = lw.Builder()
    h = b.forward("h", ["T"])
    b.define(h, h)
    with pytest.raises(lw.ModelError, match="cycle with no delay"):
        b.build(y=h)


def test_a_loop_with_both_directions_names_its_nodes():
    b = lw.Builder()
    h = b.forward("h", ["T", 4])
    b.define(h, b.op("Add", b.past(h), b.future(h), name="mix"))
    with pytest.raises(lw.ModelError, match=r'(?s)both directions.*past_h.*future_h.*"mix"'):
        b.build(y=h)


def test_an_operator_across_time_cannot_be_in_a_loop():
    b = lw.Builder()
    x, h = b.input("x", ["T", 4]), b.forward("h", ["T", 4])
    b.define(h, x + b.op("Softmax", b.past(h), axis=0, name="over_time"))
    with pytest.raises(lw.ModelError, match=r"over_time.*one frame at a time"):
        b.build(y=h)


def test_an_initial_state_cannot_come_from_its_own_loop():
    b = lw.Builder()
    h = b.forward("h", ["T", 4])
    b.define(h, b.past(h, 1, b.op("ReduceSum", h)))
    with pytest.raises(lw.ModelError, match="initial state"):
        b.build(y=h)


def test_a_deep_graph_with_many_loops():
    b = lw.Builder()
    term = b.input("x", ["T", 1])
    for index in range(30):
        h = b.forward(f"h{index}", ["T", 1])
        term = term + b.past(h)
        for _ in range(100):
            term = -term
        b.define(h, term)
    graph = b.build(y=term)
    assert [node.op_type for node in graph.members].count("Scan") == 30


@pytest.mark.parametrize("seed", range(20))
def test_components_are_the_classes_of_mutual_reach(seed):
    edges = np.random.default_rng(seed).random((14, 14)) < 0.11
    reach = np.linalg.matrix_power(edges | np.eye(14, dtype=bool), 14)
    found = strong_components(range(14), lambda v: np.flatnonzero(edges[v]).tolist())
    place = np.array([next(k for k, c in enumerate(found) if v in c) for v in range(14)])
    assert ((place[:, None] == place) == (reach & reach.T)).all()
    assert (place[:, None] >= place)[edges].all()


@pytest.mark.parametrize("equation", ["ti,ij->tj", "ti,ij->jt"])
def test_an_operator_may_lie_on_a_cycle_if_its_labels_keep_time_on_axis_0(equation):
    b, weights, x = lw.Builder(), noise(4, 4) / 4, noise(4, 4, seed=1)
    h = b.forward("h", [4, 4])
    b.define(h, b.input("x", [4, 4]) + b.op("Einsum", b.past(h), weights, equation=equation))
    if equation.endswith("jt"):
        with pytest.raises(lw.ModelError, match="one frame at a time"):
            b.build(y=h)
        return
    expected = x.copy()
    for step in range(1, 4):
        expected[step] += expected[step - 1] @ weights
    assert_close(lw.compile(b.build(y=h)).run({"x": x}), {"y": expected})
