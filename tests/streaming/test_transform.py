"""What the transform promises beyond equal results: timing, state, and refusals."""

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.frontends.sources import load_graph
from loopwise.graph import verify
from loopwise.options import Options
from loopwise.recurrence import optimize_loops
from loopwise.rewrite.simplify import simplify
from loopwise.streaming import Request, to_chunks
from tests.streaming.driver import Streamed, run
from tests.streaming.test_operators import CASES, GAP, SCORES, attention, model
from tests.support import assert_close, noise, parse, reference

SIGNAL = "float[1,2,T] x"


def convolution(attributes, taps=3, inputs=SIGNAL):
    return model(f"y = Conv<{attributes}>(x, w)", inputs, w=noise(2, 2, taps))


def counts(streamed, length):
    axis = streamed.chunks.outputs["y"].axis
    return [part["y"].shape[axis] for part in streamed.calls(streamed.feeds(length))]


@pytest.mark.parametrize(
    ("source", "chunk", "expected"),
    [
        (convolution("pads=[2,0]"), 2, [2, 2, 2, 2, 0]),
        (convolution("pads=[1,1]"), 2, [1, 2, 2, 2, 1]),
        (convolution("pads=[0,0], dilations=[2]"), 2, [0, 0, 2, 2, 0]),
        (convolution("pads=[1,1], strides=[2]"), 4, [2, 2, 0]),
        (CASES["the whole receptive field padded at once"], 2, [2, 2, 2, 2, 0]),
        (CASES["attention both ways"], 4, [2, 4, 2]),
    ],
)
def test_a_frame_comes_in_the_first_chunk_that_determines_it(source, chunk, expected):
    assert counts(Streamed(source, chunk=chunk), 8) == expected


def test_a_mirrored_start_holds_back_only_the_first_frames():
    source = model(
        'p = Pad<mode="reflect">(x, pads)  t = Identity(p)  y = Conv<strides=[2]>(t, w)',
        SIGNAL,
        pads=[0, 0, 3, 0, 0, 3],
        w=noise(2, 2, 6),
    )
    assert counts(Streamed(source, chunk=2), 8) == [0, 1, 1, 1, 1, 1]


def test_no_frame_is_computed_twice():
    chunks = Streamed(CASES["the whole receptive field padded at once"], chunk=4).chunks
    sizes = [node.outputs[0].shape[2] for node in chunks.steady.members if node.op_type == "Conv"]
    assert sizes == [4, 4]


def test_readers_of_one_value_share_one_history():
    source = model(
        "a = Conv<pads=[2,0]>(x, w)  b = Conv<pads=[6,0], dilations=[3]>(x, w)  y = Add(a, b)",
        SIGNAL,
        w=noise(2, 2, 3),
    )
    chunks = Streamed(source, chunk=4).chunks
    assert [(state.source, state.shape) for state in chunks.states[2:]] == [("x", (1, 2, 6))]


def test_the_cache_of_attention_is_as_long_as_the_mask_looks_back():
    chunks = Streamed(CASES["attention with a mask by arithmetic"], chunk=8).chunks
    assert {state.shape[state.axis] for state in chunks.states[2:]} == {3}


@pytest.mark.parametrize("name", CASES)
def test_both_paths_keep_the_same_state_through_later_passes(name):
    chunks = to_chunks(load_graph(CASES[name]), Request(), Options())
    for graph in (chunks.general, chunks.steady):
        optimize_loops(graph, Options(), native=True)
        simplify(graph, Options(), native=True)
        verify(graph)
        states = [value for value in graph.inputs if value.name.startswith("stream.state")]
        nexts = graph.outputs[-len(states) :]
        assert [v.shape for v in states] == [v.shape for v in nexts]
        assert [v.shape for v in states] == [state.shape for state in chunks.states]
        for node in graph.members:
            if node.op_type == "History":
                assert nexts[states.index(node.input(0))] is node.outputs[1]
    assert not {"Edge", "Steady"} & {node.op_type for node in chunks.steady.members}


def test_counters_and_sums_outlast_32_bits():
    streamed = Streamed(
        model("c = Pad(x, pads)  y = CumSum(c, one)", pads=[0] * 4 + [1, 0]), chunk=4
    )
    assert [state.dtype for state in streamed.chunks.states] == [np.int64, np.int64, np.float64]
    for chunks in (1 << 29, 1 << 30, (1 << 40) + 1):
        state = [np.array(chunks), np.array(4 * chunks), np.full((1, 1, 2), 2.0**30)]
        feeds = {"x": np.ones((1, 4, 2), np.float32), "stream.frames": np.array(2)}
        results = run(
            streamed.general, feeds | {f"stream.state.{i}": s for i, s in enumerate(state)}
        )
        assert results["y.valid"].tolist() == [0, 3]
        assert results["stream.done"]
        assert (results["stream.next.2"] == 2.0**30 + 2).all()


