"""Finds where a module takes numbers out of its tensors, into Python.

An exporter refuses that, or records only what follows from those numbers in this one run.
"""

import dis
import os
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from loopwise.frontends.torch.call import ModuleCall, Tensors
from loopwise.frontends.torch.respelling import name_of

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", "<")
_PROMPTS = ("<stdin", "<string", "<ipython", "<python-input")
_BESIDE = range(-3, 2)  # Where a question may stand, in lines from the error that it leads to.
_EXITS = {"bool", "int", "float", "index", "item", "tolist", "numpy", "array", "equal", "allclose"}
_READ_NO_DATA = {"shape", "size", "numel", "_shape_as_tensor", "new_zeros", "new_ones", "new_empty"}
_READ_THE_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


def is_users(filename: str) -> bool:
    """Whether code is in neither PyTorch nor loopwise. That typed at a prompt has no file."""
    return not filename.startswith(_LIBRARIES) or filename.startswith(_PROMPTS)


def users_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost of `frames` that is the user's."""
    own = [frame for frame in frames if is_users(frame.filename)]
    own = [frame for frame in own if frame.line] or own  # PyTorch generates code, too.
    return f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""


class Answers(TorchFunctionMode):
    """At the lines in `given`, the module gets that number from a tensor, whatever it holds."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        super().__init__()
        self.seen: dict[str, set[Any]] = {}
        self._given = given

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(function) not in _EXITS:
            return function(*args, **kwargs or {})
        if (line := users_line(traceback.extract_stack())) in self._given:
            return self._given[line]
        result = function(*args, **kwargs or {})
        self.seen.setdefault(line, set()).add(result if isinstance(result, int | float) else None)
        return result


def assertions(call: ModuleCall, inputs: Tensors) -> dict[str, bool]:
    """The lines that ask a tensor only in order to raise an error, and the answers that pass."""
    with Answers({}) as answers:
        call.run(inputs)
    found = {}
    for line, (answer, *others) in answers.seen.items():
        if isinstance(answer, bool) and not others:
            try:
                with Answers({line: not answer}):
                    call.run(inputs)
            except Exception as error:  # It is the user's code, which may fail in any way.
                if _is_raised_beside(error, line):
                    found[line] = answer
    return found


def _is_raised_beside(error: Exception, line: str) -> bool:
    """Whether it comes from an `assert` at `line`, or from a `raise` that follows at once."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    places = tuple(f"{code.co_filename}:{last.tb_lineno + away}:" for away in _BESIDE)
    return dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS" and line.startswith(places)


class Decisions(TorchFunctionMode):
    """Notes the lines at which data, or a size that TorchScript follows, goes into Python."""

    def __init__(self) -> None:
        super().__init__()
        self.on_data: dict[str, None] = {}  # Lines.
        self.on_sizes: dict[str, None] = {}
        self.thresholds: set[float] = set()  # Numbers that a size was compared with, over the size.
        self._data, self._sizes = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def follow(self, inputs: Iterable[torch.Tensor]) -> None:
        self._data.update((tensor, None) for tensor in inputs)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = name_of(function), function(*args, **kwargs or {})
        operands = _tensors(args[:1] if name in _READ_THE_FIRST else (args, kwargs))
        is_data = any(tensor in self._data for tensor in operands)
        if not is_data and not any(tensor in self._sizes for tensor in operands):
            return result
        if name in _EXITS and not isinstance(result, torch.Tensor):
            stack = traceback.extract_stack()[:-1]
            if is_data:
                self.on_data[users_line(stack)] = None
            elif is_users(stack[-1].filename) and not (stack[-1].line or "").startswith("assert"):
                self.on_sizes[users_line(stack)] = None
        if not is_data and name in ("lt", "le", "gt", "ge") and result.dim() == 0:
            self._note_threshold(*args)
        is_size = not is_data or name in _READ_NO_DATA or name.endswith("_like")
        written = args[0] if name == "setitem" else result
        (self._sizes if is_size else self._data).update((x, None) for x in _tensors(written))
        return result

    def _note_threshold(self, a: Any = None, b: Any = None) -> None:
        sizes = [isinstance(x, torch.Tensor) and x in self._sizes for x in (a, b)]
        if sizes.count(True) == 1 and b is not None:
            size, number = map(float, (a, b) if sizes[0] else (b, a))
            if size > 0 and number > 0:
                self.thresholds.add(number / size)


def _tensors(item: Any) -> list[torch.Tensor]:
    leaves = (
        x for leaf in tree_leaves(item) for x in (leaf if type(leaf) is torch.Size else [leaf])
    )
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
