"""The output `stream.exact` of streaming ONNX."""

import numpy as np
import pytest

from tests.streaming.driver import Streamed
from tests.support import noise, parse

HEAD = "g (float[1, 1, T] x) => (float[1, 1, U] y) "
LIMITED = {
    "too short": parse(
        HEAD + '{ y = Pad <mode = "reflect"> (x, pads) }', pads=np.array([0, 0, 5, 0, 0, 0])
    ),
    "remainder": parse(
        HEAD + '{ y = Conv <strides = [3], auto_pad = "SAME_LOWER"> (x, w) }', w=noise(1, 1, 5)
    ),
    "maximum": parse(
        HEAD + "{ n = Shape <start = 2> (x)  p = Slice(table, zero, n)  y = Add(x, p) }",
        table=noise(20),
        zero=np.array([0]),
    ),
}


@pytest.mark.parametrize("name", LIMITED)
def test_it_turns_false_once_the_length_is_known_not_to_be_exact(name):
    streamed = Streamed(LIMITED[name], chunk=3)
    lengths = streamed.chunks.lengths
    assert streamed.model.graph.output[-1].name == "stream.exact"
    assert not all(map(lengths.accepts, range(1, 30)))
    for length in range(1, 30):
        streamed.run(streamed.feeds(length))
        for index, said in enumerate(streamed.exact):
            seen = 3 * (index + 1)
            wanted = lengths.accepts(length) if seen > length else seen <= (lengths.maximum or seen)
            assert (said.dtype, said.shape, said) == (bool, (), wanted)


def test_a_model_that_is_exact_for_any_length_has_none():
    streamed = Streamed(parse(HEAD + "{ y = Conv <pads = [2, 2]> (x, w) }", w=noise(1, 1, 5)))
    assert "stream.exact" not in [output.name for output in streamed.model.graph.output]
