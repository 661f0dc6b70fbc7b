"""Moves data between lanes: horizontal folds, and transposes in registers."""

from collections.abc import Sequence
from itertools import zip_longest

from loopwise.kernel.loops import Memory, Shuffle, Store
from loopwise.kernel.scalar import Const, Scalar, apply


def tree(op: str, values: Sequence[Scalar]) -> Scalar:
    """`values` folded in pairs."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return apply(op, tree(op, values[:half]), tree(op, values[half:]))


def fold_lanes(op: str, vector: Scalar, lanes: int) -> Scalar:
    while lanes > 1:
        lanes //= 2
        halves = (
            Shuffle((vector,), tuple(range(start, start + lanes)), 2 * lanes)
            for start in (0, lanes)
        )
        vector = apply(op, *halves)
    return vector


def fold_lanes_of_each(op: str, vectors: Sequence[Scalar], lanes: int) -> list[Scalar]:
    """As `fold_lanes`, in fewer steps: two vectors that have been halved share one."""
    if len(vectors) < 4 or lanes == 1:
        return [fold_lanes(op, vector, lanes) for vector in vectors]
    packs, width = list(vectors), lanes
    while width > 1:
        width //= 2
        low = [lane for lane in range(2 * lanes) if lane // width % 2 == 0]
        halves = tuple(low), tuple(lane + width for lane in low)
        pairs = zip_longest(packs[::2], packs[1::2], fillvalue=packs[-1])
        packs = [apply(op, *(Shuffle(pair, picks, lanes) for picks in halves)) for pair in pairs]
    return [Shuffle((packs[at // lanes],), (at % lanes,), lanes) for at in range(len(vectors))]


def _column(first: Memory, lane: int, rows: int, width: int) -> Memory:
    """The `rows` neighbours in memory that start at one lane of `first`."""
    return Memory(first.buffer, first.address + first.stride * lane, None, width, 1, rows)


def _width(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


def scatter_columns(stores: Sequence[Store]) -> list[Store]:
    """The same effect as `stores`, whose targets are one element apart, with a store per lane."""
    first, width = stores[0].target, _width(len(stores))
    lanes, half = first.lanes, width // 2
    vectors = [store.value for store in stores]
    vectors += vectors[-1:] * (width - len(stores))
    zips = [
        tuple(start + i // 2 + lanes * (i % 2) for i in range(lanes)) for start in (0, lanes // 2)
    ]
    for _ in range(width.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [Shuffle(pair, picks, lanes) for pair in pairs for picks in zips]
    assert isinstance(first.count, int)
    if first.stride == width == len(stores):  # The columns follow each other without a gap.
        starts = range(0, first.count * width, lanes)
        counts = (min(first.count * width - start, lanes) for start in starts)
        places = (
            Memory(first.buffer, first.address + start, None, lanes, 1, count)
            for start, count in zip(starts, counts, strict=True)
        )
        return list(map(Store, places, vectors))
    result = []
    for lane in range(first.count):
        source, start = divmod(lane * width, lanes)
        value = Shuffle((vectors[source],), tuple(range(start, start + width)), lanes)
        result.append(Store(_column(first, lane, len(stores), width), value))
    return result


def gather_columns(rows: Sequence[Memory]) -> list[Scalar]:
    """The values of `rows`, which are one element apart, from one load per lane."""
    first, width = rows[0], _width(len(rows))
    assert isinstance(first.count, int)
    vectors: list[Scalar] = [_column(first, lane, len(rows), width) for lane in range(first.count)]
    vectors += [Const(0, first.dtype)] * (first.lanes - first.count)
    size = width
    while size < first.lanes:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [Shuffle(pair, tuple(range(2 * size)), size) for pair in pairs]
        size *= 2
    for _ in range(width.bit_length() - 1):
        neighbours = list(zip(vectors[::2], vectors[1::2], strict=True))
        unzips = (tuple(range(start, 2 * size, 2)) for start in (0, 1))
        vectors = [Shuffle(pair, picks, size) for picks in unzips for pair in neighbours]
    return vectors[: len(rows)]
