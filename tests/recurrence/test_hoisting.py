import json

import numpy as np
import pytest

import loopwise as lw
from loopwise.recurrence import PASS_NAMES
from tests.recurrence.cells import CELLS, ELMAN, bodies, cell, counted, hoisted, scan, weights
from tests.support import DATA, assert_close, needs_data, noise, parse, reference


def check(model, lengths=(1, 2, 7), shape=(2, 8), **options):
    result = hoisted(model, **options)
    for length in lengths:
        feeds = {"x": noise(length, *shape)}
        assert_close(reference(result, feeds), reference(model, feeds))
    return result


@pytest.mark.parametrize("name", CELLS)
def test_cells_keep_their_results(name):
    check(cell(CELLS[name]))


@pytest.mark.parametrize("name", PASS_NAMES)
def test_each_pass_can_be_skipped(name):
    for text in (CELLS["lstm"], CELLS["sliced"], CELLS["columns"]):
        check(cell(text), skip={name})


@pytest.mark.parametrize("name", ["elman", "reverse", "reads_backward", "concat", "chained_gemms"])
def test_only_the_recurrent_product_stays(name):
    (body,) = bodies(hoisted(cell(CELLS[name])))
    assert body in ({"MatMul": 1, "Add": 1, "Tanh": 1}, {"Gemm": 1, "Add": 1, "Tanh": 1})


def test_the_input_half_of_a_concat_and_the_bias_leave():
    (body,) = bodies(hoisted(cell(CELLS["lstm"])))
    assert (body["Concat"], body["MatMul"], body["Add"]) == (0, 1, 2)


def test_the_input_half_of_a_convolution_leaves():
    (body,) = bodies(hoisted(cell(CELLS["convolutional"])))
    assert (body["Concat"], body["Conv"]) == (0, 1)


def test_stacked_cells_become_separate_loops():
    assert bodies(hoisted(cell(CELLS["stacked"]))) == [{"MatMul": 1, "Add": 1, "Tanh": 1}] * 2


def test_a_state_on_no_cycle_is_a_shift():
    assert bodies(hoisted(cell(CELLS["difference"]))) == []


@pytest.mark.parametrize(
    "name", ["gathered", "gathered_backward", "sliced", "counter_as_data", "while"]
)
def test_a_loop_that_may_take_no_step_stays_a_loop(name):
    result = check(cell(CELLS[name]), lengths=[0])
    assert bodies(result) == [{"Gather": 1, "MatMul": 1, "Add": 1, "Tanh": 1}]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("enter = Less(zero, n)", "enter = Identity(yes)"),
        ("enter = Less(zero, n)", "enter = Less(one, n)"),
        ("more = Less(j2, n)", "k = Add(j2, one)  more = Less(k, n)"),
        ("more = Less(j2, n)", "k = Sub(n, one)  more = GreaterOrEqual(k, j2)"),
        ("j2 = Add(j, one)", "two = Add(one, one)  j2 = Add(two, j)"),
        ("(forever, enter", "(one, enter"),
        ("(forever, enter", '("", enter'),
    ],
)
def test_while_loops_keep_their_number_of_steps(old, new):
    text = CELLS["while"].replace(old, new).replace("float[T,2,#] y", "float[N,2,#] y")
    check(cell(text))
    check(cell(text.replace("T,", "7,")), lengths=[7])


@pytest.mark.parametrize(("bound", "loops"), [(7, "Scan"), (2**24, "Loop")])
def test_tensorflow_passes_the_limit_on_and_compares_it_as_a_float(bound, loops):
    model = parse(
        f"""g (float[7,2] x) => (float[2] last, int64 end, int64 same, float[N,2] y)
        <float[2] h0 = {{1, 2}}, bool yes = {{1}}, int64 one = {{1}}, int64 bound = {{{bound}}},
         int64 start = {{{bound - 7}}}> {{
        last, end, same, y = Loop <body = step (int64 i, bool go, float[2] h, int64 j, int64 n)
            => (bool more, float[2] next, int64 j2, int64 n2, float[2] row) {{
            j2 = Add(j, one)  n2 = Identity(n)
            a = Cast <to = 1> (j2)  b = Cast <to = 1> (n)  more = Less(a, b)
            xt = Gather(x, i)  next = Add(h, xt)  row = Exp(next)
        }}> ("", yes, h0, start, bound) }}"""
    )
    feeds, result = {"x": noise(7, 2)}, hoisted(model)
    assert [n.op_type for n in result.graph.node if n.op_type in ("Scan", "Loop")] == [loops]
    assert_close(reference(result, feeds), reference(model, feeds))
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))


def test_a_loop_of_fixed_length_becomes_a_scan():
    result = check(cell(CELLS["gathered"].replace("T,", "7,")), lengths=[7])
    assert [n.op_type for n in result.graph.node if n.op_type in ("Scan", "Loop")] == ["Scan"]


def test_an_invariant_that_can_fail_is_not_run_for_zero_steps():
    model = cell(counted("r = Gather(x, zero)  k = Gather(x, i)  xt = Add(r, k) " + ELMAN))
    check(model, lengths=[0, 3])


