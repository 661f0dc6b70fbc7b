import numpy as np

import loopwise as lw
from tests.programs import program_of
from tests.support import assert_close, noise, parse, reference


def layer(depth):
    text = f"g (float[1, {depth}] x) => (float[1, 160] y) {{ y = MatMul(x, w) }}"
    return parse(text, w=noise(depth, 160))


def test_only_weights_that_overflow_the_cache_change_direction():
    assert program_of(layer(3000)).turn
    assert not program_of(layer(500)).turn


def test_both_directions_give_the_same_bits(target):
    model, feeds = layer(3000), {"x": noise(1, 3000)}
    compiled = lw.compile(model)
    first, second = (compiled.run(feeds) for _ in range(2))
    np.testing.assert_array_equal(first["y"], second["y"])
    assert_close(first, reference(model, feeds))
