"""Random networks equal their offline result at every length."""

import os

import numpy as np
import pytest

from tests.streaming.driver import Streamed, run
from tests.streaming.networks import Network
from tests.support import assert_close, noise

SEEDS = range(int(os.environ.get("LOOPWISE_SEEDS", 50)))


def accepted(model, lengths):
    """Pairs of feeds and results. ONNX Runtime pools too short an input against the standard."""
    for length in lengths:
        if model.chunks.lengths.accepts(length):
            feeds = model.feeds(length)
            if model.chunks.output_length("y", length):
                try:
                    run(model.offline, feeds)
                except Exception:
                    assert length < 40, "only a short input may leave a layer with no frames"
                else:
                    yield feeds


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network_streams_exactly(seed):
    source = Network(seed).model
    least = Streamed(source)
    for model in (least, Streamed(source, chunk=least.chunks.chunk * (2 + seed % 4))):
        step, count = least.chunks.chunk, 0
        for feeds in accepted(model, [*range(1, 14), *range(48, 49 + step)[:: 1 + step // 40]]):
            model.check(feeds)
            count += 1
        assert count or step > 39


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_an_impulse_comes_out_where_it_does_offline(seed):
    model = Streamed(Network(seed).model)
    for feeds in accepted(
        model, [n for n in range(40, 400) if model.chunks.lengths.accepts(n)][:1]
    ):
        length = feeds["x"].shape[2]
        for at in (0, 1, length // 2, length - 2, length - 1):
            x = np.zeros_like(feeds["x"])
            x[..., at] = 3
            model.check({"x": x})


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_random_network_slides_as_a_fixed_window(seed):
    source, hop = Network(seed).model, (1, 2, 3, 6, 12)[seed % 5]
    offline = Streamed(source)
    width = next(n for n in range(60, 400) if offline.chunks.lengths.accepts(n))
    model = Streamed(source, {"x": [1, 2, width]}, time={"x": 2}, hop=hop)
    x = noise(1, 2, width + 4 * hop + seed % hop)
    each = [run(model.offline, {"x": x[..., at * hop :][..., :width]})["y"] for at in range(5)]
    for use_steady in (False, True):
        assert_close(model.run({"x": x}, use_steady), {"y": np.concatenate(each)})
