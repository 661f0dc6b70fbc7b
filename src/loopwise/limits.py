"""How large a model may be. docs/limits.md states the same figures."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from loopwise.errors import ModelError


class LimitError(ModelError):
    """The model is past one of the stated limits."""


class Limit(NamedTuple):
    most: int
    unit: str
    remedy: str

    def error(self, subject: object, found: int | None = None) -> LimitError:
        amount = "too many" if found is None or found >> 128 else f"{found:,}"
        return LimitError(
            f"{subject} has {amount} {self.unit}; the limit is {self.most:,}.\n  {self.remedy}"
        )

    def check(self, subject: object, found: int) -> None:
        if found > self.most:
            raise self.error(subject, found)


_CHECK_SIZES = "Check the sizes that it is given; the file may be damaged."

NODES = Limit(2_000_000, "nodes", "Write repetition with Loop or Scan, or split the model.")
NESTING = Limit(30, "levels of subgraphs", "Put branches and loops side by side instead.")
CALL_DEPTH = Limit(64, "levels of function calls", "Write recursion with Loop or Scan.")
RANK = Limit(32, "dimensions in a tensor", "Merge neighbouring dimensions.")
ELEMENTS = Limit(1 << 40, "elements in a tensor", _CHECK_SIZES)
WINDOW = Limit(1 << 24, "elements in a window, a stride or a margin", _CHECK_SIZES)
TRIPS = Limit(1 << 40, "trips and no condition that ends them", "Give it a condition, or fewer.")


def check_shape(subject: object, shape: Sequence[object]) -> None:
    """Sizes of 0 and open sizes count as 1, since the strides of the other axes remain."""
    RANK.check(subject, len(shape))
    ELEMENTS.check(subject, math.prod([size for size in shape if size and isinstance(size, int)]))
