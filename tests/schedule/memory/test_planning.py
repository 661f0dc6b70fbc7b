import json

import numpy as np
import pytest

import loopwise as lw
from loopwise import pipeline, recurrence
from loopwise.kernel.program import Loop, kernels
from loopwise.schedule.memory.aliases import AliasTracker
from loopwise.schedule.memory.effects import positions
from tests.schedule.graphs import random_model
from tests.support import DATA, assert_close, needs_data, noise, parse, reference

RESIDUAL = parse(
    """g (float[16, 64] x) => (float[16, 64] y) {
        a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, w)  d = Add(a, c)  y = MatMul(d, w)
    }""",
    w=noise(64, 64) / 8,
)


def planned_and_right(model, feeds, **options):
    given = {name: array.copy() for name, array in feeds.items()}
    assert_close(lw.compile(model, **options).run(given), reference(model, feeds))
    assert all(np.array_equal(given[name], feeds[name]) for name in feeds)
    return lw.plan(model, **options)


@pytest.mark.parametrize("seed", range(6))
def test_all_modes_give_the_same_results(seed):
    side, skip = (5, 16, 19)[seed % 3], {"fuse"} if seed < 4 else set()
    model, feeds = random_model(40, seed, side), {"v0": noise(side, side)}
    expected = lw.compile(model, skip=skip | {"inplace", "order"}).run(feeds)
    assert_close(expected, reference(model, feeds))
    for mode in ("incremental", "fast", "full"):
        results = lw.compile(model, skip=skip, cycle_detection=mode).run(feeds)
        assert all(np.array_equal(results[name], expected[name]) for name in expected)


@pytest.mark.parametrize("seed", range(12))
def test_incremental_plans_as_full_does_and_never_grows_the_arena(seed):
    model = random_model(60, seed, reach=(6, 40)[seed % 2])
    incremental, full, fast = (
        lw.plan(model, skip="fuse", cycle_detection=m) for m in ("incremental", "full", "fast")
    )
    off = lw.plan(model, skip="fuse,inplace")
    assert str(incremental) == str(full)
    assert off.inplace == 0
    assert max(incremental.arena_bytes, fast.arena_bytes) <= off.arena_bytes


@pytest.mark.parametrize(("mode", "share"), [("incremental", 0.7), ("fast", 0.35)])
def test_most_kernels_of_a_random_graph_run_in_place(mode, share):
    plan = lw.plan(random_model(1000), skip="fuse", cycle_detection=mode)
    assert plan.inplace >= share * plan.kernels


def test_a_residual_add_overwrites_its_operand():
    plan = planned_and_right(RESIDUAL, {"x": noise(16, 64)})
    assert (plan.kernels, plan.inplace, plan.arena_bytes) == (4, 1, 2 * 4096)
    assert lw.plan(RESIDUAL, skip="inplace").arena_bytes == 3 * 4096
    assert str(plan).count("in place  # ") == 1


def test_a_preserved_value_is_not_overwritten():
    assert lw.plan(RESIDUAL, preserve="a").inplace == 0


def test_a_chain_runs_in_the_output():
    model = parse("g (float[37] x) => (float[37] y) { a = Exp(x)  b = Tanh(a)  y = Add(a, b) }")
    plan = planned_and_right(model, {"x": noise(37)}, skip="fuse")
    assert (plan.inplace, plan.arena_bytes) == (1, 192)


def test_a_scatter_into_an_output_copies_once():
    model = parse(
        """g (float[9, 8] x, int64[2, 1] i, float[2, 8] u) => (float[9, 8] y) {
            y = ScatterND(x, i, u)
        }"""
    )
    plan = planned_and_right(model, {"x": noise(9, 8), "i": np.array([[7], [2]]), "u": noise(2, 8)})
    assert plan.arena_bytes < 9 * 8 * 4


AS_WRITTEN = set(recurrence.PASS_NAMES)  # Nothing is moved out of a loop.
UPDATES = {
    "box": "new = ScatterND(old, fixed, row)",
    "data": "at = Reshape(step, ones)  new = ScatterND(old, at, row)",
    "concat": """head = Slice(old, zero, two)  tail = Slice(old, three, far)
        new = Concat <axis = 0> (head, row, tail)""",
    "decay": "new = Tanh(old)",
    "shift": "tail = Slice(old, one, far)  new = Concat <axis = 0> (tail, row)",
    "mirror": "new = Transpose(old)",
}


