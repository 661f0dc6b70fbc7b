"""The formats that a layer may take, and its weights once they are in one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array
from loopwise.graph.types import FLOAT32


class LayerFormat(NamedTuple):
    name: str
    bits: int
    is_product: bool = False  # Its inputs are rounded to bytes too, and the sums are integers.


FULL = LayerFormat("float32", 32)
HALF = LayerFormat("float16", 16)
INT8 = LayerFormat("int8", 8)
INT4 = LayerFormat("int4", 4)
PRODUCT = LayerFormat("int8 product", 8, is_product=True)


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    """The weights are `codes * scales * gains`, as [groups, outputs, inputs]."""

    format: LayerFormat
    codes: Array
    scales: Array | None = None  # [groups, outputs, blocks of inputs]
    # [groups, 1, inputs]. An integer product multiplies its input by these before it rounds it.
    gains: Array | None = None

    @property
    def nbytes(self) -> int:
        tables = (each.nbytes for each in (self.scales, self.gains) if each is not None)
        return self.codes.size * self.format.bits // 8 + sum(tables)

    @property
    def block(self) -> int:
        """How many weights share a scale."""
        return int(self.codes.shape[2] // (1 if self.scales is None else self.scales.shape[2]))

    def gains_of(self, group: int) -> Array:
        return np.ones(self.codes.shape[2], FLOAT32) if self.gains is None else self.gains[group, 0]

    def decoded(self) -> Array:
        weights = self.codes.astype(FLOAT32)
        if self.scales is not None:
            weights *= np.repeat(self.scales, self.block, 2)
        return weights if self.gains is None else weights * self.gains
