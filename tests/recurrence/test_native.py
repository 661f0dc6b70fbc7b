import json

import numpy as np
import pytest

import loopwise as lw
from loopwise import pipeline
from loopwise.kernel.program import Loop, flatten
from loopwise.options import Options
from loopwise.recurrence import PASS_NAMES
from loopwise.targets.native import native_target
from tests.recurrence.cells import CELLS, cell, hoisted, weights
from tests.recurrence.test_hoisting import random_cell
from tests.support import DATA, assert_close, needs_data, noise, parse, reference


def check(model, lengths, shape=(2, 8), **options):
    compiled = lw.compile(model, **options)
    for length in lengths:
        feeds = {"x": noise(length, *shape)}
        assert_close(compiled.run(feeds), reference(model, feeds))


def program(model, *shape):
    options = Options()
    graph = pipeline.specialize(pipeline.prepare(model, options), options, {"x": shape}, {}, {})
    return pipeline.schedule(graph, options, native_target())


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("loopwise.recurrence.blocks._BLOCK_SHARE", 2**-18)


@pytest.mark.parametrize("name", CELLS)
def test_cells_at_any_length(name, small_blocks):
    check(cell(CELLS[name]), [1, 5, 2, 5000, 480])


@pytest.mark.parametrize("skip", [*PASS_NAMES, "all"])
def test_each_pass_can_be_skipped(skip):
    check(cell(CELLS["dilated"]), [7], skip=skip)


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_cells(seed):
    check(random_cell(seed), [6])


@pytest.mark.parametrize("name", ["elman", "reverse", "difference", "sliced", "stacked"])
@pytest.mark.parametrize("before", [[], [3, 4]])
def test_zero_steps_give_the_initial_state(name, before):
    compiled = lw.compile(cell(CELLS[name]))
    for length in [*before, 0]:
        results = compiled.run({"x": noise(length, 2, 8)})
    assert_close(results, {"last": noise(2, 8), "y": noise(0, 2, 8)})


def test_a_delay_of_three_takes_three_frames_a_step():
    loops = flatten(program(cell(CELLS["dilated"]), 300, 2, 8).commands)
    assert [each.counter.limit for each in loops if isinstance(each, Loop)] == [100]


def test_a_built_graph_compiles():
    b = lw.Builder()
    x, h = b.input("x", ["T", 3]), b.forward("h", ["T", 4])
    b.define(h, b.op("Tanh", x @ weights(3, 4) + b.future(h, 2) @ weights(4, 4) - b.future(h, 5)))
    graph = b.build(y=h, change=x - b.past(x))
    compiled = lw.compile(graph)
    for length in (1, 8, 9):
        feeds = {"x": noise(length, 3)}
        assert_close(compiled.run(feeds), reference(hoisted(graph), feeds))


def layer(op_type, gates, outputs="y, h", attributes=""):
    count = 2 if "bidirectional" in attributes else 1
    declared = ", ".join(f"float[] {name}" for name in outputs.split(", ") if name != '""')
    return parse(
        f"""g (float[T,2,8] x) => ({declared}) {{
        {outputs} = {op_type} <{attributes} hidden_size = 8> (x, W, R, B, "", h0) }}""",
        W=noise(count, gates * 8, 8) / 4,
        R=noise(count, gates * 8, 8, seed=1) / 8,
        B=noise(count, gates * 16),
        h0=noise(count, 2, 8),
    )


@pytest.mark.parametrize(
    "model",
    [
        layer("LSTM", 4, "y, h, c", 'direction = "bidirectional",'),
        layer("GRU", 3, "y", 'direction = "reverse", linear_before_reset = 1,'),
        layer("RNN", 1, "y, h", 'direction = "bidirectional", activations = ["Relu", "Tanh"],'),
    ],
)
def test_long_layers_run_in_blocks(model, small_blocks):
    check(model, [1, 5000, 480])


@pytest.mark.parametrize(
    "model",
    [cell(CELLS["lstm"].replace(", float[T,2,#] y)", ")")), layer("LSTM", 4, '"", h')],
)
def test_scratch_does_not_grow_with_the_sequence(model):
    assert program(model, 1_000_000, 2, 8).arena_bytes < 2 << 20


@pytest.mark.parametrize("lengths", [None, [4, 2, 1]])
def test_the_scan_of_opset_8(lengths):
    model = parse(
        f"""g (float[3,2] h0, float[3,4,2] x) => (float[3,2] last, float[3,4,2] y) {{
        last, y = Scan <num_scan_inputs = 2, directions = [0, 1], body = step
            (float[2] h, float[2] a, float[2] b) => (float[2] next, float[2] out) {{
            s = Mul(a, h)  next = Add(s, b)  out = Tanh(next)
        }}> ({"lengths" if lengths else '""'}, h0, x, x) }}""",
        opset=8,
        lengths=np.array(lengths or 0),
    )
    feeds = {"h0": noise(3, 2), "x": noise(3, 4, 2)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))


def test_sequences_of_different_lengths_are_refused():
    model = parse(
        """g (float[A] a, float[B] b) => (float[A] y) {
        y = Scan <num_scan_inputs = 2, body = step (float p, float q) => (float r) {
            r = Add(p, q) }> (a, b) }"""
    )
    with pytest.raises(lw.LoopwiseError, match="lengths of its sequences"):
        lw.compile(model).run({"a": noise(2), "b": noise(3)})


@needs_data
@pytest.mark.parametrize("name", ["concat_lstm", "min_gru", "biquad_bank", "gather_loop"])
def test_published_cells(name):
    path = DATA / "loops" / f"{name}.onnx"
    shape = json.loads((DATA / "loops" / "loops.json").read_text())[name]["inputs"]["x"]
    compiled = lw.compile(path)
    for length in (1, 500, 5000):
        feeds = {"x": noise(*(length if size == "T" else size for size in shape))}
        assert_close(compiled.run(feeds), reference(path, feeds))
