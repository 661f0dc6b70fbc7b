"""A state of fixed size that each step shifts slides along its buffer."""

import pickle

import numpy as np
import pytest

import loopwise as lw
from tests.runtime.step_models import Driven
from tests.support import noise, parse

JOIN = "window = Concat<axis=1>(past, new)"
SHIFTS = {
    "joined, then cut": (f"{JOIN}  next = Slice(window, two, end, one)", "window"),
    "cut from the back": (f"{JOIN}  next = Slice(window, back, end, one)", "next"),
    "cut, then joined": ("a = Slice(past, two, end, one)  next = Concat<axis=1>(a, new)", "next"),
    "read before": ("a = Slice(past, two, end, one)  next = Concat<axis=1>(a, new)", "past"),
}
OTHERS = {
    "fed back": ("a = Slice(past, two, end, one)  b = Slice(past, nought, two, one)"
                 " c = Add(b, new)  next = Concat<axis=1>(a, c)", "next"),
    "not shifted": (f"{JOIN}  next = Slice(window, one, last, one)", "window"),
}  # fmt: skip


def shifting(body, read):
    text = f"""g (float[B,2,5] x, int64 pick, float[B,9,5] past)
        => (float[B,?,5] y, float[B,9,5] next) {{
        new = Tanh(x)  {body}  sums = CumSum({read}, axis)  gain = Gather(gains, pick)
        y = Mul(sums, gain) }}"""
    numbers = {"nought": [0], "one": [1], "two": [2], "end": [99], "back": [-9], "last": [-1]}
    return parse(text, axis=1, gains=noise(3), **numbers)


@pytest.mark.parametrize("name", SHIFTS | OTHERS)
def test_a_shifted_state_slides(name):
    model, pairs = shifting(*(SHIFTS | OTHERS)[name]), {"past": "next"}
    run = Driven(
        lw.stream(model, state=pairs, capacity=9 if "back" in name else None), model, pairs
    )
    for at in range(14):
        steps = [{"x": noise(1, 2, 5, seed=at + i), "pick": np.array(i)} for i in range(2)]
        if at == 9:
            run.stream = pickle.loads(pickle.dumps(run.stream))
        with pytest.raises(lw.FeedError):
            run.stream.push({"x": noise(1, 1, 2, 5), "pick": np.array([3])})
        run.check(*steps[: 1 + (at == 7)])
    (place,) = run.stream._now().native.facts.states
    assert (place.period == 5) == (name in SHIFTS)
