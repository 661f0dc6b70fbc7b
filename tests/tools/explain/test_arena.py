import numpy as np
import pytest

import loopwise as lw
from loopwise.tools.explain.arena import live_bytes
from loopwise.tools.explain.records import Allocation
from tests.support import noise, parse


@pytest.mark.parametrize("seed", range(20))
def test_live_bytes_are_those_that_some_buffer_covers(seed):
    random = np.random.default_rng(seed)
    covered, blocks = np.zeros((12, 100), bool), []
    for _ in range(8):
        offset, size = random.integers(0, 50, 2).tolist()
        first, last = sorted(random.integers(0, 12, 2).tolist())
        blocks.append(Allocation("", offset, size, first, last))
        covered[first : last + 1, offset : offset + size] = True
    assert live_bytes(blocks, 12) == covered.sum(1).tolist()


@pytest.mark.parametrize("seed", range(4))
def test_the_peak_is_that_of_the_plan(seed):
    random = np.random.default_rng(seed)
    lines = [f"v{at} = MatMul(v{random.integers(at)}, v{at - 1})" for at in range(1, 9)]
    model = parse(f"g (float[8,8] v0) => (float[8,8] v8) {{ {' '.join(lines)} }}")
    (stage,) = lw.explain(model, {"v0": noise(8, 8) / 8}, seconds=0).stages
    assert max(stage.live_bytes) == lw.plan(model, threads=1).live_bytes
    assert max(each.offset + each.bytes for each in stage.allocations) == stage.arena_bytes
