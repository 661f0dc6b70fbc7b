"""Lays constants out in the order in which a kernel reads them, so that it reads one stream.

w[n, k]    =>    packed[n // 64, k, n % 64]
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from loopwise.graph import Array, Dim, DType, Symbol, dims
from loopwise.kernel.interpret import is_constant, tabulate
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import Scalar
from loopwise.kernel.tensors import Access, Buffer, Load, extent, loads
from loopwise.runtime.mapping import release_sources
from loopwise.runtime.memory import transient_zeros
from loopwise.runtime.weights import LEAST_SHARED, deduplicated
from loopwise.schedule.tiling.formats import Format, Narrow

_Kind = tuple[tuple[Symbol, ...], DType, Format | None]
_Place = tuple[Dim, Dim]  # The row of a table, and the column.


def _used_axes(load: Load, axes: Sequence[Symbol]) -> tuple[Symbol, ...]:
    used = dims.all_symbols(load.position)
    return tuple(axis for axis in axes if axis in used)


def _size(axis: Symbol) -> int:
    size = extent(axis)
    assert isinstance(size, int)
    return size


def is_packable(load: Load, axes: Sequence[Symbol]) -> bool:
    """Whether `load` reads a constant at known places, and few of them more than once."""
    if load.data is None or load.args:
        return False
    used = _used_axes(load, axes)
    return is_constant(load, used) and math.prod(map(_size, used)) <= 2 * load.data.size + 1024


def pack_constants(kernel: Kernel) -> None:
    """Replace every load that is not yet an `Access` by one into a packed buffer."""
    # Constants that one step of a reduction reads side by side are interleaved.
    bundles: defaultdict[_Kind, dict[Load, Load]] = defaultdict(dict)
    for load, fold in loads(kernel.sources):
        if not isinstance(load, Access):
            order = dict.fromkeys((*kernel.loops, *(fold.axes if fold else ())))
            axes = _used_axes(load, list(order))
            stored = _stored(load, axes, kernel)
            form = stored.tensor.format if isinstance(stored.tensor, Narrow) else None
            bundles[axes, load.dtype, form][load] = stored
    packed: dict[Load, Scalar] = {}
    for (axes, _, form), bundle in bundles.items():
        table, places = _pack(kernel, axes, list(bundle.values()))
        fields: Sequence[Dim] = [0] * len(places)
        if form:
            table, places, fields = _in_words(kernel, axes, form, table, places)
        buffer = Buffer.constant(deduplicated(table.reshape(-1)))
        if table.nbytes >= LEAST_SHARED:
            release_sources()
        pitch = table.shape[-1]
        for load, (step, place), field in zip(bundle, places, fields, strict=True):
            word = Access(buffer, (step * pitch + place,))
            packed[load] = form.widen(word, field) if form else word
    kernel.change_loads(lambda load: packed.get(load, load))


def _stored(load: Load, axes: Sequence[Symbol], kernel: Kernel) -> Load:
    """Widening one weight at a time is slow, so float32 that is broadcast stays float32."""
    is_halved = (
        isinstance(load.tensor, Narrow) and load.data is not None and load.data.itemsize == 4
    )
    return _raw(load) if is_halved and kernel.tiling.vector not in axes else load


def _raw(load: Load) -> Load:
    assert load.data is not None
    return Load(Buffer.constant(load.data), load.index)


def _in_words(
    kernel: Kernel, axes: Sequence[Symbol], form: Format, table: Array, places: list[_Place]
) -> tuple[Array, list[_Place], list[Dim]]:
    """Lets the vectors of one step share words, lane by lane. Also gives each load's field."""
    if form.most_fields == 1 or kernel.tiling.vector not in axes:
        return table, places, [0] * len(places)
    lanes = kernel.tiling.lanes
    vectors = table.shape[-1] // lanes
    fields = max(math.gcd(vectors, form.most_fields), 8 // form.bits)
    codes = table.view(f"u{table.itemsize}").reshape(-1, vectors, lanes)
    dtype = np.dtype(f"u{fields * form.bits // 8}")
    words = transient_zeros((len(codes), -(-vectors // fields), lanes), dtype)
    for field in range(min(fields, vectors)):
        part = codes[:, field::fields] & (1 << form.bits) - 1
        words[:, : part.shape[1]] |= part.astype(dtype) << field * form.bits
    shared = [(step, at // (fields * lanes) * lanes + at % lanes) for step, at in places]
    return words.reshape(len(codes), -1), shared, [at // lanes % fields for _, at in places]


def _pack(
    kernel: Kernel, axes: tuple[Symbol, ...], bundle: list[Load]
) -> tuple[Array, list[_Place]]:
    """The table, with a row for all that one step of a tile reads, and each load's place in it."""
    tiling = kernel.tiling
    vector = tiling.vector if tiling.vector in axes else None
    tiled = [a for a in axes if a in kernel.loops and a is not vector and a in tiling.unroll]
    widths = {axis: tiling.unroll[axis] for axis in tiled}
    if vector is not None:
        widths[vector] = tiling.width(vector) if vector in kernel.loops else tiling.lanes
    tiles = [-(-_size(axis) // widths.get(axis, 1)) for axis in axes]
    shape = (*tiles, len(bundle), *widths.values())
    first = bundle[0].tensor
    table = transient_zeros(shape, first.format.dtype if isinstance(first, Narrow) else first.dtype)

    split = [
        n for axis, count in zip(axes, tiles, strict=True) for n in (count, widths.get(axis, 1))
    ]
    order = [*range(0, 2 * len(axes), 2), *(2 * axes.index(axis) + 1 for axis in widths)]
    order += [2 * i + 1 for i, axis in enumerate(axes) if axis not in widths]
    margins = [(0, -_size(axis) % widths.get(axis, 1)) for axis in axes]
    for index, load in enumerate(bundle):
        values = tabulate(_raw(load), axes)
        values = np.pad(values, margins) if any(after for _, after in margins) else values
        tiled_values = values.reshape(split).transpose(order).reshape((*tiles, *widths.values()))
        if isinstance(load.tensor, Narrow):
            tiled_values = load.tensor.encode(tiled_values)
        table[(slice(None),) * len(axes) + (index,)] = tiled_values

    step = dims.flat_index((axis // widths.get(axis, 1) for axis in axes), tuple(tiles))
    place = dims.flat_index((axis % n for axis, n in widths.items()), tuple(widths.values()))
    gap = math.prod(widths.values())
    places = [(step, place + index * gap) for index in range(len(bundle))]
    return table.reshape(-1, len(bundle) * gap), places
