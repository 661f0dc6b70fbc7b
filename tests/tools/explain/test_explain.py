import dataclasses
import json

import numpy as np
import onnx
import pytest
from rich.console import Console

import loopwise as lw
from loopwise.pass_runner import observed
from loopwise.tools.explain.recorder import Recorder
from loopwise.tools.explain.terminal import summary
from tests.support import DATA, assert_close, needs_data, noise, parse, reference

DENSE = parse(
    "g (float[8,32] x) => (float[8,16] y) { i = Identity(x) p = MatMul(i, w) y = Relu(p) }",
    w=noise(32, 16),
)
SCAN = parse(
    """g (float[T,1,8] x, float[1,16] h0, float[16,16] u) => (float[T,1,16] y) {
        last, y = Scan<num_scan_inputs=1, body=b (float[1,16] h, float[1,8] f) => (n, o) {
            fixed = Sin(u)
            projected = MatMul(f, w)
            fed_back = MatMul(h, fixed)
            total = Add(projected, fed_back)
            n = Tanh(total)
            o = Identity(n)
        }>(h0, x)
    }""",
    w=noise(8, 16),
)
CONV = parse(
    "g (float[N,2,T] x) => (float[N,4,T] y) { y = Conv<pads=[3,1]>(x, w) }", w=noise(4, 2, 5)
)
BRANCH = parse("""g (bool c, float[64] x) => (float[64] y) {
    y = If<then_branch=t () => (a) { a = Exp(x) }, else_branch=e () => (b) { b = Tanh(x) }>(c)
}""")
WHILE = parse(
    """g (float[4] x) => (float[4] y) {
        y = Loop<body=b (int64 i, bool c, float[4] v) => (again, n) {
            n = Add(v, v)
            top = ReduceMax<keepdims=0>(n)
            again = Less(top, most)
        }>("", yes, x)
    }""",
    most=np.float32(100),
    yes=True,
)


def explain(model, feeds=None, **keywords):
    return lw.explain(model, feeds, seconds=0, **keywords)


def ran(found, word):
    return [kernel for kernel in found.kernels if any(word in node for node in kernel.nodes)]


def test_a_product_has_its_names_work_and_limit(target):
    found = explain(DENSE)
    (kernel,) = found.kernels
    assert {'MatMul "p"', 'Relu "y"'} <= set(kernel.nodes)
    assert (kernel.trips, kernel.multiply_adds) == (1, 8 * 32 * 16)
    assert kernel.bytes == 4 * (8 * 32 + 32 * 16 + 8 * 16)
    machine = found.machine
    assert kernel.limit_seconds == max(
        kernel.multiply_adds / machine.multiply_adds_per_second,
        kernel.bytes / machine.bytes_per_second,
    )
    (nest,) = kernel.nests
    assert sorted((a.extent, a.is_reduced) for a in nest) == [(8, False), (16, False), (32, True)]
    assert max(axis.lanes for axis in nest) > 1 and not kernel.is_scalar
    assert json.loads(json.dumps(dataclasses.asdict(found)))["machine"]["target"] == target.name


def test_passes_say_what_they_changed():
    before = DENSE.SerializeToString()
    found = explain(DENSE)
    assert [(each.name, each.nodes_after) for each in found.passes] == [("read", 3)]
    (change,) = found.stages[0].passes
    assert (change.nodes_before, change.nodes_after) == (3, 2)
    assert (change.rules, change.operators) == ({"drop_identity": 1}, {"Identity": -1})
    assert not explain(DENSE, skip="drop_identity").stages[0].passes
    assert DENSE.SerializeToString() == before


def test_a_loop_says_what_was_hoisted():
    found = explain(SCAN, {"x": noise(20, 1, 8)})
    (loop,) = found.stages[0].loops
    assert (loop.steps, loop.invariant) == (20, ('Sin "fixed"',))
    assert 'MatMul "projected"' in loop.batched and 'MatMul "fed_back"' in loop.sequential
    (cell,) = ran(found, "fed_back")
    assert (cell.trips, cell.multiply_adds) == (20, 20 * 16 * 16)
    assert [feed.is_made_up for feed in found.feeds] == [False, True, True]
    (loop,) = explain(SCAN, skip="hoist,hoist_invariants").stages[0].loops
    assert (loop.steps, loop.invariant, loop.batched) == (128, (), ())


