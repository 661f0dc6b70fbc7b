"""What is computed from positions and lengths streams if its formula does."""

import numpy as np
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed, run
from tests.streaming.test_operators import LENGTHS, POSITIONS, model
from tests.support import assert_close, noise

MASKED = "f = Cast<to=1>(mask)  u = Unsqueeze(f, second)  y = Mul(x, u)"
ONES = "s = Shape(x)  ones = ConstantOfShape<value=float[1] {1}>(s)"

CASES = {
    "positions below the length": model(f"{POSITIONS}  mask = Less(p, n)  {MASKED}"),
    "positions below the length, behind a stride": model(
        "z = Slice(x, first, end, second, third)  s = Shape(x)  n = Gather(s, one)"
        " f = Cast<to=1>(n)  h = Div(f, half)  c = Ceil(h)  m = Cast<to=7>(c)"
        " t = Shape(z)  k = Gather(t, one)  p = Range(zero, k, one)  out = GreaterOrEqual(p, m)"
        " u = Unsqueeze(out, second)  y = Where(u, low, z)",
        half=np.float32(2),
    ),
    "all but the last two frames": model(
        f"{POSITIONS}  m = Sub(n, two)  mask = Less(p, m)  {MASKED}"
    ),
    "a length summed from ones": model(
        f"{POSITIONS}  ones = Expand(one, s)  c = ReduceSum<keepdims=0>(ones, second)"
        f" m = ReduceMax<keepdims=0>(c)  mask = Less(p, m)  {MASKED}"
    ),
    "a difference of positions from the end": model(
        f"{POSITIONS}  left = Sub(n, p)  back = Sub(n, left)  mask = Mod(back, two)  {MASKED}"
    ),
    "a running mean, counted with ones": model(
        f"{ONES}  n = CumSum(ones, one)  t = CumSum(x, one)  y = Div(t, n)"
    ),
    "zeros like the first frame": model(
        "a = Slice(x, first, second, second)  s = Shape(a)  z = ConstantOfShape(s)"
        " y = Concat<axis=1>(z, x)"
    ),
    "padding by the ceiling of a whole number": model(
        "s = Shape<start=1, end=2>(x)  n = Mul(s, many)  f = Cast<to=1>(n)  c = Ceil(f)"
        " i = Cast<to=7>(c)  d = Sub(i, n)  pads = Concat<axis=0>(zeros, d, first)"
        " y = Pad(x, pads)",
        many=[1920],
        zeros=[0, 1, 0, 0],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_streams_exactly_and_without_end(name):
    for chunk in (2, 6):
        streamed = Streamed(CASES[name], chunk=chunk)
        streamed.check_lengths(LENGTHS)
        assert streamed.chunks.lengths.maximum is None


def test_a_mask_that_hides_half_of_the_input_is_refused():
    source = model(f"{POSITIONS}  m = Div(n, two)  mask = Less(p, m)  {MASKED}")
    with pytest.raises(lw.StreamError, match="final length"):
        lw.to_streaming(source)


def test_a_size_from_data_is_no_function_of_the_length():
    source = model(
        "z = NonZero(x)  s = Shape(z)  n = Gather(s, one)  f = Cast<to=1>(n)  y = Mul(x, f)"
    )
    with pytest.raises(lw.StreamError, match="Cannot stream"):
        lw.to_streaming(source)


FED = "float[1,T,2] x, int64[1] length"


@pytest.mark.parametrize("length", [0, 5, 12])
def test_a_fed_length_masks_the_padding(length):
    streamed = Streamed(model(f"{POSITIONS}  mask = Less(p, length)  {MASKED}", FED), chunk=4)
    streamed.check({"x": noise(1, 12, 2), "length": np.array([length])})


def test_a_mask_as_long_as_the_longest_fed_length_follows_the_input():
    source = model(
        "n = ReduceMax<keepdims=0>(length)  p = Range(zero, n, one)  mask = Less(p, length)"
        f" {MASKED}",
        FED,
    )
    streamed, feeds = Streamed(source, chunk=4), {"x": noise(1, 9, 2), "length": np.array([9])}
    assert_close(streamed.run(feeds), run(streamed.offline, feeds))
