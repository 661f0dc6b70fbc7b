"""Finds the band of keys that an attention mask lets each query see.

However a mask is spelled, it is a function of positions and constants. Interval arithmetic proves
that it hides all keys beyond some distance, and that nearer ones follow a pattern that repeats.
Evaluating it up to the end of the first repetition then settles every query.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array, Node, Value, dims
from loopwise.ops import definition
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.indexing import Gather
from loopwise.ops.labels import axis_labels
from loopwise.ops.normalization import Softmax
from loopwise.ops.reshaping import Expand, Reshaping, Tile, Transpose
from loopwise.ops.slicing import Slice, Split
from loopwise.streaming import enclosures
from loopwise.streaming.enclosures import Enclosure, position
from loopwise.streaming.errors import Refusal
from loopwise.streaming.flow import Flow
from loopwise.streaming.positions import Prover, first_cycle
from loopwise.streaming.timeline import Band, Span, Timeline

_WIDEST_BAND = 1 << 13
_NEAR_KEYS = 16  # Under an unlimited mask, each query must see a key that is no further back.
_BLOCK = 1 << 18  # Elements of a mask evaluated at once.
_REMEDY = "Mask the scores to a band or to chunks, by comparing positions from Range"


class _Within(NamedTuple):
    least: float
    most: float

    def holds(self, array: Array) -> Array:
        found: Array = (array >= self.least) & (array <= self.most)
        return found

    def negated(self) -> "_Within":
        return _Within(-self.most, -self.least)

    def of(self, x: Enclosure) -> Enclosure:
        """The truth of `holds`."""
        is_true = self.least <= x.least and x.most <= self.most
        is_false = x.most < self.least or self.most < x.least
        return enclosures.between(is_true, not is_false, enclosures.anything(x).period)


_FALSE, _TRUE, _NOTHING = _Within(0, 0), _Within(1, 1), _Within(-math.inf, -math.inf)


class _Levels(NamedTuple):
    """How far a mask must lower a score to hide it, so that its exponential is 0."""

    hiding: float
    showing: float  # A query needs a key that has lost less, to outweigh the hidden ones.
    least_scale: float  # Of a score after its mask.

    @property
    def low(self) -> _Within:
        return _Within(-math.inf, -self.hiding)


# Where exporters mean infinity, most subtract at least 10,000, and some only 1,000.
_LEVELS = (_Levels(10_000, 1_000, 1 / 64), _Levels(1_000, 100, 1 / 8))


class _MaskTerm(NamedTuple):
    """A value with two time axes, and the elements of it that hide a key."""

    value: Value
    swapped: bool  # Its keys come before its queries.
    hides: _Within
    levels: _Levels
    scale: float = 1  # What it is multiplied by on the way to the softmax.

    @property
    def dimming(self) -> _Within:
        if self.hides in (_FALSE, _TRUE, _NOTHING):
            return self.hides
        dim = _Within(-math.inf, -self.levels.showing)
        return dim if self.hides == self.levels.low else dim.negated()


class _Reach(NamedTuple):
    """These first queries stand for all. None sees a key further from its diagonal than this."""

    queries: int
    behind: int
    ahead: int
    keys: float = math.inf  # How many there can be.
    is_unlimited: bool = False  # Keys further behind may be seen too.


def _terms(
    flow: Flow, root: _MaskTerm, of_addends: dict[_MaskTerm, list[_MaskTerm]]
) -> Iterator[_MaskTerm]:
    """The functions of positions that hide a key in `root`, whatever the input is."""
    pending, seen, first = [root], set(), Span(0, 1, opening=True)
    while pending:
        term = pending.pop()
        track, node = flow.tracks.get(term.value), term.value.producer
        if term in seen or node is None or track is None or len(track.lines) != 2:
            continue
        seen.add(term)
        is_positional = all(line.delay is None for line in track.lines.values())
        if is_positional and track.read(first, first).weights is not None:
            yield term._replace(scale=1)
            continue
        pending += _causes(flow, node, term)
        if term.hides is _FALSE and node.op_type in ("Add", "Sub"):  # It is 0 where both sides are.
            left, right = sides = [term._replace(value=node.input(slot)) for slot in (0, 1)]
            for side in sides:
                if side not in of_addends:
                    of_addends[side] = list(_terms(flow, side, of_addends))
            yield from (each for each in of_addends[left] if each in of_addends[right])


def _causes(flow: Flow, node: Node, term: _MaskTerm) -> Iterator[_MaskTerm]:
    """The operands that hide a key in the result of `node` if they hide it themselves."""
    op, kind, hides = definition(node), node.op_type, term.hides
    low = term.levels.low
    arrays = [value.array if value else None for value in node.inputs]

    def operand(slot: int, test: _Within = hides) -> _MaskTerm:
        return term._replace(value=node.input(slot), hides=test)

    varying = [slot for slot, value in enumerate(node.inputs) if value and arrays[slot] is None]
    if isinstance(op, Elementwise) and len(varying) == 1:
        for test in (_FALSE, _TRUE):  # As in `mask == 0`, or `(1 - mask) * -1e9`.
            given = arrays.copy()
            given[varying[0]] = np.array(test.least, node.input(varying[0]).dtype)
            with np.errstate(all="ignore"):
                result = op.evaluate(node, *given)
            if result is not None and hides.holds(np.asarray(result)).all():
                yield operand(varying[0], test)
    if isinstance(op, Reshaping | Expand) or kind == "Dropout":
        yield operand(0)
    elif isinstance(op, Transpose):
        first, second = (op.perm(node).index(axis) for axis in flow.tracks[node.input(0)].lines)
        yield operand(0)._replace(swapped=term.swapped != (first > second))
    elif isinstance(op, Slice | Split | Gather | Tile):
        yield from [operand(0)] * _keeps_frames(flow, node)
    elif kind == "Cast" and node.outputs[0].dtype is not None:
        yield from [operand(0)] * (node.outputs[0].dtype.kind == "f")
    elif kind == "Where":
        for slot, test in ((1, _TRUE), (2, _FALSE)):
            if (fill := arrays[slot]) is not None and hides.holds(fill).all():
                yield from (operand(0, test), operand(3 - slot))
    elif (kind, hides) in (("Or", _TRUE), ("And", _FALSE), ("Mul", _FALSE)):
        yield from (operand(0), operand(1))
    elif hides is _FALSE and kind in ("Div", "Exp"):
        yield operand(0, low if kind == "Exp" else hides)
    elif hides is _TRUE and kind == "Equal" and np.all(arrays[1] == -math.inf):
        yield operand(0, _NOTHING)
    elif hides is _NOTHING and kind == "Add":
        yield from (operand(0), operand(1))
    elif hides is _FALSE and kind == "Softmax":
        key_axis = list(flow.tracks[term.value].lines)[not term.swapped]
        yield from [operand(0, low)] * (key_axis in Softmax.axes(node))
    elif hides == low and kind in ("Add", "Sub", "Min"):
        yield from (operand(0), operand(1, low.negated() if kind == "Sub" else low))
    elif hides == low and kind in ("Max", "Clip") and len(varying) == 1:
        floors = arrays[1:2] if kind == "Clip" else arrays
        is_low = all(floor is None or low.holds(floor).all() for floor in floors)
        yield from [operand(varying[0])] * (is_low and (kind == "Max" or varying == [0]))
    elif hides == low and kind in ("Mul", "Div"):
        for slot in (1, 0) if kind == "Mul" else (1,):
            if (factor := arrays[slot]) is not None and factor.size and (factor > 0).all():
                least = float(factor.min()) if kind == "Mul" else 1 / float(factor.max())
                scaled = operand(1 - slot)._replace(scale=term.scale * least)
                yield from [scaled] * (scaled.scale >= term.levels.least_scale)


def _keeps_frames(flow: Flow, node: Node) -> bool:
    """Whether a node that picks from its first operand leaves each frame where it is."""
    labels, source = axis_labels(node), flow.tracks.get(node.input(0))
    if labels is None or source is None:
        return False
    cuts = Slice.spans(node) if node.op_type == "Slice" else ()
    unmoved = {cut.axis for cut in cuts if (cut.first, cut.step) == (0, 1)}
    return all(axis in unmoved or labels.operands[0][axis] is not None for axis in source.lines)


def find_band(flow: Flow, value: Value, key_axis: int, outside: float) -> Band:
    """The band beyond which all is `outside`: minus infinity for scores, or else 0 or 1."""
    are_scores = outside == -math.inf
    lines, refusals = flow.tracks[value].lines, []
    (query_axis,) = set(lines) - {key_axis}
    queries, keys = lines[query_axis], lines[key_axis]
    for levels in _LEVELS:
        hides = levels.low if are_scores else _TRUE if outside else _FALSE
        root = _MaskTerm(value, key_axis < query_axis, hides, levels)
        terms = list(_terms(flow, root, {}))
        known = (*terms, are_scores, queries.frames, queries.length, keys.frames, keys.length)
        try:
            if known not in flow.bands:
                flow.bands[known] = _Mask(flow, value, terms, queries, keys).band(are_scores)
        except Refusal as refusal:
            refusals.append(refusal)
        else:
            flow.used_bands.append(flow.bands[known])
            return _within_tables(flow, flow.bands[known], keys)
    raise refusals[0]


def _within_tables(flow: Flow, band: Band, keys: Timeline) -> Band:
    """Relative positions must be known for all the distances in the band."""
    diagonal = np.arange(len(band.lowest)) * band.keys // len(band.lowest)
    behind, ahead = max(diagonal - band.lowest), max(band.highest - diagonal)
    covered = flow.time.within_tables(keys.length)
    if max(behind, ahead) >= covered or (band.is_unlimited and covered < math.inf):
        raise Refusal("lets a frame attend further than its table of positions goes", _REMEDY)
    if ahead > 0 and not flow.may_look_ahead:
        raise Refusal(
            "lets frames attend to later ones, whose relative positions come from the next row",
            "Use a table of positions that goes both ways, or mask all later frames",
        )
    return band


class _Mask:
    def __init__(
        self, flow: Flow, value: Value, terms: list[_MaskTerm], queries: Timeline, keys: Timeline
    ) -> None:
        self.flow, self.value, self.terms = flow, value, terms
        self.queries, self.keys = queries, keys
        self.prover = Prover(flow)

    def band(self, are_scores: bool) -> Band:
        try:
            reach = self._proved_reach()
        except Refusal:
            if (whole := self._whole_reach()) is None:
                raise
            reach = whole
        numbers = np.arange(reach.queries)
        lowest, highest, shown = np.concatenate([*self._survey(reach)], axis=1)
        if highest[0] + 1 == reach.keys:
            raise self._sees_the_end()
        if are_scores:
            self._require_a_key(shown, self._diagonal(numbers))
        chunks, places = np.divmod(numbers, self.queries.frames)
        low = self._diagonal(np.arange(self.queries.frames))
        high = low.copy()
        np.minimum.at(low, places, lowest - chunks * self.keys.frames)
        np.maximum.at(high, places, highest - chunks * self.keys.frames)
        burst = int(np.diff(highest).max(initial=1))
        # A table that lets the last query see the first key sets no limit of its own.
        is_unlimited = reach.is_unlimited or (reach.keys < math.inf and lowest[-1] == 0)
        is_unlimited &= self.flow.draft.room is not None
        return Band(low.tolist(), high.tolist(), self.keys.frames, burst, is_unlimited)

    def _diagonal(self, queries: Array) -> Array:
        keys: Array = queries * self.keys.frames // self.queries.frames
        return keys

    def _sees_the_end(self) -> Refusal:
        return Refusal(f"may let the frames of {self.value} attend to the last one", _REMEDY)

    def _enclose(self, term: _MaskTerm, query: Enclosure, key: Enclosure) -> Enclosure:
        return self.prover.enclose(term.value, (key, query) if term.swapped else (query, key))

    def _distance(self, *, is_ahead: bool) -> int | None:
        """A number of keys from the diagonal beyond which all are hidden, on one side."""
        queries, keys = self.queries.frames, self.keys.frames
        for distance in (1 << power for power in range(_WIDEST_BAND.bit_length() + 1)):
            if is_ahead:
                region = position(0, queries), position(distance, keys, 1)
            else:
                region = position(distance * queries // keys, queries, 1), position(0, keys)
            if any(term.hides.of(self._enclose(term, *region)).least for term in self.terms):
                return distance
        return None

    def _proved_reach(self) -> _Reach:
        queries, keys = self.queries.frames, self.keys.frames
        if (ahead := self._distance(is_ahead=True)) is None:
            raise self._sees_the_end()
        behind, room = self._distance(is_ahead=False), self.flow.draft.room
        is_unlimited = behind is None or (room is not None and behind >= 2 * room * keys)
        if behind is None and room is None:
            raise Refusal(
                f"may let the frames of {self.value} attend to the first ones, "
                "so its cache has no bound",
                "Give the most frames that it may hold, as in capacity=2048",
            )
        behind = _NEAR_KEYS + ahead if behind is None or is_unlimited else behind
        near = enclosures.between(-behind - 1, ahead, is_whole=True)

        def period_from(chunk: int) -> int:
            query, key = position(chunk * queries, queries), position(chunk * keys, keys)
            key = enclosures.add(key, near)
            tests = ((term, test) for term in self.terms for test in (term.hides, term.dimming))
            return math.lcm(*(test.of(self._enclose(t, query, key)).period for t, test in tests))

        chunks = first_cycle(period_from, behind // keys + 1, queries)
        if chunks is None:
            raise Refusal(f"has a mask on {self.value} that cannot be shown to repeat", _REMEDY)
        return _Reach(chunks * queries, behind, ahead, is_unlimited=is_unlimited)

    def _whole_reach(self) -> _Reach | None:
        """If the model takes only so many frames, as when its mask is a table: the whole mask."""
        time = self.flow.time
        if (maximum := time.lengths().maximum) is None:
            return None
        lengths = (line.length for line in (self.queries, self.keys))
        queries, keys = (int(dims.evaluate(n, {time.symbol: maximum})) for n in lengths)
        return _Reach(queries, keys, keys, keys) if max(queries, keys) <= _WIDEST_BAND else None

    def _survey(self, reach: _Reach) -> Iterator[Array]:
        """For each query: the lowest and highest key that any head sees, and the first all do."""
        step = min(max(_BLOCK // (reach.behind + reach.ahead), 1), math.isqrt(_BLOCK))
        for start in range(0, reach.queries, step):
            diagonal = self._diagonal(np.arange(start, min(start + step, reach.queries)))
            low = max(int(diagonal[0]) - reach.behind, 0)
            high = int(min(int(diagonal[-1]) + reach.ahead + 1, reach.keys))
            rows = Span(start, len(diagonal), opening=True)
            keys, shape = rows.between(low, high), (len(diagonal), high - low)
            seen, shown = np.ones((2, *shape), bool)
            for term in self.terms:
                track = self.flow.tracks[term.value]
                mask = track.read(*(rows, keys)[:: -1 if term.swapped else 1]).array
                assert mask is not None
                axes = list(track.lines)[:: -1 if term.swapped else 1]
                heads = np.moveaxis(mask, axes, (0, 1)).reshape(*shape, -1)
                seen &= ~term.hides.holds(heads).all(2)
                shown &= ~term.dimming.holds(heads).any(2)
            ends = low + seen.argmax(1), high - 1 - seen[:, ::-1].argmax(1)
            first = np.where(shown.any(1), low + shown.argmax(1), -1)
            yield np.stack([*np.where(seen.any(1), ends, diagonal), first])

    def _require_a_key(self, shown: Array, diagonal: Array) -> None:
        """A softmax of hidden scores alone would weigh every key of the whole input."""
        if (shown < 0).any():
            raise Refusal("has a mask that hides every key from some queries", _REMEDY)
        time, last = self.flow.time, self.queries.length - 1
        lacking = last * self.keys.frames // self.queries.frames + 1 - self.keys.length
        if (shown <= np.maximum(diagonal - time.largest(lacking), 0)).all():
            return
        if (shown > diagonal).any() or not time.assumptions.add(-lacking):
            raise Refusal("has a mask that leaves the last queries no key", "Let each see itself")
