import numpy as np
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed
from tests.support import assert_close, noise, parse


def resized(scale, attributes, opset=18):
    operands = "x, , by" if opset > 10 else "x, by"
    text = f"g (float[1,2,T] x) => (float[1,2,?] y) {{ y = Resize<{attributes}>({operands}) }}"
    return parse(text, opset, by=np.float32([1, 1, scale]))


NEAREST = 'nearest_mode="floor", coordinate_transformation_mode="asymmetric"'


@pytest.mark.parametrize(
    ("scale", "attributes"),
    [
        *((scale, NEAREST) for scale in (0.2, 1 / 3, 0.1, 0.4, 1.25)),
        *((scale, 'mode="linear"') for scale in (0.2, 1 / 3, 2 / 3, 1.25)),
    ],
)
def test_a_scale_that_stands_for_a_simple_fraction_streams(scale, attributes):
    Streamed(resized(scale, attributes), chunk=60).check_lengths([59, 60, 127, 601])


def test_a_length_that_gains_no_frame_is_not_taken_for_exact():
    lengths = Streamed(resized(1.25, 'mode="linear"'), chunk=4).chunks.lengths
    assert [lengths.accepts(length) for length in (3, 4)] == [False, True]


@pytest.mark.parametrize(
    ("scale", "attributes"), [(1 / 7, NEAREST), (0.7, NEAREST), (0.3, 'mode="linear"')]
)
def test_a_scale_whose_rounding_shows_is_refused(scale, attributes):
    with pytest.raises(lw.StreamError, match="float32 rounds"):
        Streamed(resized(scale, attributes), chunk=70)


@pytest.mark.parametrize("scale", [3, 1.5, 0.1])
def test_a_long_stream_is_the_compiled_result(scale):
    model, feeds = resized(scale, 'mode="linear"'), {"x": noise(1, 2, 30_000)}
    assert_close(Streamed(model, chunk=1000).run(feeds), lw.compile(model).run(feeds))
