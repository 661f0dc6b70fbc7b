"""What a running stream must know of its `ChunkModel`, as plain data that the cache can hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.graph import Dim
    from loopwise.streaming import ChunkModel

# A number, None for the length of the input, or an operation and its operands.
Formula: TypeAlias = int | tuple[Any, ...] | None

_OPERATIONS: dict[str, Callable[[list[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "min": min,
    "max": max,
    "//": lambda pair: pair[0] // (pair[1] or 1),
}


class OutputFacts(NamedTuple):
    """As `streaming.chunks.Output`."""

    axis: int
    frames: int
    delay: int
    length: Formula
    blank: Array  # Zero frames of it.


class ChunkFacts(NamedTuple):
    chunk: int
    warmup: int
    inputs: dict[str, int]
    outputs: dict[str, OutputFacts]
    longest: int | None
    conditions: tuple[Formula, ...]  # None of these is negative at a length that is exact.
    lengths: str  # The same in words.

    @staticmethod
    def of(model: ChunkModel) -> ChunkFacts:
        blank, lengths = no_frames(model), model.lengths
        outputs = {
            name: OutputFacts(y.axis, y.frames, y.delay, _formula(y.length), blank[name])
            for name, y in model.outputs.items()
        }
        conditions = tuple(map(_formula, lengths.conditions))
        words = str(lengths) if conditions else ""
        inputs = dict(model.inputs)
        return ChunkFacts(
            model.chunk, model.warmup, inputs, outputs, lengths.maximum, conditions, words
        )

    def accepts(self, length: int) -> bool:
        return all(_value(condition, length) >= 0 for condition in self.conditions)

    def output_length(self, name: str, length: int) -> int:
        return max(_value(self.outputs[name].length, length), 0)

    def blank(self) -> dict[str, Array]:
        return {name: y.blank.copy() for name, y in self.outputs.items()}


def no_frames(model: ChunkModel) -> dict[str, Array]:
    from loopwise.graph import dims

    values = zip(model.general.ports, model.general.outputs, strict=True)
    blocks = {port.name: np.empty(dims.static(v.shape) or (), v.dtype) for port, v in values}
    return {name: cut(blocks[name], y.axis, 0, 0).copy() for name, y in model.outputs.items()}


def cut(array: Array, axis: int, start: int, stop: int | None = None) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def frames_of(
    feeds: dict[str, Array], axes: Mapping[str, int], start: int, stop: int | None = None
) -> dict[str, Array]:
    return feeds | {name: cut(feeds[name], axis, start, stop) for name, axis in axes.items()}


def _formula(dim: Dim) -> Formula:
    from loopwise.graph import dims

    if not isinstance(dim, dims.Expr):
        return int(dim)
    if isinstance(dim, dims.Symbol):
        return None
    if isinstance(dim, dims.Binary):
        return dim.kind, _formula(dim.left), _formula(dim.right)
    terms = (("*", factor, *map(_formula, atoms)) for atoms, factor in dim.terms.items())
    return "+", dim.constant, *terms


def _value(formula: Formula, length: int) -> int:
    if not isinstance(formula, tuple):
        return length if formula is None else formula
    return _OPERATIONS[formula[0]]([_value(operand, length) for operand in formula[1:]])
