"""Running products, extremes and sums of exponentials, as loops that become one Scan each.

The exporter has no form for the first two, and shifts the last by the peak of the whole input.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

_Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _running(step: _Step, x: torch.Tensor, dim: int, start: torch.Tensor) -> torch.Tensor:
    total, totals = start, []
    for frame in x.unbind(dim):
        totals.append(total := step(total, frame))
    return torch.stack(totals, dim)


def _start(x: torch.Tensor, dim: int, number: float) -> torch.Tensor:
    return torch.full_like(x.select(dim, 0), number)


def product(input: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    x = input.to(dtype or (input.dtype if input.is_floating_point() else torch.int64))
    return _running(torch.mul, x, dim, _start(x, dim, 1))


def extreme(is_max: bool, input: torch.Tensor, dim: int) -> Any:
    """The values, and where each was last seen."""
    limits = (torch.finfo if input.is_floating_point() else torch.iinfo)(input.dtype)
    ends = (-math.inf, math.inf) if input.is_floating_point() else (limits.min, limits.max)
    step = torch.maximum if is_max else torch.minimum
    values = _running(step, input, dim, _start(input, dim, ends[not is_max]))
    places = torch.ones_like(input, dtype=torch.int64).cumsum(dim) - 1
    places = torch.where((input == values) | (input != input), places, 0)
    indices = _running(torch.maximum, places, dim, _start(places, dim, 0))
    return (torch.return_types.cummax if is_max else torch.return_types.cummin)((values, indices))


def log_sum(input: torch.Tensor, dim: int) -> Any:
    def step(total: torch.Tensor, frame: torch.Tensor) -> torch.Tensor:
        peak = torch.maximum(total, frame)
        shift = torch.where(peak.abs() < math.inf, peak, 0)
        return ((total - shift).exp() + (frame - shift).exp()).log() + shift

    if not isinstance(input.shape[dim], torch.SymInt):
        return NotImplemented
    return _running(step, input, dim, _start(input, dim, -math.inf))
