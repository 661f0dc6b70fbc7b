"""Finds the band of keys that an attention mask lets each query see.

However a mask is spelled, it is a function of positions and constants. So it is evaluated: on
every query until it has had room to repeat, and on one far from the start.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array, Node, Value, dims
from loopwise.ops import definition
from loopwise.ops.elementwise import Division
from loopwise.ops.reshaping import Expand, Reshaping, Transpose
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow
from loopwise.streaming.timing import Band, Span, Timeline

_HIDING_SCORE = -1e4  # The least negative number that exporters write for minus infinity.
FAR_FRAME = 1 << 17
_WIDEST_BAND = 1 << 13
_BLOCK = 1 << 18  # Elements of a mask evaluated at once.
_REMEDY = "Mask the scores to a band or to chunks, by comparing positions from Range"


class _Term(NamedTuple):
    """A value that depends on positions alone, and the elements of it that hide a key."""

    value: Value
    swapped: bool  # Its keys come before its queries.
    hides: Callable[[Array], Array]


class _Seen(NamedTuple):
    """The lowest and highest key that each of some queries sees."""

    queries: Array
    lowest: Array
    highest: Array
    reaches_end: bool


def _is_false(mask: Array) -> Array:
    return ~_is_true(mask)


def _is_true(mask: Array) -> Array:
    return mask.astype(bool)


def _is_low(scores: Array) -> Array:
    return scores <= _HIDING_SCORE


def _is_high(scores: Array) -> Array:
    return scores >= -_HIDING_SCORE


def _terms(flow: Flow, root: Value, swapped: bool, are_scores: bool) -> Iterator[_Term]:
    """What makes scores minus infinity, or weights zero, whatever the input is."""
    pending = [_Term(root, swapped, _is_low if are_scores else _is_false)]
    seen = set()
    while pending:
        term = pending.pop()
        track, node = flow.tracks.get(term.value), term.value.producer
        if term in seen or node is None or track is None or len(track.lines) != 2:
            continue
        seen.add(term)
        if all(line.delay is None for line in track.lines.values()):
            yield term
        else:
            pending += _causes(flow, node, term)


def _causes(flow: Flow, node: Node, term: _Term) -> Iterator[_Term]:
    """The operands that hide a key in the result of `node` if they hide it themselves."""
    op, kind, hides = definition(node), node.op_type, term.hides
    arrays = [value.array if value else None for value in node.inputs]

    def operand(slot: int, test: Callable[[Array], Array] = hides) -> _Term:
        return _Term(node.input(slot), term.swapped, test)

    if isinstance(op, Reshaping | Expand) or kind == "Dropout":
        yield operand(0)
    elif isinstance(op, Transpose):
        first, second = (op.perm(node).index(axis) for axis in flow.tracks[node.input(0)].lines)
        yield operand(0)._replace(swapped=term.swapped != (first > second))
    elif kind == "Cast" and node.outputs[0].dtype is not None:
        yield from [operand(0)] * (node.outputs[0].dtype.kind == "f")
    elif kind == "Where":
        for slot, test in ((1, _is_true), (2, _is_false)):
            if (fill := arrays[slot]) is not None and hides(fill).all():
                yield from (operand(0, test), operand(3 - slot))
    elif (kind, hides) in (("Or", _is_true), ("And", _is_false), ("Mul", _is_false)):
        yield from (operand(0), operand(1))
    elif kind == "Not":
        yield operand(0, _is_true if hides is _is_false else _is_false)
    elif hides is _is_false and kind == "Softmax":
        yield operand(0, _is_low)
    elif hides is _is_low and kind in ("Add", "Sub"):
        yield from (operand(0), operand(1, _is_low if kind == "Add" else _is_high))
    elif hides is _is_low and kind in ("Mul", "Div") and (factor := arrays[1]) is not None:
        # Scaling by a head's size leaves the exponential of a hidden score at zero.
        is_mild = ((factor >= 1 / 64) & (factor <= 64)).all()
        yield from [operand(0)] * bool(is_mild)


def position_constants(flow: Flow, values: Iterable[Value]) -> tuple[int, int]:
    """The largest position that goes into `values`, and a period of the divisions that do."""
    largest, period = 0, 1
    pending = list(values)
    seen = set(pending)
    while pending:
        node = pending.pop().producer
        for slot, value in enumerate(node.inputs if node else ()):
            if value in flow.tracks and value not in seen:
                seen.add(value)
                pending.append(value)
            elif node and value and value.content is not None and value.weights:
                numbers = np.abs(value.content.astype(float))
                numbers = numbers[numbers <= _WIDEST_BAND]
                largest = max(largest, int(numbers.max(initial=0)))
                if slot == 1 and isinstance(definition(node), Division):
                    period = math.lcm(period, *(max(int(n), 1) for n in numbers))
    return largest, period


def _visible(flow: Flow, terms: list[_Term], queries: Span, keys: Span) -> Array:
    """For each query and key, whether any head or sequence lets the one see the other."""
    visible = np.ones((queries.size, keys.size), bool)
    for value, swapped, hides in terms:
        track = flow.tracks[value]
        mask = track.read(*(queries, keys)[:: -1 if swapped else 1]).array
        if mask is not None:
            others = tuple(axis for axis in range(mask.ndim) if axis not in track.lines)
            hidden = hides(mask).all(others)
            visible &= ~(hidden.T if swapped else hidden)
    return visible


def _extremes(flow: Flow, terms: list[_Term], queries: range, keys: int) -> _Seen:
    lowest, highest, rows = [], [], max(_BLOCK // keys, 1)
    for start in queries[::rows]:
        block = Span(start, min(rows, queries.stop - start), opening=True)
        visible = _visible(flow, terms, block, Span(0, keys, opening=True))
        if not visible.any(1).all():
            raise Refusal("has a mask that hides every key from some queries", _REMEDY)
        lowest.append(visible.argmax(1))
        highest.append(keys - 1 - visible[:, ::-1].argmax(1))
    top = np.concatenate(highest)
    return _Seen(np.array(queries), np.concatenate(lowest), top, top.max() == keys - 1)


def find_band(flow: Flow, value: Value, key_axis: int, *, are_scores: bool) -> Band:
    """The band outside which scores are minus infinity, or weights are zero."""
    lines = flow.tracks[value].lines
    (query_axis,) = set(lines) - {key_axis}
    terms = list(_terms(flow, value, key_axis < query_axis, are_scores))
    queries, keys = lines[query_axis], lines[key_axis]
    known = (*terms, queries.frames, keys.frames)
    if known not in flow.bands:
        seen = _survey_table(flow, terms, queries, keys) or _survey(flow, terms, queries, keys)
        flow.bands[known] = _band(seen, value, queries.frames, keys.frames)
    return flow.bands[known]


def _survey_table(
    flow: Flow, terms: list[_Term], queries: Timeline, keys: Timeline
) -> _Seen | None:
    """If the model takes only so many frames, as when its mask is a table: the whole mask."""
    if (maximum := flow.time.lengths().maximum) is None:
        return None
    longest = {flow.time.symbol: maximum}
    rows, columns = (int(dims.evaluate(line.length, longest)) for line in (queries, keys))
    if max(rows, columns) > _WIDEST_BAND:
        return None
    seen = _extremes(flow, terms, range(rows), columns)
    return seen._replace(reaches_end=seen.highest[0] == columns - 1)


def _survey(flow: Flow, terms: list[_Term], queries: Timeline, keys: Timeline) -> _Seen:
    diagonal = FAR_FRAME * keys.frames // queries.frames
    far = _extremes(flow, terms, range(FAR_FRAME, FAR_FRAME + 1), 2 * diagonal)
    behind, ahead = diagonal - int(far.lowest[0]), int(far.highest[0]) - diagonal
    if max(behind, ahead) > _WIDEST_BAND:
        return far._replace(reaches_end=ahead > _WIDEST_BAND)
    largest, period = position_constants(flow, (term.value for term in terms))
    margin = abs(behind) + abs(ahead) + largest + period
    count = margin * -(-queries.frames // keys.frames) + 2 * math.lcm(period, queries.frames)
    near = _extremes(flow, terms, range(count), count * keys.frames // queries.frames + 2 * margin)
    rows, lowest, highest = (np.append(*pair) for pair in zip(near[:3], far[:3], strict=True))
    return _Seen(rows, lowest, highest, near.reaches_end)


def _band(seen: _Seen, value: Value, queries: int, keys: int) -> Band:
    behind = seen.queries * keys // queries - seen.lowest
    if seen.reaches_end:
        raise Refusal(f"lets the frames of {value} attend to the last one", _REMEDY)
    if behind.max() > _WIDEST_BAND:
        raise Refusal(
            f"lets the frames of {value} attend to the first ones, so its cache has no bound",
            _REMEDY,
        )
    if behind.min() < 0:
        raise Refusal("has a mask that leaves the last queries no key", "Let each see itself")
    chunks, places = np.divmod(seen.queries, queries)
    low = np.arange(queries) * keys // queries
    high = low.copy()
    np.minimum.at(low, places, seen.lowest - chunks * keys)
    np.maximum.at(high, places, seen.highest - chunks * keys)
    return Band(low.tolist(), high.tolist(), keys)
