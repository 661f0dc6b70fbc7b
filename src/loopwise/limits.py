"""How large a model may be. docs/limits.md states the same figures."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

from loopwise.errors import FeedError, LoopwiseError, ModelError

_Takes = ParamSpec("_Takes")
_Gives = TypeVar("_Gives")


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
NESTING = Limit(30, "levels of subgraphs", "Put branches side by side instead.")
LOOP_NESTING = Limit(12, "levels of loops", "Let one loop count for several.")
CALL_DEPTH = Limit(64, "levels of function calls", "Write recursion with Loop or Scan.")
RANK = Limit(32, "dimensions in a tensor", "Merge neighbouring dimensions.")
ELEMENTS = Limit(1 << 40, "elements in a tensor", _CHECK_SIZES)
WINDOW = Limit(1 << 24, "elements in a window, a stride or a margin", _CHECK_SIZES)
TRIPS = Limit(1 << 40, "trips and no condition that ends them", "Give it a condition, or fewer.")


def check_shape(subject: object, shape: Sequence[object]) -> None:
    """Sizes of 0 and open sizes count as 1, since the strides of the other axes remain."""
    RANK.check(subject, len(shape))
    ELEMENTS.check(subject, math.prod([size for size in shape if size and isinstance(size, int)]))


@dataclass(frozen=True, slots=True)
class _MemoryRefusal:
    kind: type[LoopwiseError]
    message: str

    def __call__(self, function: Callable[_Takes, _Gives]) -> Callable[_Takes, _Gives]:
        @wraps(function)
        def refusing(*arguments: _Takes.args, **keywords: _Takes.kwargs) -> _Gives:
            try:
                return function(*arguments, **keywords)
            except MemoryError:
                raise self.error() from None

        return refusing

    def error(self) -> LoopwiseError:
        return self.kind(self.message)


# Decorators for what users call: within the limits, a model may still not fit this machine.
model_in_memory = _MemoryRefusal(
    LimitError, f"There is not enough free memory for this model.\n  {_CHECK_SIZES}"
)
run_in_memory = _MemoryRefusal(
    FeedError,
    "There is not enough free memory for a run on these shapes.\n"
    "  Feed a shorter input or a smaller batch.",
)
