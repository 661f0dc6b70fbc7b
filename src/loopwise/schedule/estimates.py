"""Typical values of run-time sizes. They steer choices that affect speed, never results."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from loopwise.graph import Dim, Symbol, dims

# Code for a dynamic size should not be tuned to a first example that happens to be tiny.
_LEAST_TYPICAL = 8
_LEAST_TYPICAL_CACHE = 256  # A cache starts short, and takes time only once it is long.


class Estimate:
    def __init__(self, example: Mapping[Symbol, int]) -> None:
        typical = {symbol: max(size, _LEAST_TYPICAL) for symbol, size in example.items()}
        self.values: defaultdict[Symbol, int] = defaultdict(int, typical)

    def expect_long(self, lengths: Iterable[Symbol]) -> None:
        """Take these sizes to be those of a cache that grows."""
        for length in lengths:
            self.values[length] = max(self.values[length], _LEAST_TYPICAL_CACHE)

    def __call__(self, dim: Dim) -> int:
        return dim if isinstance(dim, int) else int(dims.evaluate(dim, self.values))

    def volume(self, extents: Iterable[Dim]) -> int:
        return math.prod([max(self(size), 1) for size in extents])
