"""Recurrences over sequences of no frames."""

import numpy as np
import pytest

import loopwise as lw
from tests.recurrence.cells import ELMAN, cell
from tests.support import assert_close, noise, parse, reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(kind, direction, *, has_lengths, layout=0, units=2):
    count, states = 1 + (direction == "bidirectional"), 1 + (kind == "LSTM")
    results = ", ".join("yhc"[: 1 + states])
    text = f"""g (float[A, B, 3] x {", int32[N] lengths" * has_lengths}) => ({results}) {{
        {results} = {kind}<hidden_size={units}, direction="{direction}", layout={layout}>(
            x, W, R, "", {"lengths" if has_lengths else '""'} {", first" * states}) }}"""
    first, rows = noise(count, 2, units), GATES[kind] * units
    weights = {"W": noise(count, rows, 3) / 4, "R": noise(count, rows, units) / 8}
    return parse(text, first=first.swapaxes(0, 1) if layout else first, **weights)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(("direction", "layout"), [("reverse", 0), ("bidirectional", 1)])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_an_empty_sequence_ends_in_zeros(kind, direction, layout, has_lengths):
    model = layer(kind, direction, has_lengths=has_lengths, layout=layout)
    # ONNX Runtime has no layout 1, and aborts on an empty GRU that is given no lengths.
    judge, compiled = layer(kind, direction, has_lengths=True), lw.compile(lw.optimize(model))
    for steps in (0, 3, 5, 0):
        x, lengths = noise(steps, 2, 3), np.array([steps * (not has_lengths), steps], np.int32)
        expected = reference(judge, {"x": x, "lengths": lengths})
        if layout:
            expected = {name: np.moveaxis(each, -2, 0) for name, each in expected.items()}
        feeds = {"x": x.swapaxes(0, layout)} | ({"lengths": lengths} if has_lengths else {})
        assert_close(compiled.run(feeds), expected)


def test_a_layer_in_blocks_keeps_its_state_over_an_empty_rest():
    model = layer("LSTM", "forward", has_lengths=False, units=64)
    compiled = lw.compile(model)
    for steps in (2100, 2101, 2160):  # Blocks have 240 frames.
        feeds = {"x": noise(steps, 2, 3)}
        assert_close(compiled.run(feeds), reference(model, feeds))
    assert not any(each.any() for each in compiled.run({"x": noise(0, 2, 3)}).values())


LOOP = f"""g (float[T,2,#] x) => (float[2,#] last, float[T,2,#] y) {{
    shape = Shape(x)  n = Gather(shape, zero)
    last, y = Loop <body = step (int64 i, bool go, float[2,#] h)
        => (bool more, float[2,#] next, float[2,#] out) {{
        more = Identity(go)  xt = Gather(x, i)  {ELMAN} }}> (n, yes, h0) }}"""
SCAN = f"""g (float[T,2,#] x) => (float[2,#] last, float[T,2,#] y) {{
    last, y = Scan <num_scan_inputs = 1, scan_input_directions = [1],
        body = step (float[2,#] h, float[2,#] xt) => (float[2,#] next, float[2,#] out) {{
        {ELMAN} }}> (h0, x) }}"""


@pytest.mark.parametrize("lengths", [(0,), (3, 4, 0)])
@pytest.mark.parametrize("text", [LOOP, SCAN], ids=["Loop", "Scan"])
def test_a_loop_of_no_steps_gives_its_initial_state(text, lengths):
    empty = {"x": noise(0, 2, 8)}
    expected = reference(cell(LOOP), empty)  # ONNX Runtime rejects such a Scan.
    for shapes in (None, {"x": [0, 2, 8]})[: 1 + (len(lengths) == 1)]:
        optimized = lw.optimize(cell(text), shapes=shapes)
        if text is LOOP:
            assert_close(reference(optimized, empty), expected)
        for model in (cell(text), optimized):
            compiled = lw.compile(model, shapes=shapes)
            results = [compiled.run({"x": noise(length, 2, 8)}) for length in lengths]
            assert_close(results[-1], expected)
