import numpy as np
import pytest

from loopwise.frontends.sources import load_graph
from loopwise.options import Options
from loopwise.streaming import Request, to_chunks
from loopwise.tools.explain.context import streaming_of
from tests.support import parse, reference_session


def convolutions(random):
    """With positive weights, so that an impulse shows in all that depends on it."""
    lines, weights, source = [], {}, "x"
    for at in range(random.integers(1, 5)):
        taps, dilation, stride = (int(random.integers(1, n)) for n in (6, 4, 3))
        span = (taps - 1) * dilation
        left = int(random.integers(0, span + 1))
        weights[f"w{at}"] = np.ones((1, 1, taps), np.float32)
        shape = f"dilations=[{dilation}], strides=[{stride}], pads=[{left},{span - left}]"
        lines.append(f"c{at} = Conv<{shape}>({source}, w{at})")
        if stride == 1 and random.random() < 0.5:
            lines.append(f"s{at} = Add({source}, c{at})")
        source = lines[-1].split()[0]
    return parse(f"g (float[1,1,T] x) => (y) {{ {' '.join(lines)} y = Relu({source}) }}", **weights)


@pytest.mark.parametrize("seed", range(25))
def test_context_is_what_impulses_show(seed):
    model = convolutions(np.random.default_rng(seed))
    found = streaming_of(to_chunks(load_graph(model), Request(), Options()))
    (y,) = found.outputs
    session, length, middle = reference_session(model), 512, 256
    frame = middle * y.frames // found.chunk
    impulses = np.eye(length, dtype=np.float32)[:, None, None]
    felt = np.flatnonzero([session.run(None, {"x": x})[0][0, 0, frame] for x in impulses])
    assert 0 <= y.context - (middle - felt[0]) < found.chunk  # Exact where nothing is strided.
    assert y.latency > felt[-1] - middle
