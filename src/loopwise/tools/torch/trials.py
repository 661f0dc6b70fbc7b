"""Runs a module on inputs like its example at other lengths, and compares a graph with it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from loopwise.errors import LoopwiseError
from loopwise.frontends.torch.call import ModuleCall, Tensors
from loopwise.jit.model import Model
from loopwise.runtime.feeds import Feeds
from loopwise.runtime.memory import Array

InputLengths = Mapping[str, int]  # Of each input with time.

_TOLERANCE = 1e-4  # Of an output's largest magnitude.
_NUDGE = 2e-6  # A relative change of the inputs that stands for rounding.
_SEEDS = 3  # A near tie may fall the other way once, but a wrong graph is wrong on all data.


class Mismatch(NamedTuple):
    lengths: InputLengths
    text: str
    is_refusal: bool = False  # The graph gives an error, and so no wrong result.


class Trials:
    def __init__(self, call: ModuleCall, axes: Mapping[str, int]) -> None:
        self.call, self.axes = call, axes
        self.example: InputLengths = {
            name: call.example[name].shape[at] for name, at in axes.items()
        }
        self.telling: list[InputLengths] = []  # Those at which some graph has been wrong.
        self._accepts: dict[tuple[int, ...], bool] = {}

    def inputs(self, lengths: InputLengths, seed: int = 0) -> Tensors:
        """Frames of the example in a random order, so that tokens and masks stay valid."""
        if lengths == self.example and not seed:
            return {name: tensor.clone() for name, tensor in self.call.example.items()}
        random, made = torch.Generator().manual_seed(seed), {}
        for name, x in self.call.example.items():
            if name in self.axes:
                picks = torch.randint(self.example[name], (lengths[name],), generator=random)
                x = x.index_select(self.axes[name], picks.to(x.device))
            elif not x.is_floating_point() and x.dim() <= 1 and x.numel():
                for timed, old in self.example.items():
                    if x.max() == old:  # It holds lengths.
                        x = (x.long() * lengths[timed] + old - 1).div(old).to(x.dtype)
                        break
            if x.is_floating_point() and x.numel() and x.min() == x.max():  # It would show little.
                x = x + 0.1 * torch.rand(x.shape, generator=random).to(x)
            made[name] = x.clone()
        return made

    def accepts(self, lengths: InputLengths) -> bool:
        if (key := tuple(lengths.values())) not in self._accepts:
            try:
                self._accepts[key] = min(key, default=1) > 0 and bool(
                    self._run(self.inputs(lengths))
                )
            except Exception:  # It is the user's code, which may refuse a length in any way.
                self._accepts[key] = False
        return self._accepts[key]

    def scaled(self, length: int) -> Iterator[InputLengths]:
        """Lengths at which the shortest input has `length`, and the others may fit it."""
        old = min(self.example.values())
        for more in (0, -1, 1) if old > 1 else (0,):  # Frames may count the ends, or the gaps.
            scale = {n: own * (length + more) // (old + more) for n, own in self.example.items()}
            yield scale | {name: length for name, own in self.example.items() if own == old}

    def mismatch(self, model: Model, lengths: InputLengths) -> Mismatch | None:
        found = None
        for seed in range(_SEEDS):
            inputs = self.inputs(lengths, seed)
            expected = self._run(inputs)
            try:
                results = model.run(_arrays(inputs))
            except LoopwiseError as error:
                return Mismatch(lengths, f"the graph fails: {error}", is_refusal=True)
            if not (text := self._difference(results, expected, inputs)):
                return None
            found = found or Mismatch(lengths, text)
        return found

    def _run(self, inputs: Tensors) -> Feeds:
        return _arrays(self.call.run(inputs))

    def _difference(self, results: Feeds, expected: Feeds, inputs: Tensors) -> str | None:
        if list(results) != list(expected):
            return f"the module gives {list(expected)}, and the graph {list(results)}"
        nudged = None
        for name, wanted in expected.items():
            if (got := results[name]).shape != wanted.shape:
                return f'"{name}" is {list(got.shape)} in the graph, not {list(wanted.shape)}'
            errors, scale = _errors(got, wanted), np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            if errors.max(initial=0) <= (_TOLERANCE * scale if wanted.dtype.kind == "f" else 0):
                continue
            # A module that amplifies rounding, or draws random numbers, differs from itself too.
            nudged = nudged or self._run({key: _nudged(x) for key, x in inputs.items()})
            is_alike = nudged[name].shape == wanted.shape
            noise = _errors(nudged[name], wanted) if is_alike else np.zeros(1)
            if not (errors.mean() <= 4 * noise.mean() and errors.max() <= 10 * noise.max()):
                return f'"{name}" is off by {errors.max():.2g}, where it reaches {scale:.2g}'
        return None


def _arrays(tensors: Tensors) -> Feeds:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def _nudged(x: torch.Tensor) -> torch.Tensor:
    return x * (1 + _NUDGE * torch.randn_like(x)) if x.is_floating_point() else x


def _errors(got: Array, wanted: Array) -> Array:
    is_same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(got.astype(float) - wanted), nan=np.inf, posinf=np.inf)
    return np.where(is_same, 0, errors)
