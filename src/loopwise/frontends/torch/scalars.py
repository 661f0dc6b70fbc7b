"""Follows sizes through tensors of one number, which `torch.export` would take for data.

Codecs keep their strides in buffers, and compute their padding with `torch.ceil`.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from loopwise.frontends.torch.respelling import name_of

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **dict.fromkeys(("div", "truediv"), operator.truediv),
    **dict.fromkeys(("mod", "remainder"), operator.mod),
    "floor_divide": operator.floordiv,
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
    "ceil": math.ceil,
    "floor": math.floor,
}
_CONVERSIONS = {"to", "long", "int", "float", "clone", "detach"}
_EXITS = {"item": lambda number: number, "bool": bool, "index": int}
_TAKE_SIZES = {"view", "reshape", "expand", "narrow", "unfold", "repeat", "new_zeros", "new_ones"}


def whole_numbers(module: torch.nn.Module) -> dict[str, int]:
    """The buffers that hold one integer, by name."""
    buffers = module.named_buffers(remove_duplicate=False)
    return {name: int(x) for name, x in buffers if not x.dim() and x.dtype == torch.int64}


class KnownScalars(TorchFunctionMode):
    """Beside each such tensor it computes the number, and passes that where a size is wanted."""

    def __init__(self, module: torch.nn.Module, numbers: Mapping[str, int]) -> None:
        super().__init__()
        self._numbers = WeakIdKeyDictionary()
        self._numbers.update((module.get_buffer(name), n) for name, n in numbers.items())

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if not self._numbers or not args:
            return function(*args, **kwargs)
        numbers = [self._number(each) for each in args]
        if name in _EXITS and numbers[0] is not None:
            return _EXITS[name](numbers[0])
        rest = (self._as_sizes(each, name in _TAKE_SIZES) for each in args[1:])
        result = function(args[0], *rest, **kwargs)
        if not isinstance(result, torch.Tensor) or result.dim():
            return result
        if result is args[0] and name not in _CONVERSIONS:
            self._numbers.pop(result, None)  # It was changed in place.
        elif (number := _computed(name, numbers, kwargs, result)) is not None:
            self._numbers[result] = number
        return result

    def _number(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self._numbers.get(item)
        return item if isinstance(item, _NUMBERS) else None

    def _as_sizes(self, item: Any, is_size: bool) -> Any:
        if isinstance(item, slice):
            return slice(*self._as_sizes((item.start, item.stop, item.step), True))
        if type(item) in (list, tuple):
            return type(item)(self._as_sizes(each, True) for each in item)
        is_whole = is_size and isinstance(item, torch.Tensor) and item.dtype == torch.int64
        return self._numbers.get(item, item) if is_whole else item


def _computed(name: str, numbers: list[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
    """The number that `result` holds, or None if that is not known."""
    if name in _CONVERSIONS and numbers[0] is not None:
        convert = {torch.int64: torch.sym_int, torch.float32: torch.sym_float}.get(result.dtype)
        return convert and convert(numbers[0])
    if kwargs or any(number is None for number in numbers):
        return None
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*numbers)
    is_reflected = name.startswith("r") and name[1:] in _ARITHMETIC
    return _ARITHMETIC[name[1:]](*reversed(numbers)) if is_reflected else None
