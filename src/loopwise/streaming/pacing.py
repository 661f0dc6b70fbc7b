"""Lets a native stream cut its input where a chunked mask lets frames out.

Chunks that straddle the mask's must each wait as long as the worst of them. The driver collects
frames in any case, so it may as well collect the mask's.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache

import numpy as np

from loopwise.graph import Array
from loopwise.streaming.chunks import ChunkModel
from loopwise.streaming.draft import Pace


def paced_by_bursts(asked: ChunkModel, burst: int, cut: Callable[[Pace], ChunkModel]) -> ChunkModel:
    """Chunks of `burst` frames, unless some frame would then come later than in those `asked`."""
    if asked.chunk % burst == 0:
        return asked
    with_lead = cache(lambda lead: cut(Pace(burst, True, lead=lead)))
    leads = range(0, burst, math.gcd(asked.chunk, burst))

    def is_later(lead: int) -> bool:
        return _delays(with_lead(lead)) != _delays(with_lead(0))

    # The end of each chunk may be of no use to its outputs. Then the first one can do without it.
    paced = with_lead(leads[bisect_left(leads, True, 1, key=is_later) - 1])
    return paced if is_as_prompt(paced, asked) else asked


def is_as_prompt(model: ChunkModel, asked: ChunkModel) -> bool:
    """Whether it has given as many frames as `asked`, after each of that one's chunks."""
    lengths = np.arange(0, math.lcm(asked.chunk, model.chunk), asked.chunk)
    return bool((_given(model, lengths) >= _given(asked, lengths)).all())


def _delays(model: ChunkModel) -> list[int]:
    return [y.delay for y in model.outputs.values()]


def _given(model: ChunkModel, lengths: Array) -> Array:
    chunks = (lengths + model.lead) // model.chunk
    return np.array([chunks * y.frames - y.delay for y in model.outputs.values()])
