"""`ModuleCall`: a user's module as a function from named real tensors to named real tensors."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from loopwise.errors import ModelError, OptionError, quoted, suggestion

Tensors = dict[str, torch.Tensor]


class ModuleCall:
    """Nested arguments and results are flattened. Complex ones get a last axis of two parts."""

    def __init__(self, module: Any, arguments: Mapping[str, Any]) -> None:
        self.function, self.module = module, getattr(module, "__self__", module)
        if not isinstance(self.module, torch.nn.Module):
            raise ModelError(
                f"Cannot convert a {type(module).__name__}.\n  "
                "Pass a torch.nn.Module, or a method of one."
            )
        if isinstance(self.module, torch.jit.ScriptModule):
            raise ModelError(
                "Cannot convert a module that is already TorchScript.\n  Pass the Python module "
                "that it was made from, or write a file with torch.onnx.export(..., dynamo=False)."
            )
        if not isinstance(arguments, Mapping) or not all(isinstance(k, str) for k in arguments):
            raise OptionError(
                'The example must hold the arguments of forward by name, like {"x": tensor}; '
                f"it is a {type(arguments).__name__}."
            )
        self.label = type(self.module).__name__
        self._arguments = dict(arguments)
        self._positional = _positional(module, list(arguments))
        self.example: Tensors = {}
        self.ranks: dict[str, int] = {}  # As the module sees them.
        for key, argument in arguments.items():
            _mapped(argument, key, self._note)
        if not self.example:
            raise OptionError(f"The example has no tensor among {quoted(arguments)}.")

    def _note(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name in self.example:
            raise OptionError(f'Two tensors of the example would be named "{name}".')
        self.example[name] = _real(tensor.detach()).contiguous()
        self.ranks[name] = tensor.dim()
        return tensor

    def __call__(self, inputs: Tensors) -> Tensors:
        """Call it inside `borrowed`."""

        def given(name: str, example: torch.Tensor) -> torch.Tensor:
            copy = inputs[name].clone()  # The module may write to it.
            return torch.view_as_complex(copy) if example.is_complex() else copy

        keywords = {key: _mapped(item, key, given) for key, item in self._arguments.items()}
        leading = [keywords.pop(key) for key in self._positional]
        outputs: Tensors = {}
        for name, tensor in _results(self.function(*leading, **keywords), ""):
            while name in outputs or name in inputs:
                name += "_out"
            outputs[name] = _real(tensor)
        return outputs

    def run(self, inputs: Tensors) -> Tensors:
        with self.borrowed():
            return self(inputs)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The module is in inference mode inside, and afterwards as it was.

        Hooks and caches assign attributes, and under an exporter they assign fake tensors.
        """
        modules = list(self.module.modules())
        modes = [each.training for each in modules]
        tables = [table for each in modules for table in (vars(each), *vars(each).values())]
        saved = [(table, table.copy()) for table in tables if isinstance(table, dict | list)]
        try:
            copies = {id(buffer): buffer.clone() for buffer in self.module.buffers()}
            for each in modules:
                each.training = False  # An `eval` of the user's own may change weights.
                for name, buffer in each._buffers.items():
                    each._buffers[name] = copies.get(id(buffer))
            with torch.no_grad():
                yield
        finally:
            for table, content in saved:
                table.clear()
                table.update(content) if isinstance(table, dict) else table.extend(content)
            for each, mode in zip(modules, modes, strict=True):
                each.training = mode


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _positional(module: Any, keys: list[str]) -> Sequence[str]:
    """The keys that must be passed by position."""
    try:
        parameters = inspect.signature(getattr(module, "forward", module)).parameters.values()
    except ValueError:  # It is compiled, and checks its arguments itself.
        return []
    kinds = {each.kind for each in parameters}
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    unknown = [key for key in keys if key not in named]
    if kinds & {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL}:
        return keys[: keys.index(unknown[-1]) + 1] if unknown else []
    if not unknown or inspect.Parameter.VAR_KEYWORD in kinds:
        return []
    if len(keys) == 1 == sum(each.default is each.empty for each in parameters):
        return keys  # Any name will do for the only argument, as of a Sequential.
    raise OptionError(
        f'The example names "{unknown[0]}", which is no argument of forward.'
        f"{suggestion(unknown[0], named)}\n  Its arguments are {quoted(named)}."
    )


def _mapped(item: Any, name: str, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """`item` with each tensor in it changed. Anything else is passed on as it is."""
    if isinstance(item, torch.Tensor | np.ndarray):
        return change(name, item if isinstance(item, torch.Tensor) else torch.tensor(item.copy()))
    parts = {key: _mapped(part, f"{name}_{key}", change) for key, part in _parts(item).items()}
    if not parts:
        return item
    if isinstance(item, Mapping):
        return parts
    if hasattr(item, "_fields"):
        return item._replace(**parts)
    if isinstance(item, list | tuple):
        return type(item)(parts.values())
    return dataclasses.replace(item, **parts)


def _parts(item: Any) -> dict[Any, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, list | tuple):
        names = getattr(item, "_fields", None) or getattr(item, "__match_args__", range(len(item)))
        return dict(zip(names, item, strict=False))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {
            each.name: getattr(item, each.name) for each in dataclasses.fields(item) if each.init
        }
    return {}


def _results(item: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(item, torch.Tensor):
        yield name or "output", item
    for key, part in _parts(item).items():
        is_named = isinstance(key, str) and not name
        yield from _results(part, key if is_named else f"{name or 'output'}_{key}")
