"""Proves what a value that is computed from positions does at all of them, however far out."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import TypeAlias

import numpy as np

from loopwise.graph import Array, DType, Node, Value
from loopwise.ops import definition
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.generators import ConstantOfShape
from loopwise.ops.labels import axis_labels, mixing
from loopwise.ops.reshaping import Reshaping
from loopwise.ops.slicing import Slice
from loopwise.streaming import enclosures as e
from loopwise.streaming.enclosures import Enclosure
from loopwise.streaming.flow import Flow
from loopwise.streaming.framewise import Operands

Places: TypeAlias = tuple[Enclosure, ...]  # The positions along each time axis of a value.

LONGEST_SURVEY = 1 << 17  # The frames within which a value must have repeated.
_UNKNOWN = e.between(-math.inf, math.inf, 0)
_ZERO = e.exactly(0)
_SELECTING = {"Expand", "Tile", "Transpose", "Concat", "Split", "Gather", "ReduceMin", "ReduceMax"}
_EXACT = {"Floor", "Ceil", "Cast", "Abs", "Neg", "Sign"}  # These may take a quotient unrounded.
_FORMULAS: Mapping[str, Callable[..., Enclosure]] = {
    **dict.fromkeys(("Add", "Sum"), e.add),
    "Sub": e.subtract,
    "Mul": e.multiply,
    "Neg": e.negate,
    "Abs": lambda x: e.larger(x, e.negate(x)),
    "Relu": lambda x: e.larger(x, _ZERO),
    **dict.fromkeys(("Max", "Or"), lambda *xs: reduce(e.larger, xs)),
    **dict.fromkeys(("Min", "And"), lambda *xs: reduce(e.smaller, xs)),
    "Not": e.invert,
    "Xor": lambda a, b: e.invert(e.equal(a, b)),
    "Equal": e.equal,
    "Less": e.less,
    "Greater": lambda a, b: e.less(b, a),
    "LessOrEqual": lambda a, b: e.invert(e.less(b, a)),
    "GreaterOrEqual": lambda a, b: e.invert(e.less(a, b)),
    "Sign": lambda x: e.subtract(e.less(_ZERO, x), e.less(x, _ZERO)),
    "Where": e.choose,
    "Floor": e.floor,
    "Ceil": e.ceiling,
    **dict.fromkeys(("Sin", "Cos", "Tanh"), lambda x: e.between(-1, 1, e.anything(x).period)),
}


def first_cycle(period_from: Callable[[int], int], first: int, frames: int) -> int | None:
    """A number of chunks after which all further ones repeat earlier ones, if one is proved."""
    while first * frames <= LONGEST_SURVEY:
        if period := period_from(first):
            return first + period if period == 1 or period * frames <= LONGEST_SURVEY else None
        first = 2 * first + 1
    return None


class Prover:
    """Encloses functions of positions. It recurses along tracks, whose depth `Flow` bounds."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self._found: dict[Hashable, Enclosure] = {}

    def enclose(self, value: Value, places: Places) -> Enclosure:
        """Holds all elements of `value` whose time axes are at `places`."""
        if (value, places) not in self._found:
            track, node = self.flow.tracks.get(value), value.producer
            if track is None:
                found = _of_array(self.flow.emit.copies.get(value, value).array)
            elif node is None or any(line.delay is not None for line in track.lines.values()):
                found = _UNKNOWN
            else:
                found = self._result(node, value, dict(zip(track.lines, places, strict=True)))
            self._found[value, places] = _stored_as(found, value.dtype)
        return self._found[value, places]

    def _result(self, node: Node, value: Value, at: dict[int, Enclosure]) -> Enclosure:
        op, places = definition(node), tuple(at.values())
        if node.op_type == "Range":
            start, step = (self.enclose(node.input(slot), ()) for slot in (0, 2))
            return _rounded(e.add(e.multiply(places[0], step), start))
        if isinstance(op, ConstantOfShape):
            return _of_array(op.fill(node))
        source = self.flow.tracks.get(node.input(0))
        if isinstance(op, Slice):
            if source is None:  # A table, whose frames may differ in any way.
                table = self.enclose(node.input(0), ())
                return table if table.is_constant else table._replace(period=0)
            if len(source.lines) < len(at):
                return _UNKNOWN
            for axis, first, _, stride in op.spans(node):
                if axis in at:
                    offset = e.exactly(self.flow.time.at_example(first))
                    at[axis] = e.add(e.multiply(at[axis], e.exactly(stride)), offset)
            return self.enclose(node.input(0), tuple(at.values()))
        if source and isinstance(op, Reshaping):
            lines = zip(source.lines.values(), self.flow.tracks[value].lines.values(), strict=True)
            ratios = (Fraction(old.frames, new.frames) for old, new in lines)
            return self.enclose(node.input(0), tuple(map(_regrouped, places, ratios)))
        # Trilu works on its last axes by their positions alone, and those are known here.
        labels = mixing(node, []) if node.op_type == "Trilu" else axis_labels(node)
        operands = Operands(self.flow, node, labels) if labels and node.op_type != "Pad" else None
        if operands is None or operands.mixed():
            return _UNKNOWN
        labelled = {operands.labels.results[0][axis]: place for axis, place in at.items()}

        def operand(slot: int) -> Enclosure:
            axes = operands.tracks[slot].lines if slot in operands.tracks else ()
            own = tuple(labelled[operands.label(slot, axis)] for axis in axes)
            return self.enclose(node.input(slot), own)

        given = [operand(slot) if each else None for slot, each in enumerate(node.inputs)]
        return _triangle(node, at, given) if node.op_type == "Trilu" else _apply(node, given)


