import pytest

import loopwise as lw
from loopwise.codegen.targets import runnable_targets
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
