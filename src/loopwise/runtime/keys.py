"""The key that each run gives its random operators."""

import numpy as np

from loopwise.runtime.memory import Array

SPREAD = 0x5851F42D4C957F2D  # Odd and large, so that the steps of different keys do not meet.


def key_of(seed: int, call: int) -> Array:
    return np.array([(seed * SPREAD + call) % 2**64, call], np.uint64).view(np.int64)
