"""Two convolutions with nothing between them, as EEG models have over time and then electrodes.

These make more weights or change the history of a stream, so they are for native code only.
"""

import math

import numpy as np

from loopwise.graph import Array, Node, Value
from loopwise.graph.types import FLOAT32
from loopwise.rewrite.patterns import Term, like, op
from loopwise.rewrite.rule import rule
from loopwise.rewrite.rules.facts import editable
from loopwise.rewrite.rules.linear import may_cancel

_MOST_WORK = 2 / 3  # Of the multiply-adds before. A smaller gain is not worth a new rounding.
_SAFE_RANGE = 2.0**40  # Products of weights within it stay far from overflow and from zero.


def _is_plain(node: Node, *names: str) -> bool:
    return all(n == (name != "pads") for name in names for n in node.get(name) or ())


def _parameters(first: Node, second: Node) -> tuple[Array, Array, Array] | None:
    """Both filters, and the bias of the pair, if `second` reads each result of `first` as it is."""
    if first.context.as_of == 1:  # Such a pickle's stream keeps the history of each.
        return None
    arrays = [editable(x, node) for node in (first, second) for x in node.inputs[1:] if x]
    if any(x is None or x.dtype != FLOAT32 or not x.size for x in arrays):
        return None
    if not _is_plain(first, "strides", "dilations") or not _is_plain(second, "pads", "dilations"):
        return None
    if {first.get("auto_pad"), second.get("auto_pad")} - {"NOTSET", "VALID"}:
        return None
    (inner, early), (outer, late) = map(_weights_and_bias, (first, second))
    sizes = np.concatenate([abs(x[x != 0]) for x in (inner, outer)])
    if not ((sizes > 1 / _SAFE_RANGE) & (sizes < _SAFE_RANGE)).all() or first.get("group") != 1:
        return None
    by_group = outer.reshape(second.get("group"), -1, outer.shape[1], outer[0, 0].size)
    terms = by_group * early.reshape(len(by_group), 1, -1, 1)
    if may_cancel(abs(terms).sum((2, 3)).astype(FLOAT32)):
        return None
    return inner, outer, (terms.sum((2, 3)).ravel() + late).astype(FLOAT32)


def _weights_and_bias(node: Node) -> tuple[Array, Array]:
    weights, bias = np.asarray(node.input(1).array, float), node.optional(2)
    return weights, np.asarray(bias.array, float) if bias else np.zeros(len(weights))


def _work_of(*nodes: Node) -> int:
    """Open sizes count as 1. They are about the same in each node."""
    return sum(_size(node.outputs[0]) * math.prod(_sizes(node.input(1))[1:]) for node in nodes)


def _sizes(value: Value) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in value.shape or ()]


def _size(value: Value) -> int:
    return math.prod(_sizes(value))


@rule(op.Conv(op.Conv("x", ..., bind="first"), ...), native=True)
def merge_convolutions(node: Node, first: Node, x: Value) -> Term | None:
    """One filter does the work of both, if that takes fewer multiply-adds."""
    early, late = (_sizes(each.input(1)) for each in (first, node))
    if node.get("group") != 1 or not node.outputs[0].shape or len(early) != len(late):
        return None
    taps = [a + b - 1 for a, b in zip(early[2:], late[2:], strict=True)]
    if _size(node.outputs[0]) * early[1] * math.prod(taps) > _MOST_WORK * _work_of(first, node):
        return None
    if (parameters := _parameters(first, node)) is None:
        return None
    inner, outer, bias = parameters
    merged = np.zeros((late[0], early[1], *taps))
    for at in np.ndindex(outer.shape[2:]):
        place = (slice(start, start + size) for start, size in zip(at, early[2:], strict=True))
        merged[:, :, *place] += np.tensordot(outer[:, :, *at], inner, 1)
    weights = merged.astype(FLOAT32)
    return like(first, x, weights, bias, kernel_shape=None, strides=node.get("strides"))


@rule(op.Conv(op.Conv("x", ..., bind="first"), ...), native=True)
def swap_convolutions(node: Node, first: Node, x: Value) -> Term | None:
    """A bank of filters runs after the depthwise one that shrinks another axis, not before it."""
    early, late = (_sizes(each.input(1)) for each in (first, node))
    if len(early) != len(late) or not node.outputs[0].shape or early[1:2] != [1]:
        return None
    pads = first.get("pads") or (0,) * 2 * len(early[2:])
    axes = zip(early[2:], late[2:], pads, pads[len(pads) // 2 :], strict=False)
    are_apart = all(b == 1 or (a, before, after) == (1, 0, 0) for a, b, before, after in axes)
    if node.get("group") != early[0] or not are_apart or not _is_plain(node, "strides"):
        return None
    work = _size(node.outputs[0]) * (math.prod(early[2:]) + math.prod(late[2:]))
    if work > _MOST_WORK * _work_of(first, node) or not (parameters := _parameters(first, node)):
        return None
    inner, outer, bias = parameters
    bank = np.repeat(inner, late[0] // early[0], 0).astype(FLOAT32)
    return like(first, op.Conv(x, outer.astype(FLOAT32)), bank, bias, group=late[0])
