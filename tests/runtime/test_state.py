import numpy as np
import pytest

from loopwise import pipeline
from loopwise.frontends.sources import load_graph
from loopwise.options import Options
from loopwise.runtime.native_stream import NativeStream
from loopwise.streaming import Request, to_chunks
from loopwise.targets.native import runnable_targets
from tests.streaming.driver import Streamed, run
from tests.streaming.networks import Network
from tests.support import assert_close, noise, parse

WIDE = parse(
    """g (float[1, 16, T] x) => (float[1, 24, T] y) {
        a = Conv <pads = [10, 0], dilations = [5]> (x, u)
        y = Conv <pads = [2, 2]> (a, v)
    }""",
    u=noise(32, 16, 3) / 4,
    v=noise(24, 32, 5) / 4,
)


@pytest.mark.parametrize("seed", [None, *range(10)])
def test_state_is_that_of_streaming_onnx_and_moves_between_targets(seed, monkeypatch):
    source = WIDE if seed is None else Network(seed).model
    expected, executables = Streamed(source), []
    chunks, targets = expected.chunks, list(runnable_targets())
    for target, skip in ((targets[0], None), (targets[-1], {"layout", "inplace"})):
        monkeypatch.setenv("LOOPWISE_TARGET", target)
        model = to_chunks(load_graph(source), Request(), Options())
        executables.append(pipeline.compile_stream(model, Options.of(skip=skip)))

    states = wanted = [np.zeros(each.shape, each.dtype) for each in chunks.states]
    for index in range(chunks.warmup + 24):
        executable, feeds = executables[index % 3 == 1], expected.feeds(chunks.chunk, index)
        native = NativeStream(executable)
        native.resume(index, states)
        results, states = native.call(feeds), native.states()

        feeds |= {f"stream.state.{i}": array for i, array in enumerate(wanted)}
        reference = run(expected.general, feeds | {"stream.frames": np.array(chunks.chunk)})
        wanted = [reference[f"stream.next.{i}"] for i in range(len(wanted))]
        if index >= chunks.warmup:  # Before that, frames that are not real may hold anything.
            assert_close(results, {"y": reference["y"][..., slice(*reference["y.valid"])]})
            assert_close(dict(enumerate(states)), dict(enumerate(wanted)))