def test_trips_are_counted_as_they_happen():
    found = explain(WHILE, {"x": np.ones(4, np.float32)})
    assert {kernel.trips for kernel in ran(found, '"n"')} == {7}
    assert found.stages[0].loops[0].steps is None
    for flag, taken, other in ((True, "Exp", "Tanh"), (False, "Tanh", "Exp")):
        found = explain(BRANCH, {"c": np.array(flag)})
        assert ran(found, taken) and not ran(found, other)


@pytest.mark.parametrize("is_probed", [False, True])
@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        (SCAN, {"x": noise(9, 1, 8), "h0": noise(1, 16), "u": noise(16, 16)}),
        (WHILE, {"x": noise(4) + 3}),
        (BRANCH, {"c": np.array(False), "x": noise(64)}),
    ],
)
def test_probes_change_no_result(model, feeds, is_probed):
    recorder = Recorder(is_stream=False)
    with observed(recorder):
        compiled = lw.compile(model, threads=1, cache=False)
        compiled.run(feeds)
    (build,) = recorder.builds
    build.switch[:] = is_probed
    assert_close(compiled.run(feeds), reference(model, feeds))
    assert build.tallies.any() == is_probed


def test_a_scalar_kernel_is_flagged():
    model = parse(
        "g (float[50] x, int64[9,1] i, float[9] u) => (float[50] y)"
        '{ y = ScatterND<reduction="add">(x, i, u) }'
    )
    assert any(kernel.is_scalar for kernel in ran(explain(model), "ScatterND"))


def test_later_stages_and_reference_stages_are_shown():
    staged = parse("""g (float[30] x) => (float[1,?] y) {
        r = Relu(x) at = NonZero(r) f = Cast<to=1>(at) y = Sqrt(f)
    }""")
    found = explain(staged)
    assert len(found.stages) == 2 and [k.stage for k in ran(found, "Sqrt")] == [1]
    mixed = parse("""g (float[3] x) => (float[3] y) {
        e = Exp(x) s = Cast<to=8>(e) f = Cast<to=1>(s) y = Sin(f)
    }""")
    found = explain(mixed)
    assert ran(found, 'Exp "e"') and ran(found, 'Sin "y"')
    assert len(found.reference_stages) == 1 and "Cast" in found.reference_stages[0]
    assert "Runs in Python" in found.html()


def test_sizes_that_change_from_run_to_run():
    model = parse("""g (float[200] x) => (float[1,?] y) {
        u = RandomNormalLike(x) r = Relu(u) at = NonZero(r) f = Cast<to=1>(at) y = Sqrt(f)
    }""")
    found = explain(model)
    assert sum(kernel.trips for kernel in ran(found, "Sqrt")) == pytest.approx(1)


def test_a_stream_is_timed_on_its_steady_path():
    found = explain(CONV, {"x": noise(3, 2, 100)}, chunk=10)
    assert found.is_stream and found.feeds[0].type == "float32[3, 2, 10]"
    assert sum(kernel.multiply_adds for kernel in found.kernels) == 3 * 10 * 4 * 2 * 5
    (y,) = found.streaming.outputs
    assert (y.context, y.lookahead, y.latency) == (3, 1, 11)


def test_a_stream_of_steps():
    step = parse("g (float[2] x, float[2] h) => (y, n) { n = Add(h, x) y = Tanh(n) }")
    found = explain(step, state={"h": "n"}, chunk=5)
    assert found.is_stream and found.feeds[0].type == "float32[5, 2]"
    assert found.streaming.outputs[0].context is None and ran(found, "Tanh")


def test_a_stream_of_limited_length_is_not_pushed_past_it():
    model = parse(
        """g (float[T,4] x) => (float[T,4] y) {
            n = Shape<end=1>(x) rows = Slice(table, zero, n) y = Add(x, rows)
        }""",
        table=noise(500, 4),
        zero=np.array([0]),
    )
    assert explain(model, chunk=100).is_stream