def cache_loop(update, late="new"):
    return parse(
        f"""g (float[24, 24] x) => (float[24, 24] y, float[5, 1, 24] seen) {{
            y, seen = Loop(count, , x) <body = b (int64 step, bool go, float[24, 24] old)
                => (bool again, float[24, 24] new, float[1, 24] out) {{
                again = Identity(go)
                mean = ReduceMean(old, zero)  near = MatMul(mean, x)  row = Tanh(near)
                {UPDATES[update]}
                key = ReduceMax(new, zero)  out = MatMul(key, {late})
            }}>
        }}""",
        count=5,
        fixed=[[2]],
        ones=[1, 1],
        far=[99],
        **{name: [at] for at, name in enumerate(("zero", "one", "two", "three"))},
    )


def loop_of(program):
    (loop,) = [command for command in program.commands if isinstance(command, Loop)]
    return loop


def states_of(program):
    return set().union(*(kernel.inherited for kernel in kernels(program.commands)))


@pytest.mark.parametrize("late", ["new", "old"])
@pytest.mark.parametrize("update", UPDATES)
def test_loop_state_takes_one_slot_where_that_is_safe(update, late):
    model = cache_loop(update, late)
    plan = planned_and_right(model, {"x": noise(24, 24)}, skip=AS_WRITTEN)
    is_safe = late == "new" and update not in ("shift", "mirror")
    (state,) = states_of(plan.program)
    has_copy = update == "data"  # A scatter works on a copy, which may go back to the same slot.
    assert state.nbytes == (1 if is_safe or has_copy else 2) * 24 * 24 * 4
    if is_safe and update != "decay":
        writers = [
            k for k in kernels(loop_of(plan.program).body) for t in k.targets if t.tensor is state
        ]
        assert list(map(positions, writers)) == [24]


def accumulator(ending="y = Neg(sums)"):
    return parse(
        f"""g (float[T, 64] x, int64[64] i) => (float[T, 64] y) {{
            h, c, sums = Scan(zeros, zeros, x) <num_scan_inputs = 1, body = b
                (float[64] h0, float[64] c0, float[64] frame)
                => (float[64] h1, float[64] c1, float[64] out) {{
                a = Add(h0, frame)  h1 = Tanh(a)  b = Sub(c0, frame)  c1 = Tanh(b)
                out = Mul(h1, c1)
            }}>
            {ending}
        }}""",
        zeros=np.zeros(64, np.float32),
    )


def stream_and_program(model, **options):
    programs, schedule = [], pipeline.schedule_chunks

    def record(*args):
        programs.append(schedule(*args))
        return programs[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "schedule_chunks", record)
        return lw.stream(model, time={"x": 0}, chunk=1, **options), programs[0]


@pytest.mark.parametrize("mode", ["incremental", "fast", "full"])
@pytest.mark.parametrize("is_checked", [False, True])
def test_stream_state_is_updated_in_place_unless_a_check_follows(mode, is_checked):
    model = accumulator("y = Gather <axis = 1> (sums, i)") if is_checked else accumulator()
    stream, program = stream_and_program(model, cycle_detection=mode)
    x, order, pieces = noise(6, 64), np.arange(64)[::-1].copy(), []
    for frame in x:
        pieces.append(stream.push({"x": frame[None], "i": order})["y"])
        if is_checked:
            with pytest.raises(lw.FeedError):
                stream.push({"x": frame[None], "i": order + 1})
    pieces.append(stream.flush()["y"])
    assert_close({"y": np.concatenate(pieces)}, reference(model, {"x": x, "i": order}))
    if not is_checked:
        assert [s.nbytes for s in states_of(program) if s.dtype.kind == "f"] == [256, 256]