def test_a_slice_to_the_largest_int32_does_not_end_the_stream():
    source = model("y = Slice(x, second, far, second)", far=[2**31 - 1])
    chunks = Streamed(source).chunks
    assert chunks.lengths.accepts(1 << 33)
    assert chunks.output_length("y", 1 << 33) == (1 << 33) - 1


def test_padding_that_depends_on_the_length_is_stated():
    streamed = Streamed(convolution('auto_pad="SAME_UPPER", strides=[2]'))
    facts = {entry.key: entry.value for entry in streamed.model.metadata_props}
    assert facts["stream.lengths"] == "multiples of 2"
    assert [streamed.chunks.lengths.accepts(n) for n in (6, 7)] == [True, False]


def test_a_table_of_positions_limits_the_length():
    assert Streamed(CASES["a table of positions"]).chunks.lengths.maximum == 500


def test_a_model_may_take_only_odd_lengths():
    source = model(
        "d = Conv<strides=[2]>(x, w)  u = ConvTranspose<strides=[2]>(d, w)  y = Add(x, u)",
        SIGNAL,
        w=noise(2, 2, 3),
    )
    streamed = Streamed(source, chunk=4)
    assert (streamed.chunks.lengths.multiple, streamed.chunks.lengths.remainders) == (2, (1,))
    streamed.check_lengths(range(3, 14))


def test_a_long_chain_does_not_recurse():
    body = " ".join(f"v{i + 1} = Pad(v{i}, pads)" for i in range(1200))
    source = model(f"v0 = Identity(x) {body} y = Identity(v1200)", pads=[0, 1, 0, 0, -1, 0])
    Streamed(source, chunk=64).check_lengths([1250])


@pytest.mark.parametrize("hop", [1, 2, 3, 4, 14])
def test_a_window_slides(hop):
    source = model(
        "a = Conv(x, w)  b = Relu(a)  c = MaxPool<kernel_shape=[2], strides=[2]>(b)"
        " d = Conv<pads=[1,1]>(c, w)  y = Add(d, table)  m = ReduceMean<keepdims=0>(b, third)",
        "float[1,2,12] x",
        "float[1,2,5] y, float[1,2] m",
        w=noise(2, 2, 3),
        table=noise(2, 5),
    )
    streamed = Streamed(source, time={"x": 2}, hop=hop)
    for length in (12, 13, 41):
        x = noise(1, 2, length)
        each = [
            run(streamed.offline, {"x": x[..., at : at + 12]}) for at in range(0, length - 11, hop)
        ]
        expected = {name: np.concatenate([window[name] for window in each]) for name in each[0]}
        assert_close(streamed.run({"x": x}), expected)
        assert_close(streamed.run({"x": x}, use_steady=True), expected)
    first = next(node for node in streamed.chunks.steady.nodes() if node.op_type == "Conv")
    assert first.outputs[0].shape[2] == min(hop, 10)
    assert streamed.run({"x": noise(1, 2, 11)})["y"].shape == (0, 2, 5)


def test_one_frame_of_a_window_spread_over_many_is_not_shared():
    source = model(
        "a = Conv(x, w)  y = Expand(a, shape)", "float[1,2,3] x", w=noise(2, 2, 3), shape=[1, 2, 4]
    )
    streamed, x = Streamed(source, time={"x": 2}, hop=1), noise(1, 2, 5)
    each = [run(streamed.offline, {"x": x[..., at : at + 3]})["y"] for at in range(3)]
    assert_close(streamed.run({"x": x}), {"y": np.concatenate(each)})


def test_delays_stream_on_and_off_a_cycle():
    b = lw.Builder()
    x, h = b.input("x", ["T", 2]), b.forward("h", ["T", 2])
    b.define(h, b.future(x, 2) + b.past(h, 3, 0.5) @ noise(2, 2))
    graph = b.build(y=h)
    streamed = Streamed(graph, chunk=2)
    assert streamed.chunks.lookahead == 2
    streamed.check_lengths([1, 4, 11])


def test_steps_are_stacked_and_their_state_stays_inside():
    step = model("n = Add(h, x)  y = Neg(n)", "float[2] x, float[2] h", "float[2] y, float[2] n")
    x = noise(7, 2)
    assert_close(Streamed(step, state={"h": "n"}, chunk=3).run({"x": x}), {"y": -x.cumsum(0)})


def test_the_source_is_not_changed():
    source = convolution("pads=[1,1]")
    before = source.SerializeToString()
    assert isinstance(lw.to_streaming(source), onnx.ModelProto)
    assert source.SerializeToString() == before


def masked(test):
    return attention(f"{GAP} {test}  masked = Where(seen, scores, low)")


