import random

import numpy as np
import pytest

import loopwise as lw
from tests.runtime.test_stream import even, pushed
from tests.streaming.test_operators import model
from tests.streaming.test_random import SEEDS
from tests.support import assert_close, noise, reference

CLAMPS = (
    "at = Clip(near, zero, last)",
    "a = Max(near, zero)  at = Min(a, last)",
    "a = Min(last, near)  at = Max(zero, a)",
)


def stacked(clamp, context, stride=1):
    return model(
        "s = Shape(x)  n = Gather(s, one)  last = Sub(n, one)  p = Range(zero, n, stride)"
        f" column = Unsqueeze(p, second)  near = Add(column, context)  {clamp}"
        " frames = Gather<axis=1>(x, at)  y = Reshape(frames, rows)",
        context=context,
        stride=stride,
        rows=[0, 0, -1],
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_frames_stacked_by_clamped_indexes_at_every_length(seed):
    rng = random.Random(seed)
    context = (rng.randint(-7, 2) + rng.randint(1, 3) * np.arange(rng.randint(1, 5))).tolist()
    stack = stacked(rng.choice(CLAMPS), context, rng.randint(1, 6))
    stream = lw.stream(stack)
    for length in (*range(1, 16), 41):
        feeds = {"x": noise(1, length, 2)}
        live = pushed(stream, feeds, {"x": 1}, {"y": 1}, even(rng.randint(1, 5)))
        assert_close(live, reference(stack, feeds))


def test_negative_indexes_count_from_the_end():
    with pytest.raises(lw.UnsupportedError, match="Gather"):
        lw.stream(stacked("at = Min(near, last)", [-2, 0, 2]))
