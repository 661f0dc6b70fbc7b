"""Rearrangements of tensors. They are index arithmetic, and cost no pass over memory."""

from collections.abc import Callable, Sequence

import numpy as np

from loopwise.graph import dims
from loopwise.graph.dims import Dim, Shape
from loopwise.kernel.builder import Builder, constant, view
from loopwise.kernel.scalar import Const, Scalar
from loopwise.kernel.small_weights import joined
from loopwise.kernel.tensors import (
    PARTS_LIMIT,
    Assembly,
    Buffer,
    Part,
    Position,
    Tensor,
    bind,
    fresh_axes,
    loop_symbols,
    move,
)


def replaced(items: Position, axis: int, *new: Dim) -> Position:
    return (*items[:axis], *new, *items[axis + 1 :])


def reindex(
    build: Builder, source: Tensor, shape: Shape, origin_of: Callable[[Position], Position]
) -> Tensor:
    """The tensor whose element at `position` is `source[origin_of(position)]`."""
    if isinstance(source, Assembly) and len(source.parts) <= PARTS_LIMIT:
        axes = fresh_axes(shape)
        parts = _reindex_parts(source, shape, axes, origin_of(axes))
        if parts:
            return build.assemble(shape, parts)
    return view(shape, lambda at: source[origin_of(at)])


def _reindex_parts(
    source: Assembly, shape: Shape, axes: Position, index: Position
) -> list[Part] | None:
    """The parts of a view of an assembly, if the view takes boxes to boxes."""
    loops = frozenset(loop_symbols(axes))
    rays: list[tuple[Dim, int | None, int]] = []  # For each source axis: first, our axis, step.
    for at in index:
        first, moving = dims.invariant_part(at, loops), list(dims.symbols(at) & loops)
        step = dims.stride(at, moving[0]) if moving else 1
        if len(moving) > 1 or not isinstance(step, int) or step < 1:
            return None
        rays.append((first, axes.index(moving[0]) if moving else None, step))
    followed = [axis for _, axis, _ in rays if axis is not None]
    if len(followed) != len(loops) or len(set(followed)) != len(loops):
        return None

    parts = []
    for start, tensor in source.parts:
        corner: list[Dim] = [0] * len(shape)
        sizes = list(shape)
        for (first, axis, step), begin, size, whole in zip(
            rays, start, tensor.shape, source.shape, strict=True
        ):
            if size == whole:
                continue
            count = 1 if axis is None else shape[axis]
            low, high = (dims.ceil_div(edge - first, step) for edge in (begin, begin + size))
            if dims.at_most(high, 0) or dims.at_most(count, low):
                break
            span = dims.minimum(high, count) - dims.maximum(low, 0)
            if dims.nesting(span) > dims.nesting(count) or not dims.at_most(0, span):
                return None
            if axis is not None:
                corner[axis], sizes[axis] = dims.maximum(low, 0), span
            elif span != 1:
                return None
        else:
            parts.append(_view_of_part(Part(start, tensor), axes, index, corner, sizes))
    return parts


def _view_of_part(
    part: Part, axes: Position, index: Position, corner: list[Dim], sizes: list[Dim]
) -> Part:
    def element(at: Position) -> Scalar:
        outer = move(index, bind(axes, tuple(a + b for a, b in zip(at, corner, strict=True))))
        return part.tensor[tuple(a - b for a, b in zip(outer, part.start, strict=True))]

    return Part(tuple(corner), view(tuple(sizes), element))


def transpose(build: Builder, source: Tensor, perm: Sequence[int]) -> Tensor:
    back = [list(perm).index(axis) for axis in range(source.rank)]
    shape = tuple(source.shape[axis] for axis in perm)
    return reindex(build, source, shape, lambda at: tuple(at[axis] for axis in back))


def cut(build: Builder, source: Tensor, axis: int, first: Dim, count: Dim, step: int = 1) -> Tensor:
    """`count` elements along `axis`."""
    if first == 0 and step == 1 and count == source.shape[axis]:
        return source
    shape = replaced(source.shape, axis, count)
    return reindex(build, source, shape, lambda at: replaced(at, axis, first + at[axis] * step))


