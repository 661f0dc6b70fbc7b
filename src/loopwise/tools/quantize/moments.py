"""What is known of the inputs of a layer: how many there are, how large, and how they covary."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwise.graph import Array, Node, Value
from loopwise.ops.windows import sliding_windows
from loopwise.tools.quantize.layers import WeightLayer
from loopwise.tools.quantize.recurrences import CELLS

_MOST_ROWS = 2048  # That are taken from one run.
_WIDEST_GRAM = 4608  # The products of more inputs would take too much memory and time.


@dataclass(slots=True)
class InputMoments:
    """Sums over rows of inputs. A row is what one row of weights is multiplied by."""

    count: int
    power: Array  # [groups, 1, inputs]: the sums of squares.
    gram: Array | None  # [groups, inputs, inputs]: the sums of products.

    def add(self, other: "InputMoments") -> None:
        self.count += other.count
        self.power += other.power
        if self.gram is not None and other.gram is not None:
            self.gram += other.gram


def watched_value(node: Node, layer: WeightLayer) -> Value:
    """The tensor that the weights multiply. For a recurrence, that is its own sequence."""
    return node.outputs[0] if layer.is_recurrence else node.input(int(not layer.slot))


def channels_last(node: Node, layer: WeightLayer, x: Array, rank: int) -> Array:
    """`x`, a stack of watched values of that rank, as [items, *positions, channels]."""
    if layer.op_type in ("Conv", "ConvTranspose"):
        return np.moveaxis(x.reshape(-1, *x.shape[1 - rank :]), 1, -1)
    if layer.is_recurrence:  # The directions become groups.
        x = x if node.get("layout") else x.swapaxes(-2, -3)
        return x.reshape(-1, x.shape[-2] * x.shape[-1])
    is_flipped = bool(node.get("transA" if layer.slot else "transB")) == bool(layer.slot)
    x = x.swapaxes(-1, -2) if is_flipped and rank > 1 else x
    return x.reshape(-1, x.shape[-1])


def moments_of(node: Node, layer: WeightLayer, x: Array) -> tuple[int, InputMoments | None]:
    """How many rows `x` has, with its channels last, and the moments of those that say anything."""
    total, rows = _patches(node, layer, x) if layer.op_type == "Conv" else _plain_rows(x)
    rows = rows[np.isfinite(rows).all(1) & rows.any(1)].astype(float)
    if not len(rows):
        return total, None
    is_shared = layer.op_type in CELLS and not layer.is_recurrence
    rows = np.tile(rows, layer.groups) if is_shared else rows
    grouped = rows.reshape(len(rows), layer.groups, -1).swapaxes(0, 1)
    gram = grouped.swapaxes(1, 2) @ grouped if grouped.shape[2] <= _WIDEST_GRAM else None
    power = np.square(grouped).sum(1, keepdims=True)
    return total, InputMoments(len(rows), power, gram)


def _some(total: int) -> Array:
    return np.random.default_rng(0).choice(total, min(total, _MOST_ROWS), replace=False)


def _plain_rows(x: Array) -> tuple[int, Array]:
    total = math.prod(x.shape[:-1])
    return total, x[np.unravel_index(_some(total), x.shape[:-1])]


def _patches(node: Node, layer: WeightLayer, x: Array) -> tuple[int, Array]:
    """The windows of a convolution, each in the order of a filter's weights."""
    windows: list[Any] = sliding_windows(node, x.shape[1:-1], layer.weights.shape[2:])
    places = (len(x), *(window.outputs for window in windows))
    items, *starts = np.unravel_index(_some(total := math.prod(places)), places)
    offsets = np.indices(layer.weights.shape[2:]).reshape(len(windows), -1)
    index = [
        start[:, None] * window.stride + offset * window.dilation
        for start, window, offset in zip(starts, windows, offsets, strict=True)
    ]
    padded = np.pad(x, [(0, 0), *((window.before, window.after) for window in windows), (0, 0)])
    patches = padded[items[:, None], *index].swapaxes(1, 2)
    return total, patches.reshape(len(items), math.prod(patches.shape[1:]))
