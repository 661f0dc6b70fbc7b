"""Keeps lengths symbolic under `torch.export`, where Python's own functions would fix them."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.fx.experimental.sym_node import SymNode

from loopwise.errors import UnsupportedError
from loopwise.frontends.torch.decisions import is_users

Namespaces = dict[str, dict[str, Any]]  # The globals of Python files, by their names.
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def _number_type(plain: type, symbolic: Callable[[Any], Any]) -> type:
    class Lenient(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            is_symbolic = len(args) == 1 and isinstance(args[0], _SYMBOLIC)
            return symbolic(args[0]) if is_symbolic else plain(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, plain)

    return Lenient(plain.__name__, (plain,), {})


_BUILTINS = {
    "int": _number_type(int, torch.sym_int),
    "float": _number_type(float, torch.sym_float),
    "len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
}


def namespaces_in(error: BaseException) -> Namespaces:
    """Those of the user's code that `error` came through."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return {f.f_code.co_filename: f.f_globals for f in frames if is_users(f.f_code.co_filename)}


@contextmanager
def symbolic_sizes(namespaces: Namespaces, more: Mapping[str, Any]) -> Iterator[None]:
    """Inside, it is an error to fix a length, and `namespaces` have builtins that do not."""
    arange, from_numpy = np.arange, torch.from_numpy

    def positions(*bounds: Any, **options: Any) -> Any:
        if not any(isinstance(bound, _SYMBOLIC) for bound in bounds):
            return arange(*bounds, **options)
        kinds = [1 if isinstance(x, int | torch.SymInt) else 1.0 for x in bounds]
        return torch.arange(*bounds, dtype=from_numpy(arange(*kinds, **options)).dtype)

    with ExitStack() as stack:
        for owner, name, replacement in (
            (np, "arange", positions),
            (torch, "from_numpy", lambda x: x if isinstance(x, torch.Tensor) else from_numpy(x)),
            (SymNode, "guard_int", _unless_it_varies(SymNode.guard_int)),
            (SymNode, "guard_float", _unless_it_varies(SymNode.guard_float)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        for namespace in namespaces.values():
            for name, replacement in {**_BUILTINS, **more}.items():
                if name not in namespace:
                    namespace[name] = replacement
                    stack.callback(namespace.pop, name)
        yield


def varies(size: SymNode) -> bool:
    """Whether a size is another at greater lengths. `min(4, length)` is not."""
    example = size.shape_env.backed_var_to_val
    here = size.expr.xreplace(example)
    return any(
        size.expr.xreplace({symbol: n * factor + more for symbol, n in example.items()}) != here
        for factor, more in ((1, 1), (2, 3), (64, 0))
    )


def _unless_it_varies(guard: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(size: SymNode, *place: Any) -> Any:
        if varies(size):
            raise UnsupportedError("a length becomes a fixed number")
        return guard(size, *place)

    return guarded
