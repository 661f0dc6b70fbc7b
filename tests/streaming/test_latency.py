"""What has come out of a stream is all that its input determines."""

import numpy as np
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed, run
from tests.streaming.networks import Network
from tests.streaming.test_operators import POSITIONS, attention, model
from tests.streaming.test_random import SEEDS
from tests.support import assert_close, noise, reference

_FUTURES = 12


def determined(streamed, past):
    """How many frames of the offline result are the same however `past` goes on, or if it ends."""
    length, lengths = past.shape[2], streamed.chunks.lengths
    longer = [n for n in range(length, length + 40 + 2 * lengths.multiple) if lengths.accepts(n)]
    results = []
    for seed, total in enumerate([*longer[:_FUTURES], *longer[-1:] * _FUTURES]):
        future = noise(1, 2, total - length, seed=seed + 1) * 10.0 ** (seed % 4)
        results.append(run(streamed.offline, {"x": np.concatenate([past, future], 2)})["y"])
    shortest = min(y.shape[2] for y in results)
    spread = np.ptp([y[..., :shortest] for y in results], axis=0).max((0, 1))
    return int(np.append(spread > 1e-6, True).argmax())


def require_no_delay(source, times=1):
    streamed = Streamed(source)
    chunk = streamed.chunks.chunk * times
    stream = lw.stream(source, chunk=chunk)
    x, given = noise(1, 2, 60 + 8 * chunk), 0
    for stop in range(chunk, x.shape[2], chunk):
        given += stream.push({"x": x[..., stop - chunk : stop]})["y"].shape[2]
        if stop >= 60 and streamed.chunks.lengths.accepts(stop):
            assert given == determined(streamed, x[..., :stop])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network_gives_each_frame_in_the_push_that_determines_it(seed):
    source = Network(seed).model
    has_chunked_mask = any(node.op_type == "Softmax" for node in source.graph.node)
    require_no_delay(source, 6 if has_chunked_mask else 1 + seed % 2)


@pytest.mark.parametrize("scale", [0.5, 1.5, 2, 3])
@pytest.mark.parametrize("placing", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_resize_does_not_wait_for_frames_that_have_no_weight(mode, placing, scale):
    source = model(
        "z = Slice(x, second, end, third)  u = Unsqueeze(z, third)"
        f' r = Resize<mode="{mode}", coordinate_transformation_mode="{placing}">(u, , by)'
        " y = Squeeze(r, third)",
        "float[1,2,T] x",
        by=np.float32([1, 1, 1, scale]),
    )
    require_no_delay(source)
    Streamed(source).check_lengths([7, 8, 9])


def test_a_stream_catches_up_after_a_mirrored_start():
    source = model(
        'p = Pad<mode="reflect">(x, pads)  y = Conv(p, w)',
        "float[1,2,T] x",
        pads=[0, 0, 3, 0, 0, 0],
        w=noise(2, 2, 4),
    )
    stream, x = lw.stream(source), noise(1, 2, 7)
    parts = [stream.push({"x": x[..., at : at + 1]})["y"] for at in range(7)]
    assert [part.shape[2] for part in parts] == [0, 0, 0, 4, 1, 1, 1]
    assert_close({"y": np.concatenate(parts, 2)}, reference(source, {"x": x}))
    assert (stream.chunk, stream.latency) == (1, 0)


@pytest.mark.parametrize("chunk", [1, 2, 3, 4, 8])
def test_chunked_attention_gives_each_of_its_chunks_once_it_is_complete(chunk):
    source = attention(
        f"{POSITIONS}  c = Div(p, four)  q = Unsqueeze(c, second)  gap = Sub(q, c)"
        " a = Less(gap, two)  b = GreaterOrEqual(gap, zero)  seen = And(a, b)"
        " masked = Where(seen, scores, low)"
    )
    stream, x, given = lw.stream(source, chunk=chunk), noise(1, 48, 2), 0
    for stop in range(chunk, 49, chunk):
        given += stream.push({"x": x[:, stop - chunk : stop]})["y"].shape[1]
        assert given == stop // 4 * 4


def test_a_window_is_given_as_soon_as_it_is_complete():
    source = model("y = ReduceMean(x, second)", "float[1,76,2] x")
    stream = lw.stream(source, time={"x": 1}, hop=8)
    counts = [len(stream.push({"x": noise(1, frames, 2)})["y"]) for frames in (75, 1, 39, 1)]
    assert counts == [0, 1, 4, 1]
    assert stream.chunk == 8