def _regrouped(place: Enclosure, ratio: Fraction) -> Enclosure:
    """The frames that a frame is made of, if `ratio` of them go into each."""
    if ratio == 1:
        return place
    first = e.floor(e.multiply(place, e.between(ratio, ratio)))
    return e.add(first, e.between(0, math.ceil(ratio) - (ratio.numerator == 1), is_whole=True))


def _triangle(node: Node, at: dict[int, Enclosure], given: Sequence[Enclosure | None]) -> Enclosure:
    x, offset = (each or _ZERO for each in (*given, None)[:2])
    if max(at) < (node.outputs[0].rank or 0) - 2:
        return e.either(x, _ZERO)
    rows, columns = at.values()
    above = e.subtract(columns, rows)
    return e.choose(e.less(above, offset) if node.get("upper") else e.less(offset, above), _ZERO, x)


def _apply(node: Node, operands: Sequence[Enclosure | None]) -> Enclosure:
    kind, op, dtype = node.op_type, definition(node), node.outputs[0].dtype
    given = [each for each in operands if each]
    if kind in _SELECTING:
        chosen = e.either(*given) if kind == "Concat" else given[0]
        if kind != "Gather" or chosen.is_constant:
            return chosen
        return e.choose(e.anything(given[1]), chosen, chosen)
    if not isinstance(op, Elementwise) or dtype is None:
        return e.anything(*given)
    if all(each.is_constant for each in given):
        pairs = zip(node.inputs, operands, strict=True)
        with np.errstate(all="ignore"):
            numbers = [v and x and np.array(_number(x), v.dtype) for v, x in pairs]
            return _of_array(op.evaluate(node, *numbers))
    if kind not in _EXACT:
        given = [*map(_rounded, given)]
    if kind == "Cast":
        if dtype.kind == "b":
            return e.invert(e.equal(given[0], _ZERO))
        return given[0] if dtype.kind == "f" else e.truncate(given[0])
    if kind == "Div":
        return e.divide(*given) if dtype.kind == "f" else e.truncate(e.divide(*given))
    if kind == "Mod":
        return e.remainder(*given, keeps_sign=bool(node.get("fmod")))
    if kind == "Clip":
        x, (low, high) = given[0], (*operands[1:], None, None)[:2]
        x = e.larger(x, low) if low else x
        return e.smaller(x, high) if high else x
    found = _FORMULAS.get(kind, e.anything)(*given)
    return found if kind == "Mul" or kind in _EXACT else _rounded(found)


def _number(x: Enclosure) -> float:
    return int(x.least) if x.is_whole and math.isfinite(x.least) else float(x.least)


def _rounded(x: Enclosure) -> Enclosure:
    """Floats that grow are rounded more and more coarsely, so they do not repeat."""
    return x if x.is_whole else e.flat(x)


def _of_array(array: Array | list[Array] | None) -> Enclosure:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or not array.size:
        return _UNKNOWN
    is_whole = array.dtype.kind != "f" or bool((np.floor(array) == array).all())
    return e.between(array.min().item(), array.max().item(), 1, is_whole)


def _stored_as(x: Enclosure, dtype: DType | None) -> Enclosure:
    """Positions are taken to fit 32 bits and a sign, but nothing narrower."""
    if dtype is None or dtype.kind not in "biuf":
        return e.anything(x)
    if dtype.kind == "f":
        limit = 1 << np.finfo(dtype).nmant
        if dtype.itemsize >= 4 or x.is_constant or -limit <= x.least <= x.most <= limit:
            return x
        # Half precision is coarse, and overflows.
        near = (np.array(float(end)).clip(-1e30, 1e30) for end in (x.least, x.most))
        with np.errstate(over="ignore"):
            least, most = (end.astype(dtype).item() for end in near)
        return e.between(least, most, e.anything(x).period)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if (low <= x.least and x.most <= high) or (dtype.kind == "i" and dtype.itemsize >= 4):
        return x._replace(is_whole=True)
    return e.between(low, high, e.anything(x).period, True)
