"""Overlap-add, spelled with scatters."""

import numpy as np
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed
from tests.streaming.test_operators import LENGTHS, POSITIONS, model


def overlap(scatter, hop, taps, reduction, places="Mul(p, hop)"):
    index = "Unsqueeze(i, second)" if scatter == "ScatterND" else "Identity(i)"
    return model(
        f"{POSITIONS}  starts = {places}  q = Unsqueeze(starts, second)  grid = Add(q, taps)"
        f" i = Reshape(grid, flat)  at = {index}  updates = Reshape(x, flat)"
        " m = Mul(n, hop)  total = Add(m, more)  blank = Expand(half, total)"
        f' y = {scatter}<reduction="{reduction}">(blank, at, updates)',
        f"float[1,T,{len(taps)}] x",
        "float[?] y",
        hop=hop,
        taps=taps,
        more=[max(max(taps) + 1 - hop, 0)],
        flat=[-1],
        half=np.float32(0.5),
    )


@pytest.mark.parametrize("scatter", ["ScatterND", "ScatterElements"])
@pytest.mark.parametrize(
    ("hop", "taps", "reduction"),
    [
        (2, [0, 1, 2, 3], "add"),
        (3, [0, 1, 2, 3, 4, 5, 6], "add"),
        (1, [4, 0, 2], "max"),
        (2, [0, 1, 2], "mul"),
        (4, [1, 2], "none"),
    ],
)
def test_it_streams_exactly(scatter, hop, taps, reduction):
    for chunk in (1, 3):
        Streamed(overlap(scatter, hop, taps, reduction), chunk=chunk).check_lengths(LENGTHS)


def test_a_sample_comes_once_its_last_frame_has():
    stream = lw.stream(overlap("ScatterND", 2, [0, 1, 2, 3], "add"))
    assert len(stream.push({"x": np.ones((1, 3, 4), np.float32)})["y"]) == 6


def test_places_that_fall_behind_are_refused():
    with pytest.raises(lw.StreamError, match="ScatterND"):
        lw.to_streaming(overlap("ScatterND", 2, [0, 1], "add", places="Div(p, hop)"))
