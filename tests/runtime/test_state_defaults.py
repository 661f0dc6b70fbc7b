"""A state input that has a default starts from it."""

import pickle

import numpy as np
import pytest

import loopwise as lw
from loopwise.frontends.sources import load_graph
from loopwise.options import Options
from loopwise.streaming import Request, streaming_graph, to_chunks
from loopwise.tools.check.stream_check import check_stream
from tests.runtime.test_batch import blocks  # noqa: F401
from tests.streaming.driver import Streamed
from tests.support import assert_close, noise, parse
from tests.tools.export.tools import Instance, needs

FIRST = np.float32([[1, -2, 3]])
STATE = {"h": "next", "n": "more"}


def counter(batch="1"):
    return parse(
        f"""g (float[{batch}, 3] x, float[{batch}, 3] h, int64[1] n)
            => (float[{batch}, 3] y, float[{batch}, 3] next, int64[1] more) {{
            next = Add(h, x)  more = Add(n, one)  k = Cast <to = 1> (n)  y = Mul(next, k)
        }}""",
        h=FIRST,
        n=np.array([5]),
        one=np.array([1]),
    )


def expected(x):
    counts = np.arange(5, 5 + len(x), dtype=np.float32)[:, None, None]
    return {"y": (FIRST + x.cumsum(0)) * counts}


@pytest.mark.parametrize(("declared", "batch"), [("1", 1), ("B", 1), ("B", 2)])
def test_a_stream_starts_resets_and_flushes_to_the_default(declared, batch):
    stream, x = lw.stream(counter(declared), state=STATE), noise(4, batch, 3)
    for restart in (stream.flush, stream.reset, stream.flush):
        assert_close(pickle.loads(pickle.dumps(stream)).push({"x": x}), expected(x))
        steps = [stream.push({"x": x[at : at + 1]})["y"] for at in range(4)]
        assert_close({"y": np.concatenate(steps)}, expected(x))
        restart()


def test_each_member_of_a_batch_starts_from_the_default():
    batch, x = lw.stream(counter(), state=STATE).batch(), noise(4, 1, 3)
    for keys in ("abc", "def"):
        for results in batch.push({key: {"x": x} for key in keys}).values():
            assert_close(results, expected(x))


@pytest.mark.parametrize("chunk", [1, 3])
def test_streaming_onnx_starts_from_the_default_with_states_of_zero(chunk):
    x, request = noise(7, 1, 3), Request(state=STATE, chunk=chunk)
    streamed = Streamed(counter(), state=STATE, chunk=chunk)
    for use_steady in (False, True):
        assert_close(streamed.run({"x": x}, use_steady), expected(x))
    chunks = to_chunks(load_graph(counter()), request, Options())
    check_stream(counter(), request, Options(), chunks, streaming_graph(chunks, Options()))


@needs("cc")
def test_an_export_starts_and_resets_to_the_default(tmp_path):
    instance, x = Instance(lw.export(counter(), tmp_path, state=STATE)), noise(3, 1, 3)
    y, valid = np.zeros_like(x), np.zeros(2, np.uint64)
    for _ in range(2):
        assert not any(instance("push", x[at], y[at], valid) for at in range(3))
        assert_close({"y": y}, expected(x))
        assert instance("reset") == 0


def test_a_default_that_does_not_fit_the_batch_is_refused():
    text = "g (float[B] x, float[B] h) => (float[B] y, float[B] n) { n = Add(x, h)  y = Neg(n) }"
    stream = lw.stream(parse(text, h=noise(2)), state={"h": "n"})
    with pytest.raises(lw.LoopwiseError):
        stream.push({"x": noise(1, 3)})
