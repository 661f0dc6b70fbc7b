"""With an open batch, each row of streaming ONNX is a stream of its own."""

import numpy as np
import pytest

import loopwise as lw
from loopwise.frontends.sources import load_graph
from loopwise.options import Options
from loopwise.streaming import Request, streaming_graph, to_rows
from loopwise.tools.check.stream_check import check_stream
from tests.streaming.driver import Server, Streamed, run
from tests.streaming.networks import Network
from tests.streaming.test_random import SEEDS, accepted
from tests.support import assert_close, noise, parse, reference, reference_session

LENGTHS = (9, 14, 5, 8)
WEIGHTS = {
    "w": noise(2, 2, 5),
    "W": noise(1, 12, 2),
    "R": noise(1, 12, 3),
    "table": noise(16, 2),
    "square": noise(2, 2),
}
CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1},
  int64[1] last = {-1}, int64[1] end = {2147483647}, float hidden = {-1e9}>"""


def model_of(inputs, body, outputs="float[?, ?, ?] y"):
    used = {name: array for name, array in WEIGHTS.items() if f" {name}" in body.replace("(", " ")}
    return parse(f"rows ({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}", **used)


def ints(name, *numbers):
    return f"{name} = Constant <value_ints = {list(numbers)}> ()\n"


SIZES = "s = Shape(x)  B = Gather(s, zero)  T = Gather(s, one)  at = Range(zero, T, one)\n"
CAUSAL = """asks = Unsqueeze(at, second)  seen = LessOrEqual(at, asks)
  keys = Transpose <perm = [0, 2, 1]> (h)  all = MatMul(h, keys)  some = Where(seen, all, hidden)
  p = Softmax(some)  y = MatMul(p, h)"""
# The inputs, the nodes, and one row's inputs with None for time.
OFFLINE = {
    "reflect": (
        "float[B, 2, T] x",
        ints("m", 0, 0, 4, 0, 0, 2) + 'p = Pad <mode = "reflect"> (x, m)  y = Conv(p, w)',
        {"x": (1, 2, None)},
    ),
    "interpolation": (
        "float[B, 2, T] x",
        'k = Constant <value_floats = [1.0, 1.0, 2.0]> ()  y = Resize <mode = "linear"> (x, , k)',
        {"x": (1, 2, None)},
    ),
    "time first, with a fed state": (
        "float[T, ?, 2] x, float[1, N, 3] h",
        "a = LSTM <hidden_size = 3> (x, W, R, , , h)  y = Squeeze(a, second)",
        {"x": (None, 1, 2), "h": (1, 1, 3)},
    ),
    "bands in the batch": (
        "float[B, T, 6] x",
        ints("split", 0, 0, 3, 2) + ints("fold", 0, -1, 2) + ints("back", 0, -1, 9)
        + """a = Reshape(x, split)  b = Transpose <perm = [1, 0, 2, 3]> (a)  c = Reshape(b, fold)
        d = LSTM <hidden_size = 3> (c, W, R)  y = Reshape(d, back)""",
        {"x": (1, None, 6)},
    ),
    "lengths and a shared gain": (
        "float[B, T, 2] x, int64[B] n, float[2] gain",
        """most = ReduceMax <keepdims = 0> (n)  at = Range(zero, most, one)
        ends = Unsqueeze(n, second)  real = Less(at, ends)  m = Unsqueeze(real, last)
        a = Mul(x, gain)  y = Where(m, a, hidden)""",
        {"x": (1, None, 2), "n": (1,), "gain": (2,)},
    ),
    "tokens, positions and a cache": (
        "int64[B, T] x",
        SIZES + "a = Gather(table, x)  b = Gather(table, at)  h = Add(a, b)\n" + CAUSAL,
        {"x": (1, None)},
    ),
    "the batch twice": (
        "float[B, T, 2] x",
        """n = Neg(x)  both = Concat <axis = 0> (x, n)  c = CumSum(both, one)
        a, b = Split <num_outputs = 2> (c)  d = Mul(a, b)  y = Slice(d, first, end, first)""",
        {"x": (1, None, 2)},
    ),
    "rows by flat indexes": (
        "float[B, T, 1] x",
        SIZES + """r = Range(zero, B, one)  starts = Mul(r, T)  u = Unsqueeze(starts, last)
        i = Add(u, at)  flat = Flatten <axis = 2> (x)  y = Gather(flat, i)""",
        {"x": (1, None, 1)},
    ),
    "rows by their numbers": (
        "float[B, T, 2] x, float[B, 2] z",
        SIZES + """r = Range(zero, B, one)  i = Unsqueeze(r, last)  g = GatherND(z, i)
        u = Unsqueeze(g, second)  y = Add(x, u)""",
        {"x": (1, None, 2), "z": (1, 2)},
    ),
}  # fmt: skip


def signal(model, shapes, length, seed):
    feeds = {}
    for x in model.graph.input:
        data = noise(*(n or length for n in shapes[x.name]), seed=seed * (x.name != "gain"))
        is_float = x.type.tensor_type.elem_type == 1
        feeds[x.name] = data if is_float else np.int64(abs(data) * 3 % 16)
    return feeds | ({"n": np.array([length])} if "n" in feeds else {})


def op_types(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from op_types(attribute.g)


def check_rows(streaming, signals, expected, idle=1):
    server = Server(streaming)
    for rows in (1, 3):
        for found, wanted in zip(server.serve(signals, rows, idle), expected, strict=True):
            assert_close(found, wanted)


@pytest.mark.parametrize("name", OFFLINE)
def test_rows_start_and_end_at_different_times(name):
    inputs, body, shapes = OFFLINE[name]
    model, capacity = model_of(inputs, body), 16 if "cache" in name else None
    streaming = lw.to_streaming(
        model, time={"x": shapes["x"].index(None)}, chunk=2, capacity=capacity
    )
    signals = [signal(model, shapes, length, seed) for seed, length in enumerate(LENGTHS)]
    check_rows(streaming, signals, [reference(model, feeds) for feeds in signals], idle=12)
    assert not {"Scan", "Loop"} & set(op_types(streaming.graph))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network_has_rows_unless_it_fixes_the_batch(seed):
    model = Network(seed).model
    one = Streamed(model)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "B"
    try:
        streaming = lw.to_streaming(model)
    except lw.StreamError:
        nodes = model.graph.node  # These layers hold constants for one row.
        assert any(node.op_type in ("Reshape", "Concat") or len(node.input) == 6 for node in nodes)
        return
    signals = list(accepted(one, range(40, 42 + 2 * one.chunks.chunk)))[:4]
    check_rows(streaming, signals, [run(one.offline, feeds) for feeds in signals])


def test_windows_slide_in_each_row():
    body = "c = Conv(x, w)  y = ReduceMean <keepdims = 0> (c, last)"
    model = model_of("float[B, 2, 6] x", body, "float[B, 2] y")
    signals = [{"x": noise(1, 2, length + 4)} for length in LENGTHS]
    windows = [np.lib.stride_tricks.sliding_window_view(each["x"][0], 6, 1) for each in signals]
    expected = [reference(model, {"x": each[:, ::2].swapaxes(0, 1)}) for each in windows]
    check_rows(lw.to_streaming(model, time={"x": 2}, hop=2), signals, expected)


# The inputs, the nodes, the outputs, and one row's feed and first states.
STEPS = {
    "layers first": (
        "float[B, 2] x, float[1, ?, 3] h",
        "u = Unsqueeze(x, first)  a, g = LSTM <hidden_size = 3> (u, W, R, , , h)"
        "  y = Squeeze(g, first)",
        "float[B, 3] y, float[1, B, 3] g",
        ((1, 2), np.zeros((1, 1, 3), np.float32)),
    ),
    "bands in the state's batch": (
        "float[B, 4] x, float[1, N, 3] h",
        ints("fold", 1, -1, 2) + ints("back", -1, 6)
        + "u = Reshape(x, fold)  a, g = LSTM <hidden_size = 3> (u, W, R, , , h)"
        + "  y = Reshape(g, back)",
        "float[B, 6] y, float[1, N, 3] g",
        ((1, 4), np.zeros((1, 2, 3), np.float32)),
    ),
    "one position for all rows": (
        "float[B, 2] x, int64 h",
        "p = Gather(table, h)  y = Add(x, p)  g = Add(h, one)",
        "float[B, 2] y, int64 g",
        ((1, 2), np.array(0)),
    ),
    "a branch by each row's own step": (
        "float[B, 2] x, int64 h",
        """c = Equal(h, zero)  g = Add(h, one)  y = If(c) <
          then_branch = a () => (float[B, 2] n) { n = Neg(x) },
          else_branch = b () => (float[B, 2] m) { m = MatMul(x, square) }>""",
        "float[B, 2] y, int64 g",
        ((1, 2), np.array(0)),
    ),
    "a cache": (
        "float[B, 1, 2] x, float[B, P, 2] h",
        """k = MatMul(x, square)  g = Concat <axis = 1> (h, k)
        keys = Transpose <perm = [0, 2, 1]> (g)  a = MatMul(x, keys)  p = Softmax(a)
        y = MatMul(p, g)""",
        "float[B, 1, 2] y, float[B, Q, 2] g",
        ((1, 1, 2), np.zeros((1, 0, 2), np.float32)),
    ),
}  # fmt: skip


def step_case(name):
    inputs, body, outputs, _ = STEPS[name]
    request = {"state": {"h": "g"}, "chunk": 2, "capacity": 16 if "cache" in name else None}
    return model_of(inputs, body, outputs), request


@pytest.mark.parametrize("name", STEPS)
def test_each_row_has_its_own_state(name):
    (model, request), (shape, first) = step_case(name), STEPS[name][3]
    signals, expected = [{"x": noise(length, *shape)} for length in LENGTHS], []
    session = reference_session(model)
    for feeds in signals:
        steps = [{"g": first}]
        for x in feeds["x"]:
            steps.append(run(session, {"x": x, "h": steps[-1]["g"]}))
        expected.append({"y": np.stack([step["y"] for step in steps[1:]])})
    check_rows(lw.to_streaming(model, **request), signals, expected, idle=12)


@pytest.mark.parametrize(
    ("model", "request_"),
    [
        (model_of(*OFFLINE["reflect"][:2]), {"chunk": 2}),
        step_case("bands in the state's batch"),
        step_case("a cache"),
        step_case("a branch by each row's own step"),
        (model_of("float[B, T, 2] x", "n = Neg(x)  y = Concat <axis = 0> (x, n)"), {"chunk": 2}),
    ],
    ids=["opening", "state", "cache", "branch", "repeats"],
)
def test_the_check_runs_rows(model, request_):
    request = Request(**request_)
    chunks, batch = to_rows(load_graph(model), request, Options())
    graph = streaming_graph(chunks, Options(), batch)
    assert check_stream(model, request, Options(), chunks, graph, batch)


MIXING = {
    "m = ReduceMean(x, first)  y = Sub(x, m)": 'averages "x" .* over axis 0, which is the batch',
    "y = Softmax <axis = 0> (x)": "normalizes",
    "y = CumSum(x, zero)": "runs through",
    "a = Slice(x, first, second, first)  y = Add(x, a)": "takes some of the rows",
    ints("far", -(2**62)) + "y = Slice(x, last, far, first, last)": "reorders",
    SIZES + "n = Cast <to = 1> (B)  y = Div(x, n)": "size of the batch as a number",
    SIZES + "n = Size(z)  f = Cast <to = 1> (n)  y = Div(x, f)": "size of the batch as a number",
    SIZES + """r = Range(zero, B, one)  f = Cast <to = 1> (r)  u = Unsqueeze(f, last)
    v = Unsqueeze(u, last)  y = Add(x, v)""": "numbers the rows",
    """t = Transpose(z)  g = MatMul(z, t)  h = MatMul(g, z)  u = Unsqueeze(h, second)
    y = Add(x, u)""": "other rows",
    """t = Transpose(z)  s = Shape(z)  r = Reshape(t, s)  u = Unsqueeze(r, second)
    y = Add(x, u)""": "spreads the rows",
    ints("twice", 2, 1) + """a = Tile(z, twice)  b = Reshape(a, last)  c = Concat <axis = 1> (z, z)
    d = Reshape(c, last)  e = Add(b, d)  s = Shape(c)  f = Reshape(e, s)  g = ReduceSum(f, second)
    u = Unsqueeze(g, last)  y = Add(x, u)""": "other rows",
    ints("fixed", 1, 1, 2) + "u = Reshape(z, fixed)  y = Add(x, u)": "does not take every size",
}  # fmt: skip


@pytest.mark.parametrize("body", MIXING, ids=list(MIXING.values()))
def test_rows_that_are_not_independent_are_refused(body):
    model = model_of("float[B, T, 2] x, float[B, 2] z", body)
    with pytest.raises(lw.StreamError, match=MIXING[body]) as refusal:
        lw.to_streaming(model)
    assert 'shapes={"x": [1, None, None], "z": [1, None]}' in str(refusal.value)
    lw.to_streaming(model, shapes={"x": [1, None, None], "z": [1, None]})


@pytest.mark.parametrize("inputs", ["float[B, T, C] x, float[2] z", "float[1, T, 2] x, float[N] z"])
def test_an_open_size_that_is_no_batch_must_be_fixed(inputs):
    with pytest.raises(lw.OptionError, match="Fix it, as in shapes="):
        lw.to_streaming(model_of(inputs, "y = Add(x, z)"), time={"x": 1})


def test_a_state_must_keep_its_rows():
    body = "y = Add(x, h)  g = ReduceSum <keepdims = 0> (y, first)"
    model = model_of("float[B, 2] x, float[2] h", body, "float[B, 2] y, float[2] g")
    with pytest.raises(lw.StreamError, match="which is the batch"):
        lw.to_streaming(model, state={"h": "g"})


def test_the_batch_comes_first_in_the_interface():
    streaming = lw.to_streaming(model_of(*OFFLINE["time first, with a fed state"][:2]), chunk=4)
    shapes = {
        value.name: [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim]
        for value in (*streaming.graph.input, *streaming.graph.output)
    }
    own = {"x": [4, "N", 2], "h": [1, "N", 3], "y": [4, "N", 3], "y.valid": ["N", 2]}
    assert own.items() <= shapes.items()
    assert shapes["stream.frames"] == shapes["stream.done"] == ["N"]
    assert all(shape[0] == "N" for name, shape in shapes.items() if name.startswith("stream."))