def flip(build: Builder, source: Tensor, axis: int) -> Tensor:
    return cut(build, source, axis, source.shape[axis] - 1, source.shape[axis], -1)


def pick(build: Builder, source: Tensor, axis: int, position: Dim) -> Tensor:
    """One element along `axis`, which is dropped."""
    shape = replaced(source.shape, axis)
    return reindex(build, source, shape, lambda at: (*at[:axis], position, *at[axis:]))


def reshape(build: Builder, source: Tensor, shape: Shape) -> Tensor:
    if shape == source.shape:
        return source
    if 0 in shape:
        return view(shape, lambda _: source[(0,) * source.rank])
    return reindex(build, source, shape, lambda at: _unflatten(at, shape, source.shape))


def _unflatten(position: Position, shape: Shape, other: Shape) -> Position:
    """The same element in another shape. Runs of axes with equal products are matched apart."""
    ends = {dims.product(shape[:end]): end for end in range(len(shape) + 1)}
    index: list[Dim] = []
    begin = 0
    for other_end in range(1, len(other) + 1):
        end = len(shape) if other_end == len(other) else ends.get(dims.product(other[:other_end]))
        if end is None:
            continue
        flat = dims.flat_index(position[begin:end], shape[begin:end])
        group = other[len(index) : other_end]
        above: Dim = 0
        for size, stride in zip(group, dims.row_major(group), strict=True):
            quotient = flat // stride if size != 1 else above
            index.append(quotient - above * size)
            above = quotient
        begin = end
    return tuple(index)


def broadcast_at(tensor: Tensor, position: Position) -> Scalar:
    """The element that meets `position` of a larger shape, under NumPy's rules."""
    tail = position[len(position) - tensor.rank :]
    return tensor[
        tuple(0 if size == 1 else at for at, size in zip(tail, tensor.shape, strict=True))
    ]


def concatenate(build: Builder, tensors: Sequence[Tensor], axis: int) -> Tensor:
    if weights := joined(tensors, axis):
        return weights
    parts = []
    length: Dim = 0
    for tensor in tensors:
        # Sizes that are only assumed to be equal get one spelling.
        shape = replaced(tensors[0].shape, axis, tensor.shape[axis])
        same = tensor if shape == tensor.shape else view(shape, tensor.__getitem__)
        parts.append(Part(replaced((0,) * tensor.rank, axis, length), same))
        length += tensor.shape[axis]
    return build.assemble(replaced(tensors[0].shape, axis, length), parts)


def pad(build: Builder, source: Tensor, margins: Sequence[tuple[Dim, Dim]], fill: Scalar) -> Tensor:
    """`source` with `fill` before and after it on each axis."""
    widths = dims.static(width for margin in margins for width in margin)
    data = source.data if isinstance(source, Buffer) else None
    is_slight = widths and min(widths) >= 0 and 0 < sum(widths) < 4
    if data is not None and is_slight and isinstance(fill, Const):
        # Bytes that are filled up to whole words stay constants, which are packed in advance.
        return constant(np.pad(data, np.array(margins), constant_values=fill.value))
    for axis, margin in reversed(list(enumerate(margins))):
        if margin != (0, 0):
            before, after = (view(replaced(source.shape, axis, n), lambda _: fill) for n in margin)
            source = concatenate(build, [before, source, after], axis)
    return source


def overwrite(build: Builder, base: Tensor, start: Position, patch: Tensor) -> Tensor:
    """`base` with the box at `start` replaced by `patch`."""
    parts = [Part(start, patch)]
    corner: Position = (0,) * base.rank
    rest = base
    for axis, (first, size) in enumerate(zip(start, patch.shape, strict=True)):
        end = first + size
        after = cut(build, rest, axis, end, base.shape[axis] - end)
        parts.append(Part(corner, cut(build, rest, axis, 0, first)))
        parts.append(Part(replaced(corner, axis, end), after))
        rest, corner = cut(build, rest, axis, first, size), replaced(corner, axis, first)
    return build.assemble(base.shape, parts)
