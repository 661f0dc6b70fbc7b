import numpy as np
import pytest

import loopwise as lw
from loopwise.graph import Symbol
from tests.programs import program_of
from tests.support import noise, parse

HALVES = (noise(200, 300) * np.logspace(-7, 3, 300)).astype(np.float16).astype(np.float32)


def layer(weights, rows=1):
    return parse(
        f"g (float[{rows}, 200] x) => (float[{rows}, 300] y) {{ y = MatMul(x, w) }}", w=weights
    )


def test_weights_that_were_float16_take_half_the_bytes_and_change_no_bit(target):
    other = HALVES.copy()
    other[0, -1] = np.pi
    assert 2 * program_of(layer(HALVES)).weight_bytes <= program_of(layer(other)).weight_bytes
    model = lw.compile(layer(HALVES))
    rows = [model.run({"x": x[None]})["y"][0] for x in np.eye(200, dtype=np.float32)]
    np.testing.assert_array_equal(rows, HALVES)


@pytest.mark.parametrize(("last", "rows"), [(np.pi, 1), (1e6, 1), (np.nan, 1), (0, 50)])
def test_other_weights_stay_as_they_are(last, rows):
    weights = HALVES.copy()
    weights[-1, -1] = last
    assert program_of(layer(weights, rows)).weight_bytes >= weights.nbytes


def test_a_block_and_the_rest_of_a_sequence_pack_their_matrix_once():
    ports = "(float[120, 640] a, float[N, 640] b) => (float[120, 1024] y, float[N, 1024] z)"
    model = parse(f"g {ports} {{ y = MatMul(a, w)  z = MatMul(b, w) }}", w=(w := noise(640, 1024)))
    rest = Symbol("n")
    assert program_of(model, {"b": (rest, 640)}, {rest: 42}).weight_bytes < 1.1 * w.nbytes
