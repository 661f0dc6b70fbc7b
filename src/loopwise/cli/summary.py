"""Which outputs `loopwise run` keeps, and the table of them that it prints."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.table import Table

from loopwise.errors import OptionError, quoted, suggestion


def selected(outputs: Sequence[str], select: Sequence[str]) -> list[str]:
    for name in select:
        if name not in outputs:
            raise OptionError(
                f'Cannot select "{name}": there is no such output.{suggestion(name, outputs)}\n'
                f"  There are {quoted(outputs)}."
            )
    return [name for name in outputs if name in select or not select]


class Summary:
    """The type and the range of each output, which may come in blocks."""

    def __init__(self) -> None:
        self._shapes: dict[str, list[int]] = {}
        self._types: dict[str, str] = {}
        self._ends: dict[str, tuple[float, float]] = {}

    def add(self, results: Mapping[str, Any], axes: Mapping[str, int] | None = None) -> None:
        """Blocks after the first are joined along `axes`."""
        for name, array in results.items():
            if not isinstance(array, np.ndarray):
                self._types[name] = type(array).__name__
                continue
            if axes and name in self._shapes:
                self._shapes[name][axes[name]] += array.shape[axes[name]]
            else:
                self._shapes[name], self._types[name] = list(array.shape), str(array.dtype)
            if array.size and not array.dtype.hasobject:
                ends = [float(array.min()), float(array.max()), *self._ends.get(name, ())]
                self._ends[name] = np.min(ends), np.max(ends)

    def table(self) -> Table:
        table = Table("output", "type", "least", "greatest", box=None)
        for name, kind in self._types.items():
            ends = (f"{end:.6g}" for end in self._ends.get(name, ()))
            table.add_row(name, f"{kind}{self._shapes.get(name, '')}", *ends)
        return table
