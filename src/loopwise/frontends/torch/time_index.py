"""The variable of a Python loop over time, and the parts of a tensor that it picks."""

import builtins
import operator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from loopwise.errors import UnsupportedError
from loopwise.frontends.torch.nodes import integer


def refuse_loop(reason: str) -> NoReturn:
    raise UnsupportedError(f"a loop over time {reason}")


class StepNumber:
    """An integer that is computed from the loop's variable, held for all steps at once."""

    def __init__(self, values: torch.Tensor, is_natural: bool) -> None:
        self.values, self.is_natural = values, is_natural  # If so, none is negative.

    def __add__(self, other: Any) -> "StepNumber":
        return _combined(operator.add, self, other)

    def __sub__(self, other: Any) -> "StepNumber":
        return self.__add__(-other)

    def __rsub__(self, other: Any) -> "StepNumber":
        return (-self).__add__(other)

    def __neg__(self) -> "StepNumber":
        return self * -1

    def __mul__(self, other: Any) -> "StepNumber":
        return _combined(operator.mul, self, other)

    def __floordiv__(self, other: Any) -> "StepNumber":
        rounding = "trunc" if self.is_natural and _is_natural(other) else "floor"
        return _combined(partial(torch.div, rounding_mode=rounding), self, other)

    def __mod__(self, other: Any) -> "StepNumber":
        return _combined(operator.mod, self, other)

    def _refuse(self, *_: Any) -> NoReturn:
        refuse_loop("uses its variable for more than to pick a frame, or to fill a row of a mask")

    __radd__, __rmul__ = __add__, __mul__
    __index__ = __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __truediv__ = _refuse


class TimeIndex(StepNumber):
    """Stands for each of `count` numbers from `first` on."""

    def __init__(self, first: int, count: Any) -> None:
        super().__init__(torch.arange(first, first + count), first >= 0)
        self.first, self.count = first, count

    def __add__(self, other: Any) -> StepNumber:
        if type(other) is int:
            return TimeIndex(self.first + other, self.count)
        return super().__add__(other)

    __radd__ = __add__


def _is_natural(x: Any) -> bool:
    return x.is_natural if isinstance(x, StepNumber) else bool(statically_known_true(x >= 0))


def _combined(function: Any, a: StepNumber, b: Any) -> StepNumber:
    if not isinstance(b, StepNumber | int | torch.SymInt):
        a._refuse()
    values = function(a.values, b.values if isinstance(b, StepNumber) else b)
    return StepNumber(values, a.is_natural and _is_natural(b))


def extreme(name: str, *items: Any, **options: Any) -> Any:
    """Python's `min` or `max`, which may take step numbers too."""
    if len(items) != 2 or not any(isinstance(item, StepNumber) for item in items):
        return getattr(builtins, name)(*items, **options)
    a, b = items if isinstance(items[0], StepNumber) else items[::-1]
    result = _combined(torch.clamp_min if name == "max" else torch.clamp_max, a, b)
    result.is_natural |= name == "max" and any(map(_is_natural, items))
    return result


def band(tensor: torch.Tensor, index: Any) -> torch.Tensor | None:
    """Where `matrix[t, start:stop]` lies over all steps, if the bounds move with `t`."""
    *outer, row, span = (None, None, *index) if isinstance(index, tuple) else (None, None)
    if not isinstance(row, TimeIndex) or not isinstance(span, slice) or span.step is not None:
        return None
    if not any(isinstance(bound, StepNumber) for bound in (span.start, span.stop)):
        return None
    is_last = ... in outer or len(index) == tensor.dim()
    if not is_last or any(item not in (..., slice(None)) for item in outer[2:]):
        refuse_loop("fills rows of only a part of a tensor")
    if row.first or not statically_known_true(row.count == tensor.shape[-2]):
        refuse_loop("fills only some rows of a mask")
    size = tensor.shape[-1]

    def place(bound: Any) -> Any:
        x = bound.values.unsqueeze(1) if isinstance(bound, StepNumber) else integer(bound)
        return x if _is_natural(bound) else torch.where(x < 0, x + size, x)

    columns = torch.arange(size)
    start, stop = (end if x is None else x for x, end in ((span.start, 0), (span.stop, size)))
    return (columns >= place(start)) & (columns < place(stop))


@dataclass(frozen=True, slots=True)
class FramePick:
    """An index such as `[:, t]` or `[..., t : t + 1]`, turned into one for all steps at once."""

    index: tuple[Any, ...]
    axis: int  # Of time, in what `index` gives.
    keeps_axis: bool

    @staticmethod
    def of(tensor: torch.Tensor, index: Any) -> "FramePick | None":
        items = list(index) if isinstance(index, tuple) else [index]
        starts = [item.start if isinstance(item, slice) else item for item in items]
        places = [at for at, start in enumerate(starts) if isinstance(start, TimeIndex)]
        if not places:
            return None
        at, time = places[0], starts[places[0]]
        own, before, after = items[at], items[:at], items[at + 1 :]
        is_basic = all(x is None or x is ... or type(x) in (int, slice) for x in before + after)
        is_one_frame = own is time or (
            own.step is None
            and isinstance(own.stop, TimeIndex)
            and own.stop.first == time.first + 1
        )
        if len(places) > 1 or not is_basic or not is_one_frame or time.first < 0:
            refuse_loop("picks something other than one frame along one axis")
        if ... in before:
            named = sum(item is not None and item is not ... for item in items)
            gap = before.index(...)
            before[gap : gap + 1] = [slice(None)] * (tensor.dim() - named)
        size, stop = tensor.shape[sum(x is not None for x in before)], time.first + time.count
        span = slice(time.first or None, None if statically_known_true(stop == size) else stop)
        axis = sum(type(item) is not int for item in before)
        return FramePick((*before, span, *after), axis, own is not time)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """What each step picks, along a new first axis."""
        frames = tensor[self.index].movedim(self.axis, 0)
        return frames.unsqueeze(self.axis + 1) if self.keeps_axis else frames

    def write(self, tensor: torch.Tensor, frames: torch.Tensor) -> None:
        frames = frames.squeeze(self.axis + 1) if self.keeps_axis else frames
        if all(item is ... or item == slice(None) for item in self.index):
            tensor.copy_(frames.movedim(0, self.axis))  # An assignment would become a scatter.
        else:
            tensor[self.index] = frames.movedim(0, self.axis)
