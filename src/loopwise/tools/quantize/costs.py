"""Estimates the cycles of a layer in each format. It only ranks them: a measurement decides."""

import math
from dataclasses import dataclass

from loopwise.graph.types import FLOAT32
from loopwise.schedule.tiling import formats as stored
from loopwise.schedule.tiling.costs import ISSUE
from loopwise.targets.target import Target
from loopwise.tools.quantize.calibration import Calibration
from loopwise.tools.quantize.formats import FULL, HALF, INT4, INT8, LayerFormat
from loopwise.tools.quantize.layers import WeightLayer

_NARROWEST_PATH = 32  # Bytes in a cycle from the second cache, where vectors are no wider.
_THIRD_SHARE = 0.45  # Of that, from the third.
_FROM_MEMORY = 8.0
_USABLE = 0.8  # Of a cache.
_WIDENING = {HALF: stored.FLOAT16, INT8: stored.INT8, INT4: stored.INT4}
_TILE_ROWS = 6  # That share one widened vector of weights.
_STAGED_ROWS = 256  # From here, weights are widened only once.
# For a vector of byte products, by the kind of instruction that the machine has.
_DOT_INSTRUCTIONS = {"u8*i8": 1, "i8*i8": 1, "i16*i16": 3}
# Instructions for a vector of an integer product's inputs and of its results, and cycles for a row.
_ROUNDING, _RESCALING, _RANGING = 14, 3, 40
_WINOGRAD_ROWS = 64  # From here, a convolution in floats needs about half of its multiply-adds.
_SIZE_WORTH = 1e-4  # Cycles for a byte, so that the smaller of two equally fast formats wins.


@dataclass(frozen=True, slots=True)
class Costs:
    target: Target
    calibration: Calibration

    @property
    def bandwidths(self) -> tuple[float, float, float]:
        """Bytes in a cycle, from the second cache, from the third, and from memory."""
        second = max(self.target.vector_bytes, _NARROWEST_PATH)
        return second, _THIRD_SHARE * second, _FROM_MEMORY

    def bandwidth(self, size: float) -> float:
        """At which that many bytes are read over and over."""
        _, second, third = self.target.caches
        return self.bandwidths[(size > _USABLE * second) + (size > _USABLE * third)]

    def cycles(self, layer: WeightLayer, form: LayerFormat, bandwidth: float) -> float:
        """In one call. `bandwidth` is that of the place where the model's weights lie."""
        size = layer.size * form.bits / 8
        if form.is_product:  # The table that picks the taps of each input.
            size += layer.matrices.shape[2] * layer.taps * FLOAT32.itemsize
        if layer.op_type == "Gather":
            return _SIZE_WORTH * size
        total = self.calibration.rows.get(layer, 1)
        reads = max(self.calibration.reads.get(layer, 1), min(total, 1))
        work = self._work(layer, form, total / reads)
        first = min(reads, 1)  # Further reads find the weights in the nearest cache that fits them.
        waits = first * max(work, size / bandwidth)
        return waits + (reads - first) * max(work, size / self.bandwidth(size)) + _SIZE_WORTH * size

    def _work(self, layer: WeightLayer, form: LayerFormat, rows: float) -> float:
        lanes = self.target.vector_bytes // FLOAT32.itemsize
        groups, outputs, inputs = map(int, layer.matrices.shape)
        vectors = layer.size / lanes
        if form.is_product:
            products = vectors / 4 * _DOT_INSTRUCTIONS[self.target.byte_product]
            around = groups * ((_ROUNDING + layer.taps) * inputs + _RESCALING * outputs) / lanes
            return rows * (ISSUE * (products + around) + _RANGING / min(max(rows, 1), lanes))
        is_winograd = layer.taps > 1 and groups == 1 and rows >= _WINOGRAD_ROWS
        products = rows / (2 if is_winograd else 1)
        if form is FULL:
            return ISSUE * vectors * products
        times = 1 if rows >= _STAGED_ROWS else math.ceil(rows / _TILE_ROWS)
        # Widening has ports of its own, so about half of it hides behind the multiply-adds.
        return ISSUE * vectors * (products + times * _WIDENING[form].instructions / 2)

    def may_gain(self, layer: WeightLayer, form: LayerFormat, model_bytes: int) -> bool:
        """It may also gain by leaving room in a cache, or just shrink at no cost in speed."""
        speed = self.bandwidth(model_bytes)
        return self.cycles(layer, form, speed) < self.cycles(layer, FULL, speed)