def test_a_recurrent_layer_is_not_run_on_the_empty_batch_of_zero_steps():
    layer = (
        "frame = Gather(x, i)  rows = Unsqueeze(frame, first)  w = Unsqueeze(V, first)"
        "  all, last = RNN<hidden_size = 8>(rows, w, w)  xt = Squeeze(last, first) "
    )
    assert bodies(check(cell(counted(layer + ELMAN)), lengths=[0, 3]))[0]["RNN"] == 1


def test_random_draws_stay_in_the_loop():
    model = cell(scan("r = RandomNormal<shape = [2, 8]>()  next = Add(h, r)  out = Exp(xt)"))
    assert bodies(hoisted(model)) == [{"RandomNormal": 1, "Add": 1}]


def test_a_preserved_node_keeps_its_loop_whole():
    assert bodies(hoisted(cell(CELLS["elman"]), preserve={"p"}))[0]["MatMul"] == 3


def test_unknown_operators_stay_and_the_rest_leaves():
    text = 'p = MatMul(xt, W)  q = Einsum<equation = "ab,bc->ac">(h, U)  s = Add(p, q)'
    result = check(cell(scan(text + " next = Tanh(s)  out = Neg(next)")))
    assert bodies(result)[0]["MatMul"] == 0


def test_a_state_that_grows_is_left_alone_but_for_invariants():
    model = cell(
        """g (float[T,2,#] x) => (float[N,#] y) { shape = Shape(x)  n = Gather(shape, zero)
        y = Loop <body = step (int64 i, bool go, float[A,#] all) => (bool more, float[B,#] next) {
            more = Identity(go)  w = Transpose(W)  xt = Gather(x, i)  p = MatMul(xt, w)
            next = Concat<axis = 0>(all, p)
        }> (n, yes, h0) }"""
    )
    assert bodies(check(model)) == [{"Gather": 1, "MatMul": 1, "Concat": 1}]


def test_wide_frames_are_not_stored_for_every_step():
    model = parse(
        """g (float[T,64] x) => (float[T,1,64] y) <int64[1] a = {0}, int64[1] b = {1}> {
        last, y = Scan <num_scan_inputs = 1, body = step (float[64,64] s, float[64] xt)
            => (float[64,64] s2, float[1,64] out) {
            p = MatMul(xt, W)  row = Unsqueeze(p, a)  column = Unsqueeze(xt, b)
            outer = Mul(column, row)  s2 = Add(s, outer)  out = MatMul(row, s2)
        }> (W, x) }""",
        W=weights(64, 64),
    )
    assert bodies(check(model, shape=[64])) == [{"Mul": 1, "Add": 1, "MatMul": 1}]


def test_scan_axes_and_mixed_directions():
    model = cell(
        """g (float[T,2,#] x) => (float[2,#,T] y, float[2,T,#] z) {
        t = Transpose<perm = [1, 2, 0]>(x)
        last, y, z = Scan <num_scan_inputs = 2, scan_input_axes = [0, -1],
            scan_input_directions = [1, 0], scan_output_axes = [-1, 1],
            scan_output_directions = [0, 1], body = step (float[2,#] h, float[2,#] a, float[2,#] b)
            => (float[2,#] next, float[2,#] p, float[2,#] q) {
            p = Sub(a, b)  s = Add(p, h)  next = Tanh(s)  q = Mul(next, h)
        }> (h0, x, t) }"""
    )
    check(model)


def test_a_symbolic_batch_with_sizes_read_inside():
    model = cell(
        """g (float[T,B,#] x) => (float[T,B,2,4] y) <int64[2] tail = {2, 4}> {
        start = Gather(x, zero)
        last, y = Scan <num_scan_inputs = 1, body = step (float[B,#] h, float[B,#] xt)
            => (float[B,#] next, float[B,2,4] out) {
            next = Add(h, xt)  batch = Shape<end = 1>(next)  to = Concat<axis = 0>(batch, tail)
            out = Reshape(next, to)
        }> (start, x) }""".replace(" to ", " wanted ").replace(", to)", ", wanted)")
    )
    assert bodies(check(model, shape=(3, 8))) == [{"Add": 1}]


ON_FRAMES = [
    "out = Gemm<transA = 1, alpha = 0.5>(xt, h0)",
    "out = Gemm<transB = 1, beta = 2.0>(xt, xt, half)",
    "out = Gemm<transB = 1>(W, xt)",
    "r = Gather(xt, zero)  out = MatMul(W, r)",
    "r = Gather(xt, zero)  out = MatMul(r, r)",
    "r = Gather(xt, zero)  out = MatMul(xt, r)",
    "r = Gather(xt, zero)  out = MatMul(r, kernel2)",
    "r = Reshape(xt, column)  w = Transpose(WU)  out = MatMul(w, r)",
    "out = MatMul(xt, bias)",
    "r = ReduceSum<keepdims = 0>(xt)  out = Mul(r, W)",
    "out = ReduceMax(xt, first)",
    "i = ArgMax<axis = -1, keepdims = 0>(xt)  out = Gather<axis = 1>(W, i)",
    "out = Concat<axis = 0>(xt, h0, xt)",
    "out = LogSoftmax<axis = 0>(xt)",
    "out = CumSum(xt, one)",
    "out = Flatten<axis = 0>(xt)",
    "out = Pad(xt, pads)",
    "out = Tile(xt, twice)",
    "out = Expand(xt, cube)",
    "e = Add(first, one)  out = Slice(xt, first, e)",
    "out = Clip(xt, , half)",
    "m = Greater(xt, half)  out = Where(m, bias, xt)",
    "u = Unsqueeze(xt, first)  out = Conv<pads = [1, 1]>(u, kernel)",
    "u = Expand(xt, cube)  out = MaxPool<kernel_shape = [2]>(u)",
]


