import pytest

import loopwise as lw
from loopwise.schedule.fusion import blocking
from loopwise.schedule.tiling import sharing
from loopwise.targets import native
from loopwise.targets.native import runnable_targets
from tests.networks import Network
from tests.support import assert_close, reference

TARGETS = list(runnable_targets())


@pytest.mark.parametrize("seed", range(90))
def test_a_random_network_matches_onnx_runtime(seed, monkeypatch):
    monkeypatch.setenv("LOOPWISE_TARGET", TARGETS[seed % len(TARGETS)])
    network = Network(seed)
    compiled = lw.compile(network.model, skip="all" if seed % 10 == 9 else None)
    for feeds in network.feeds:
        assert_close(compiled.run(feeds), reference(network.model, feeds))


@pytest.mark.parametrize("seed", range(200, 230))
def test_the_same_in_blocks_and_on_three_threads(seed, monkeypatch):
    monkeypatch.setattr(native, "available_cores", lambda: 3)
    monkeypatch.setattr(sharing, "_SHORTEST_RUN", 0)
    monkeypatch.setattr(sharing, "_LEAST_SHARE", 1)
    for name, number in (("_BLOCK_SHARE", 2**-14), ("_LEAST_REUSE", 1), ("_WHOLE_TILES", (3,))):
        monkeypatch.setattr(blocking, name, number)
    network = Network(seed)
    compiled = lw.compile(network.model)
    for feeds in network.feeds:
        assert_close(compiled.run(feeds), reference(network.model, feeds))
