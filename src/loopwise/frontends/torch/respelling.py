"""Replaces, while a module is traced, the calls that the exporters refuse or get wrong.

A complex tensor stays one to the module, but each result is computed from its two real parts.
The complex operations are then read by nothing, and leave the graph. One that has no rule here is
left to the exporter.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from loopwise.frontends.torch import layers, pairs, running, spectra
from loopwise.frontends.torch.pairs import Pair

Rule = Callable[..., Any]  # It declines with `NotImplemented`.

# These may take or give pairs, whatever their operands are.
_ALWAYS: dict[str, Rule] = {
    "complex": pairs.from_parts,
    "polar": pairs.polar,
    "view_as_complex": lambda input: Pair.unstacked(input),
    "atan2": pairs.atan2,
    "arctan2": pairs.atan2,
    "stft": spectra.stft,
    "istft": spectra.istft,
    "fft_fft": partial(spectra.transform, False, False),
    "fft_ifft": partial(spectra.transform, True, False),
    "fft_rfft": partial(spectra.transform, False, True),
    "fft_irfft": partial(spectra.transform, True, True),
}
# TorchScript's exporter writes these well itself, or would unroll their loops.
_FOR_EXPORT: dict[str, Rule] = {
    "interpolate": layers.interpolate,
    "unfold": layers.patches,
    "cumprod": running.product,
    "cummax": partial(running.extreme, True),
    "cummin": partial(running.extreme, False),
    "logcumsumexp": running.log_sum,
    **{kind: partial(layers.recurrence, kind) for kind in layers.RECURRENCES},
}
_ON_COMPLEX: dict[str, Rule] = {
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "view_as_real": Pair.stacked,
    "abs": pairs.magnitude,
    "absolute": pairs.magnitude,
    "angle": pairs.phase,
    "conj": pairs.conjugate,
    "conj_physical": pairs.conjugate,
    "sgn": pairs.sign,
    "exp": pairs.exponential,
    "log": lambda z: Pair(pairs.magnitude(z).log(), pairs.phase(z)),
    "pow": pairs.raised,
    "sqrt": lambda z: pairs.raised(z, 0.5),
    "square": lambda z: pairs.multiply(z, z),
    "reciprocal": lambda z: pairs.divide(1, z),
    "add": pairs.add,
    "radd": pairs.add,
    "sub": pairs.subtract,
    "rsub": lambda a, b: pairs.subtract(b, a),
    **dict.fromkeys(("mul", "rmul", "multiply"), pairs.multiply),
    **dict.fromkeys(("div", "truediv", "divide", "true_divide"), pairs.divide),
    **dict.fromkeys(("rdiv", "rtruediv"), lambda a, b: pairs.divide(b, a)),
    "where": lambda condition, a, b: Pair(
        torch.where(condition, Pair.of(a).real, Pair.of(b).real),
        torch.where(condition, Pair.of(a).imag, Pair.of(b).imag),
    ),
}
_IN_PLACE = {
    name: rule
    for stem in ("add", "sub", "mul", "div", "truediv", "pow")
    for name, rule in ((f"{stem}_", _ON_COMPLEX[stem]), (f"i{stem}", _ON_COMPLEX[stem]))
}
_PRODUCTS = {"matmul", "mm", "bmm", "einsum", "outer", "tensordot"}
_MEASURES = {"shape", "size", "dim", "ndim", "numel", "len"}
# These do the same to both parts. The first kind also promotes its real operands.
_JOINS = {"cat", "concat", "concatenate", "stack", "setitem", "copy_"}
_MOVES = {
    *("getitem", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as"),
    *("permute", "transpose", "swapaxes", "movedim", "moveaxis", "t", "T", "mT", "flip", "roll"),
    *("expand", "expand_as", "repeat", "tile", "repeat_interleave", "unfold", "narrow", "select"),
    *("split", "chunk", "unbind", "index_select", "gather", "diagonal", "tril", "triu", "pad"),
    *("clone", "contiguous", "detach", "cpu", "resolve_conj", "neg", "sum", "mean", "cumsum"),
    *("masked_fill", "as_strided", "unsqueeze_", "squeeze_"),
}
_CONVERSIONS = {"to", "type", "type_as", "cfloat", "cdouble"}
_ZEROS = {"zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty"}


def name_of(function: Any) -> str:
    """The same for a function, a method, an operator and a property."""
    name: str = getattr(function, "__name__", "")
    name = function.__self__.__name__ if name == "__get__" else name
    return name[2:-2] if name.startswith("__") else name


class Respelling(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._pairs = WeakIdKeyDictionary()
        self._rules = _ALWAYS if torch.jit.is_tracing() else _ALWAYS | _FOR_EXPORT

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        is_complex = any(map(_is_complex, tree_leaves((args, kwargs))))
        home = getattr(function, "__module__", None) or "torch"
        if name in ("dtype", "is_complex", "device") or not home.startswith("torch"):
            return function(*args, **kwargs)
        if is_complex or name in self._rules or name in _CONVERSIONS:
            result = self._respelled(name, function, args, kwargs, is_complex)
            if result is not NotImplemented:
                return tree_map(self._joined, result)
        if is_complex:  # The parts may have been written to since the tensor was made.
            args, kwargs = tree_map(self._refreshed, (args, kwargs))
        return function(*args, **kwargs)

    def _respelled(self, name: str, function: Any, args: Any, kwargs: Any, is_complex: bool) -> Any:
        if name in _CONVERSIONS or name in _ZEROS:
            return self._typed(name, function, args, kwargs, is_complex)
        first, (args, kwargs) = args[:1], tree_map(self._split, (args, kwargs))
        if (rule := self._rules.get(name)) and not (is_complex and name in _MOVES):
            return rule(*args, **kwargs) if "out" not in kwargs else NotImplemented
        if name in _MEASURES:
            return function(args[0].real, *args[1:], **kwargs)
        if name in _MOVES or name in _JOINS:
            return _on_each_part(name, function, args, kwargs)
        if name in _PRODUCTS:
            factors, layout = tree_flatten(args)
            return pairs.product(lambda *x: function(*layout.unflatten(x), **kwargs), *factors)
        if kwargs.keys() - {"alpha"}:
            return NotImplemented
        if rule := _IN_PLACE.get(name):
            if (result := rule(*args, **kwargs)) is NotImplemented:
                return result
            args[0].real.copy_(result.real)
            args[0].imag.copy_(result.imag)
            return first[0]
        return _ON_COMPLEX[name](*args, **kwargs) if name in _ON_COMPLEX else NotImplemented

    def _typed(self, name: str, function: Any, args: Any, kwargs: Any, is_complex: bool) -> Any:
        """A conversion to or from a complex type, or complex zeros."""
        if not is_complex and name not in ("cfloat", "cdouble"):
            return NotImplemented
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        if name in _ZEROS:
            args = tree_map(lambda x: self._split(x).real if _is_complex(x) else x, args)
            zeros = function(*args, **kwargs | {"dtype": result.dtype.to_real()}).zero_()
            return Pair(zeros, zeros.clone()) if result.is_complex() else zeros
        z = Pair.of(self._split(args[0])).map(lambda part: part.to(result.dtype.to_real()))
        return z if result.is_complex() else z.real

    def _split(self, x: Any) -> Any:
        if isinstance(x, complex):
            return Pair(x.real, x.imag)
        if not isinstance(x, torch.Tensor) or not x.is_complex():
            return x
        return self._pairs.get(x) or Pair.unstacked(torch.view_as_real(x.resolve_conj()))

    def _joined(self, z: Any) -> Any:
        if not isinstance(z, Pair):
            return z
        self._pairs[joined := torch.complex(z.real, z.imag)] = z
        return joined

    def _refreshed(self, x: Any) -> Any:
        z = self._pairs.get(x) if isinstance(x, torch.Tensor) else None
        return x if z is None else torch.complex(z.real, z.imag)


def _is_complex(x: Any) -> bool:
    if isinstance(x, torch.dtype):
        return bool(x.is_complex)
    return bool(x.is_complex()) if isinstance(x, torch.Tensor) else isinstance(x, complex)


def _on_each_part(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    if name in ("setitem", "copy_"):
        at = 2 if name == "setitem" else 1
        args = (*args[:at], Pair.of(args[at]), *args[at + 1 :])
    elif name in _JOINS and args:
        args = ([Pair.of(x) for x in args[0]], *args[1:])
    elif name in ("pad", "masked_fill"):
        at = 3 if name == "pad" else 2
        if (fill := args[at] if len(args) > at else kwargs.get("value")) is not None:
            args, kwargs = args[:at], kwargs | {"value": Pair.of(fill)}
    if name == "view" and isinstance(args[-1], torch.dtype):
        return NotImplemented

    def on(part: str) -> Any:
        given = tree_map(lambda x: getattr(x, part) if isinstance(x, Pair) else x, (args, kwargs))
        return function(*given[0], **given[1])

    real, imag = on("real"), on("imag")
    return None if real is None else tree_map(Pair, real, imag)