@pytest.mark.parametrize("body", ON_FRAMES)
def test_each_operator_has_a_sequence_form(body):
    model = cell(
        f"""g (float[T,2,#] x) => (float[] y)
        <float half = {{0.5}}, int64[2] column = {{16, 1}}, int64[4] pads = {{1, 0, 0, 2}},
            int64[2] twice = {{2, 1}}, int64[3] cube = {{3, 1, 1}}> {{
        y = Scan <num_scan_inputs = 1, body = step (float[2,#] xt) => (float[] out) {{
            {body.replace(", ,", ', "",')} }}> (x) }}"""
    )
    extra = parse("g () => () {}", kernel=noise(4, 2, 3), kernel2=noise(3, 8, 2))
    model.graph.initializer.extend(extra.graph.initializer)
    feeds = {"x": noise(3, 2, 8)}
    expected = reference(model, feeds)
    model.graph.output[0].type.tensor_type.shape.dim.extend(
        parse(f"g () => (float{list(expected['y'].shape)} y) {{}}")
        .graph.output[0]
        .type.tensor_type.shape.dim
    )
    result = hoisted(model)
    assert bodies(result) == []
    assert_close(reference(result, feeds), expected)


def random_cell(seed):
    """Up to four states, wired at random, so that every pattern of cycles and shifts arises."""
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 5))
    pool, lines = ["xt", "h0", *(f"s{k}" for k in range(count))], []
    for k in range(rng.integers(2, 12)):
        a, b = rng.choice(pool[-6:]), rng.choice(pool)
        choices = [
            f"r{k} = Add({a}, {b})",
            f"r{k} = Mul({a}, {b})",
            f"r{k} = MatMul({a}, W)",
            f"c{k} = Concat<axis = 1>({a}, {b})  r{k} = MatMul(c{k}, WU)",
            f"m{k} = MatMul({a}, U)  n{k} = Add({b}, m{k})  r{k} = Add(n{k}, bias)",
        ]
        lines.append(f"{rng.choice(choices)}  v{k} = Tanh(r{k})")
        pool.append(f"v{k}")
    lines += [f"o{k} = Identity({rng.choice(pool)})" for k in range(count + 2)]

    def typed(prefix, number, shape="2,#"):
        return ", ".join(f"float[{shape}] {prefix}{k}" for k in range(number))

    names = ", ".join([*(f"l{k}" for k in range(count)), "y0", "y1"])
    head = f"g (float[T,2,#] x) => ({typed('l', count)}, {typed('y', 2, 'T,2,#')})"
    states, outputs = typed("s", count), typed("o", count + 2)
    firsts = [f"f{k} = MatMul(h0, {'WUVR'[k]})" for k in range(count)]
    initial, body = ", ".join(f"f{k}" for k in range(count)), " ".join(lines)
    if rng.random() < 0.3:
        call = f"""Loop <body = step (int64 i, bool go, {states}) => (bool more, {outputs}) {{
            more = Identity(go)  xt = Gather(x, i) {body} }}> (n, yes, {initial})"""
    else:
        call = f"""Scan <num_scan_inputs = 1, scan_input_directions = [{rng.integers(2)}],
            scan_output_directions = {rng.integers(2, size=2).tolist()},
            body = step ({states}, float[2,#] xt) => ({outputs}) {{ {body} }}> ({initial}, x)"""
    before = "shape = Shape(x)  n = Gather(shape, zero) " + " ".join(firsts)
    return cell(f"{head} {{ {before} {names} = {call} }}")


@pytest.mark.parametrize("seed", range(60))
def test_random_cells(seed):
    check(random_cell(seed), lengths=(1, 5))


@needs_data
@pytest.mark.parametrize("name", ["concat_lstm", "min_gru", "biquad_bank", "gather_loop"])
def test_published_cells(name):
    path = DATA / "loops" / f"{name}.onnx"
    shape = json.loads((DATA / "loops" / "loops.json").read_text())[name]["inputs"]["x"]
    result = hoisted(path)
    (body,) = bodies(result)
    assert body["MatMul"] + body["Gemm"] <= 1
    for length in (1, 50):
        feeds = {"x": noise(*(length if size == "T" else size for size in shape))}
        assert_close(reference(result, feeds), reference(path, feeds))
