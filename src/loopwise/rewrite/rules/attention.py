"""Rules by which attention reads its keys and values once, and as they are stored.

    MatMul(q, Transpose(repeat_heads(k)) * s)    =>    MatMul(in_groups(q * s), Transpose(k))

The queries become [batch, group, head of the group, token, channel], and a group's keys broadcast
against its heads. These rules are for native code only: they add nodes, and other runtimes fuse
attention by its usual spelling.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from loopwise.graph import Dim, Node, Shape, Value, dims
from loopwise.graph.types import FLOAT32, FLOAT64
from loopwise.ops.normalization import Softmax
from loopwise.ops.operands import shape_of
from loopwise.rewrite.patterns import Operator, Replacement, Term, like, op
from loopwise.rewrite.rule import Outcome, rule
from loopwise.rewrite.rules.facts import (
    ELEMENTWISE,
    RESHAPES,
    permutation,
    producer,
    regrouped,
    reshape_source,
    scalar,
)

_LAYOUT = RESHAPES | op.Transpose
_REPEATING = op.Expand | op.Tile | op.Gather | op.Concat
_SCALING = op.Mul | op.Div
_LONGEST_CHAIN = 12
_LEAST_SCALE = 2.0**-16  # From here to 1, a factor takes no query out of the range of its type.


def _data(node: Node) -> Value | None:
    """The one tensor whose elements `node` moves or maps, if its other operands hold no data."""
    if node.op_type == "Concat":
        return node.input(0) if len(set(node.inputs)) == 1 else None
    if node.op_type not in _SCALING.op_types:
        return node.input(0)
    for slot in (0, 1) if node.op_type == "Mul" else (0,):
        x = node.input(slot)
        if scalar(node.input(1 - slot)) is not None and x.shape == node.outputs[0].shape:
            return x
    return None


def _chain(value: Value, operator: Operator) -> Iterator[tuple[Node, Value]]:
    """The nodes of that kind that lead to `value`, last first, each with its data."""
    for _ in range(_LONGEST_CHAIN):
        node = producer(value, operator)
        x = _data(node) if node else None
        if node is None or x is None or x.shape is None or value.shape is None:
            return
        yield node, x
        value = x


def _replayed(steps: Sequence[tuple[Node, Value]], data: Replacement) -> Replacement:
    """The steps of a chain on other data."""
    for node, x in reversed(steps):
        data = like(node, *(data if each is x else each for each in node.inputs))
    return data


def _is_scores(value: Value) -> bool:
    """Whether `value` goes on to a Softmax, through little but masks and scales."""
    reached = {value}
    for _ in range(_LONGEST_CHAIN):
        results = [node.outputs[0] for each in reached for node, _ in each.uses if node.outputs]
        if any(producer(each, op.Softmax) for each in results):
            return True
        reached = {each for each in results if producer(each, ELEMENTWISE | _LAYOUT)}
    return False


@rule(op.MatMul)
def scale_queries(node: Node) -> Term | None:
    """A factor on the keys goes to the queries, which are few where the keys are a cache."""
    queries, keys = node.input(0), node.input(1)
    steps = list(_chain(keys, _LAYOUT | _REPEATING | _SCALING | op.Slice))
    at = next((at for at, (n, _) in enumerate(steps) if n.op_type in _SCALING.op_types), None)
    if at is None or keys.dtype not in (FLOAT32, FLOAT64) or not _is_scores(node.outputs[0]):
        return None
    scaling, x = steps[at]
    number = scalar(scaling.input(int(scaling.input(0) is x)))
    factor = number if scaling.op_type == "Mul" or not number else 1 / number
    if not _LEAST_SCALE <= abs(factor) <= 1:
        return None
    scaled = op(scaling.op_type)(queries, np.array(number, keys.dtype))
    return like(node, scaled, _replayed(steps[:at], x))


class _SourceAxis(NamedTuple):
    """A factor of a later axis: one from before the reshapes, or None for the repetition."""

    axis: int | None
    size: Dim


def _repetition(node: Node, x: Value) -> list[_SourceAxis] | None:
    """The factors of the result in row-major order, if `node` repeats `x` along just one axis."""
    after = shape_of(node.outputs[0])
    added = len(after) - len(shape_of(x))
    if added < 0 or (added and node.op_type != "Expand"):
        return None
    before = (1,) * added + shape_of(x)
    grown = [at for at, size in enumerate(before) if size != after[at]]
    grown = [at for at in grown if isinstance(before[at], int) or isinstance(after[at], int)]
    sizes = dims.static((before[grown[0]], after[grown[0]])) if len(grown) == 1 else None
    if sizes is None or not 0 < sizes[0] < sizes[1] or sizes[1] % sizes[0]:
        return None
    at, times, is_inner = grown[0], sizes[1] // sizes[0], False
    if not all(a == at or node.context.equal(n, after[a]) for a, n in enumerate(before)):
        return None
    if node.op_type == "Gather":
        indices, each = node.input(1).array, np.arange(sizes[0])
        if indices is None:
            return None
        is_inner = np.array_equal(indices, each.repeat(times))
        if not is_inner and not np.array_equal(indices, np.tile(each, times)):
            return None
    factors = [_SourceAxis(a - added, before[a] if a == at else n) for a, n in enumerate(after)]
    factors.insert(at + is_inner, _SourceAxis(None, times))
    return [factor for factor in factors if factor.size != 1]


def _by_axis(factors: Sequence[_SourceAxis], shape: Shape) -> list[list[_SourceAxis]] | None:
    """The factors of each axis of `shape`. None if an axis ends within one."""
    rest, axes = list(factors), []
    for size in shape:
        own: list[_SourceAxis] = []
        while _size(own) != size:
            if not rest:
                return None
            own.append(rest.pop(0))
        axes.append(own)
    return None if rest else axes


def _size(factors: Sequence[_SourceAxis]) -> Dim:
    return dims.product(factor.size for factor in factors)


class _HeadSplit(NamedTuple):
    """An axis, counted back from the last, and the axes that it becomes."""

    axis: int
    sizes: Shape

    def shape(self, whole: Shape) -> Shape:
        if len(whole) < -self.axis:
            return whole
        sizes = (1,) * len(self.sizes) if whole[self.axis] == 1 else self.sizes
        return (*whole[: self.axis], *sizes, *whole[self.axis + 1 :])


def _unrepeated(keys: Value, opset: int) -> tuple[Replacement, _HeadSplit] | None:
    """`keys` with an axis of 1 for their repeated heads, and how that splits the axis of heads."""
    steps = list(_chain(keys, _LAYOUT | _REPEATING | _SCALING | op.Cast))
    later = list(takewhile(lambda step: step[0].op_type not in _REPEATING.op_types, steps))
    if len(later) == len(steps):
        return None
    repeat, x = steps[len(later)]
    factors = _repetition(repeat, x)
    for node, moved in reversed(later):
        if factors and node.op_type == "Transpose":
            if not (axes := _by_axis(factors, shape_of(moved))):
                return None
            factors = [factor for at in permutation(node) or () for factor in axes[at]]
    axes = _by_axis(factors, shape_of(keys)) if factors else None
    if not factors or not axes:
        return None
    repetition = next(factor for factor in factors if factor.axis is None)
    at = next(at for at, own in enumerate(axes) if repetition in own)
    if at >= len(axes) - 2:
        return None
    place = axes[at].index(repetition)
    outer, inner = ([_size(p)] if p else [] for p in (axes[at][:place], axes[at][place + 1 :]))

    order = (factor.axis for factor in factors if factor.axis is not None)
    perm = tuple(axis if size == 1 else next(order) for axis, size in enumerate(shape_of(x)))
    turned = x if list(perm) == sorted(perm) else op.Transpose(x, perm=perm)
    shape = (*shape_of(keys)[:at], *outer, 1, *inner, *shape_of(keys)[at + 1 :])
    single = regrouped(turned, tuple(shape_of(x)[axis] for axis in perm), shape, opset)
    maps = [step for step in later if step[0].op_type not in _LAYOUT.op_types]
    split = _HeadSplit(at - len(axes), (*outer, repetition.size, *inner))
    return single and (_replayed(maps, single), split)


class _InGroups:
    """Splits the heads of a product's first factor.

    If that factor comes from scores that are in groups already, its masks and its Softmax are
    moved into groups too. They can then still fuse with both products.
    """

    def __init__(self, whole: Shape, split: _HeadSplit, opset: int) -> None:
        self.whole, self.split, self.opset = whole, split, opset
        self.moved: dict[Value, Term] = {}
        self._found: dict[Value, Any] = {}

    def of(self, value: Value) -> Any:
        """`value` in groups, or None if no Reshape can spell that."""
        if value.shape is None:
            return None
        shape = self.split.shape(value.shape)
        return self._from_scores(value, 0) or regrouped(value, value.shape, shape, self.opset)

    def joined(self, old: Value, new: Replacement) -> Any:
        return regrouped(new, self.split.shape(shape_of(old)), shape_of(old), self.opset)

    def _from_scores(self, value: Value | None, depth: int) -> Any:
        if value is None or value.shape != self.whole or depth > _LONGEST_CHAIN:
            return None
        if value not in self._found:
            self._found[value] = self._scores(value) or self._move(value, depth)
        return self._found[value]

    def _scores(self, value: Value | None) -> Value | None:
        while value and not producer(value, op.MatMul):
            value = reshape_source(value)
        return value if value and value.shape == self.split.shape(self.whole) else None

    def _move(self, value: Value, depth: int) -> Term | None:
        node = producer(value, ELEMENTWISE | op.Softmax)
        if node is None or not any(self._from_scores(x, depth + 1) for x in node.inputs):
            return None
        changes = {}
        if node.op_type == "Softmax":
            first = Softmax.axes(node)[0]
            if first <= len(self.whole) + self.split.axis:
                return None
            changes["axis"] = first + len(self.split.sizes) - 1
        operands = [x and self.of(x) for x in node.inputs]
        if any(x and not new for x, new in zip(node.inputs, operands, strict=True)):
            return None
        self.moved[value] = like(node, *operands, **changes)
        return self.moved[value]


@rule(op.MatMul)
def broadcast_repeated_heads(node: Node) -> Outcome:
    """Keys and values that are repeated for each head of their group broadcast by themselves."""
    left, result, opset = node.input(0), node.outputs[0], node.context.opset
    found = _unrepeated(node.input(1), opset)
    if found is None or left.shape is None or result.shape is None:
        return None
    single, split = found
    if len(left.shape) < -split.axis or left.shape[split.axis] != dims.product(split.sizes):
        return None
    if len(split.sizes) == 1:
        return like(node, left, single)
    groups = _InGroups(left.shape, split, opset)
    if (rows := groups.of(left)) is None:
        return None
    inside = {node, *(value.producer for value in groups.moved)}
    changed = {old: new for old, new in groups.moved.items() if {n for n, _ in old.uses} - inside}
    changed[result] = like(node, rows, single)
    outcome = {old: groups.joined(old, new) for old, new in changed.items()}
    return outcome if all(outcome.values()) else None