def test_time_is_found_without_stream_options():
    for found in (explain(CONV), explain(CONV, shapes={"x": [1, 2, 128]})):
        assert not found.is_stream and found.feeds[0].type == "float32[1, 2, 128]"
        assert found.streaming.time_axes == {"x": 2}


def test_a_model_that_cannot_stream_says_why_and_is_timed_whole():
    model = parse("g (float[1,T] x) => (float[1,T] y) { y = Softmax(x) }")
    found = explain(model, chunk=4)
    assert not found.is_stream and found.streaming is None and found.kernels
    assert "Softmax" in found.why_no_stream


def test_a_batch_is_not_taken_for_a_long_time():
    model = parse("g (float[N,3] x) => (float[N,3] y) { y = Softmax(x) }")
    assert explain(model).feeds[0].type == "float32[1, 3]"


def test_a_long_window_gets_a_longer_feed():
    model = parse("g (float[1,1,T] x) => (y) { y = Conv<strides=[100]>(x, w) }", w=noise(1, 1, 400))
    assert explain(model).feeds[0].type == "float32[1, 1, 16000]"


@pytest.mark.parametrize(
    ("model", "keywords", "words"),
    [
        (CONV, {"time": {"z": 2}}, '"z"'),
        (CONV, {"feeds": {"z": noise(1)}}, 'no input "z"'),
        (CONV, {"feeds": [1]}, "dictionary"),
        (CONV, {"feeds": {"x": noise(1, 2, 0)}, "chunk": 4}, "no frames"),
        (CONV, {"seconds": float("nan")}, "seconds"),
        (parse("g (string[2] s) => (y) { y = Identity(s) }"), {}, "Cannot make up"),
        (parse("g (float[1] x, int64[1] i) => (y) { y = Gather(x, i) }"), {}, "were made up"),
    ],
)
def test_bad_input(model, keywords, words):
    with pytest.raises(lw.LoopwiseError, match=words):
        lw.explain(model, **keywords)


def test_a_model_with_no_work():
    model = parse("g (float[0] x) => (float[0] y) { y = Identity(x) }")
    assert "</html>" in explain(model).html()
    assert explain(onnx.printer.to_text(model)).model == "model"


@needs_data
def test_a_published_model_agrees_with_its_plan():
    path = DATA / "models/dtln_2.onnx"
    (stage,), plan = explain(path).stages, lw.plan(path, threads=1)
    assert (stage.kernels, stage.inplace) == (plan.kernels, plan.inplace)
    assert (stage.arena_bytes, stage.weight_bytes) == (plan.arena_bytes, plan.weight_bytes)
    assert max(stage.live_bytes) == plan.live_bytes


@pytest.mark.parametrize("keywords", [{}, {"chunk": 4}])
def test_the_disk_cache_is_neither_read_nor_written(keywords, tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWISE_CACHE", str(tmp_path / "cache"))
    for _ in range(2):
        assert explain(CONV, **keywords).kernels
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize(
    ("second", "advice"),
    [
        ("float[1,2] c0, float[1,2] h0", 'state={"c0": "cn", "h0": "hn"}'),
        ("float[1,2] c0, float[1,4] h0", 'state={"c0": "cn"}'),
    ],
)
def test_state_is_suggested_for_a_step(second, advice):
    model = parse(
        f"""g (float[1,8] x, {second}) => (float[1,8] y, float[1,2] hn, float[1,2] cn) {{
            y = Neg(x) hn = Tanh(c0) cn = Neg(c0) }}"""
    )
    assert advice in explain(model).why_no_stream


def test_a_second_signal_is_not_taken_for_state():
    model = parse(
        "g (float[8] x, float[8] far) => (float[8] y, float[8] z) { y = Neg(x) z = Neg(far) }"
    )
    assert "time=" in explain(model).why_no_stream


def test_loops_are_said_in_words_and_tiles_on_request():
    model = parse("g (float[8,32] x) => (float[8,16] y) { y = MatMul(x, w) }", w=noise(32, 16))
    found, console = explain(model), Console(width=200)
    for shows_tiles, expected in ((False, " results, reduced over 32"), (True, " sum 32")):
        with console.capture() as printed:
            console.print(summary(found, 5, shows_tiles=shows_tiles))
        assert expected in printed.get() and expected in found.html()