REFUSED = {
    'ReduceMax .* reduces "x" .* over axis 1': model("m = ReduceMax(x, second)  y = Sub(x, m)"),
    "Softmax .* normalizes": model("y = Softmax<axis=1>(x)"),
    "CumSum .* runs backwards": model("y = CumSum<reverse=1>(x, one)"),
    "Slice .* back from its end": model("y = Slice(x, last, end, second)", last=[-3]),
    "Slice .* do not move along": model(
        "s = Shape<start=1, end=2>(x)  half = Div(s, two)  y = Slice(x, first, half, second)"
    ),
    "Gather .* picks frames": model("y = Gather<axis=1>(x, last)", last=[-1]),
    "Gather .* over axis 1, which is time": model(
        f"{GAP}  half = Div(p, two)  y = Gather<axis=1>(x, half)"
    ),
    "Slice .* takes frames": model(
        "a = Slice(x, last, end, second)  y = Concat<axis=1>(a, x)", last=[-1]
    ),
    "RandomNormal .* random": model("r = RandomNormal<shape=[2]>()  y = Add(x, r)"),
    "Concat .* after the last frame": model("y = Concat<axis=1>(x, x)"),
    "Pad .* one end .* with the other": model(
        'y = Pad<mode="wrap">(x, pads)', opset=19, pads=[0, 1, 0] * 2
    ),
    "Reshape .* borders": model("y = Reshape(x, halves)", halves=[2, -1, 2]),
    "Resize .* fit its final length": model(
        'y = Resize<coordinate_transformation_mode="align_corners">(x, , by)',
        by=np.float32([1, 2, 1]),
    ),
    "Div .* final length": model("n = Size(x)  f = Cast<to=1>(n)  y = Div(x, f)"),
    "MatMul .* sums": model("k = Transpose<perm=[0,2,1]>(x)  g = MatMul(k, x)  y = MatMul(x, g)"),
    "MatMul .* attend to the last": model(f"{SCORES} y = MatMul(scores, x)"),
    "cache has no bound": masked("seen = GreaterOrEqual(gap, zero)"),
    "attend to the first ones": masked("a = Equal(gap, zero)  b = Equal(p, zero)  seen = Or(a, b)"),
    "RNN .* once the input has ended": model(
        "a, y = RNN<hidden_size=2>(x, w, w)", "float[T,1,2] x", w=noise(1, 2, 2)
    ),
    "Mystery .* does not know": onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18, "my": 1]>'
        "g (float[T] x) => (float[T] y) { z = my.Mystery(x)  y = Relu(z) }"
    ),
    'output "y" .* has no one axis': model(
        "a = Slice(x, third, stop, second)  y = Slice(a, first, second, third)", stop=[16]
    ),
    'output "y" .* no one axis': model("y = Shape(x)", outputs="int64[3] y"),
    "does not take a long input": model("y = Reshape(x, shape)", shape=[1, 7, 2]),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_model_that_cannot_stream_is_refused_with_the_reason(words):
    with pytest.raises(lw.StreamError, match=words):
        lw.to_streaming(REFUSED[words], chunk=4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chunk": 7}, "multiple of 3, such as 6 or 9"),
        ({"chunk": 1}, "such as 3 or 6"),
        ({"chunk": 0}, "from 1 to"),
        ({"chunk": 1.5}, "whole number"),
        ({"time": {"xx": 2}}, 'Did you mean "x"'),
        ({"time": {"x": 3}}, "axis 3"),
        ({"time": "x"}, "must look like"),
        ({"hop": 3}, "one fixed window"),
        ({"hop": 3, "chunk": 3}, "Leave out"),
        ({"shapes": {"x": [1, 2, 9]}}, "Cannot tell which axis"),
        ({"shapes": {"x": [1, 2, 9]}, "state": {"x": "y"}}, "they differ"),
        ({"shapes": {"x": [1, 2, 9]}, "state": {"x": "z"}}, "not an output"),
    ],
)
def test_bad_options_are_explained(options, words):
    source = convolution("strides=[3]", inputs="float[batch,2,T] x")
    with pytest.raises(lw.OptionError, match=words):
        lw.to_streaming(source, **{"shapes": {"x": [1, 2, None]}, **options})


def test_a_model_is_analysed_before_its_batch_is_known():
    graph = load_graph(convolution("pads=[1,1]", inputs="float[N,2,L] x"))
    assert to_chunks(graph, Request(open_size=1), Options()).lookahead == 1


def test_padding_to_whole_blocks_by_a_negative_remainder():
    model = parse(
        """g (float[T, 3] x) => (float[U, 12] y) {
            length = Shape <end = 1> (x)  less = Neg(length)  more = Mod(less, four)
            pads = Concat <axis = 0> (zero, zero, more, zero)
            padded = Pad(x, pads)  y = Reshape(padded, rows) }""",
        four=[4],
        zero=[0],
        rows=[-1, 12],
    )
    stream = lw.stream(model, time={"x": 0}, chunk=4)
    for length in (8, 9, 11):
        feeds = {"x": noise(length, 3)}
        parts = stream.push(feeds)["y"], stream.flush()["y"]
        np.testing.assert_array_equal(np.concatenate(parts), reference(model, feeds)["y"])