def test_kernels_are_ordered_to_lower_the_peak():
    wide = " ".join(f"a{i} = Pow(w{i}, x)" for i in range(4))
    narrow = " ".join(f"b{i} = Mul(a{i}, v)  c{i} = MatMul(b{i}, u)" for i in range(4))
    model = parse(
        f"""g (float[8, 8] x) => (float[8, 8] c0, float[8, 8] c1, float[8, 8] c2, float[8, 8] c3) {{
            {wide} {narrow}
        }}""",
        **{f"w{i}": abs(noise(8, 8, seed=i)) + 1 for i in range(4)},
        v=noise(8, 8),
        u=noise(8, 8, seed=9),
    )
    plan = planned_and_right(model, {"x": noise(8, 8)}, skip="fuse")
    assert (plan.arena_bytes, lw.plan(model, skip="fuse,order").arena_bytes) == (256, 1024)


def test_bad_options_are_explained():
    with pytest.raises(lw.OptionError, match='Did you mean "fast"'):
        lw.compile(RESIDUAL, cycle_detection="fst")
    with pytest.raises(lw.OptionError, match=r'shapes=\{"x": \[1, 3\]\}'):
        lw.plan(parse("g (float[T, 3] x) => (float[T, 3] y) { y = Exp(x) }"))


def test_a_plan_says_when_a_later_stage_follows():
    model = parse(
        """g (float[6] x) => (int64[N] y) {
            most = ArgMax <keepdims = 0> (x)  y = Range(zero, most, one)
        }""",
        zero=0,
        one=1,
    )
    assert not lw.plan(model).is_complete
    assert lw.plan(RESIDUAL).is_complete


@needs_data
@pytest.mark.parametrize("name", ["silero_vad", "dtln_2", "gtcrn", "oww_embedding"])
def test_the_arena_is_close_to_the_live_bytes(name):
    facts = json.loads((DATA / "models" / "models.json").read_text())[name]
    options = {key: facts[key] for key in ("shapes", "constants")}
    plan = lw.plan(DATA / "models" / f"{name}.onnx", **options)
    assert plan.live_bytes <= plan.arena_bytes <= 1.1 * plan.live_bytes


@needs_data
def test_buffers_of_nearly_equal_sizes_are_packed_closely():
    facts = json.loads((DATA / "streams" / "streams.json").read_text())["hifigan"]
    length = facts["minimum"] + 10 * facts["chunk"]
    shape = [length if size == "T" else size for size in facts["inputs"]["x"]]
    plan = lw.plan(DATA / "streams" / "hifigan.onnx", shapes={"x": shape})
    assert plan.arena_bytes <= 1.1 * plan.live_bytes


def test_a_run_of_refusals_costs_linear_work(monkeypatch):
    proofs, prove = [], AliasTracker._prove
    monkeypatch.setattr(AliasTracker, "_prove", lambda *args: proofs.append(prove(*args)))
    steps = "".join(f"v{i + 2} = Sub(v{i + 1}, v{i})\n" for i in range(300))
    model = parse(f"g (float[16] v0, float[16] v1) => (float[16] v301) {{ {steps} }}")
    lw.plan(model, skip="fuse")
    assert 0 < len(proofs) < 20 * 300


def test_the_fast_mode_builds_no_graph_for_operands(monkeypatch):
    monkeypatch.setattr("loopwise.schedule.memory.inplace.DataFlow", None)
    assert lw.plan(random_model(60), skip="fuse", cycle_detection="fast").inplace > 10


def test_a_state_whose_slots_became_one_lends_no_memory_to_a_pair():
    """The second loop's delay line has the shape that the first loop's two slots had."""
    model = parse(
        """g (float[3, 4] x, float[3, 4] z) => (float[3, 4] y) <int64 m = {2}, int64 n = {3}> {
            h = Loop(m, "", x) <body = first (int64 i, bool go, float[3, 4] s) => (on, t) {
                on = Identity(go)  p = Mul(s, x)  t = Tanh(p) }>
            before, y = Loop(n, "", h, z) <body = second
                (int64 j, bool c, float[3, 4] a, float[3, 4] b) => (d, older, newer) {
                d = Identity(c)  older = Identity(b)  q = Add(a, x)  newer = Tanh(q) }>
        }"""
    )
    planned_and_right(model, {"x": noise(3, 4), "z": noise(3, 4, seed=1)})
