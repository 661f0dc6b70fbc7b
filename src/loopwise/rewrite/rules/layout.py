"""Chains of reshapes and transposes, and their way through elementwise operators."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwise.graph import Array, Node, Shape, Value, dims
from loopwise.ops.operands import int_list
from loopwise.rewrite.patterns import Replacement, Term, like, op
from loopwise.rewrite.rule import Outcome, rule
from loopwise.rewrite.rules.facts import (
    ELEMENTWISE,
    MAY_RESHAPE,
    RESHAPES,
    constant_target,
    editable,
    integers,
    is_reshape,
    permutation,
    producer,
    reshape_source,
    reshaped,
    sole_producer,
    without_ones,
)

_LONGEST_CHAIN = 4
_LARGEST_TREE = 12


@rule(op.Transpose, native=True)
def merge_transposes(node: Node) -> Outcome:
    """Two permutations in a row are one permutation, or none at all."""
    inner = producer(node.input(0), op.Transpose)
    first, second = inner and permutation(inner), permutation(node)
    if not inner or not first or not second or len(first) != len(second):
        return None
    return _transposed(inner.input(0), tuple(first[axis] for axis in second))


def _transposed(x: Replacement, perm: tuple[int, ...]) -> Replacement:
    return x if perm == tuple(range(len(perm))) else op.Transpose(x, perm=perm)


@rule(op.Reshape("x", "target", allowzero="literal"))
def fix_reshape_target(node: Node, x: Value, target: Value, literal: int | None) -> Term | None:
    """A computed shape becomes a constant, with 0 for a size that stays and -1 for the rest."""
    after = node.outputs[0].shape
    if target.known is None or x.shape is None or after is None:
        return None
    wanted = target.known.reshape(-1).tolist()
    entries = dims.static(
        0 if not isinstance(dim, int) and x.shape[axis : axis + 1] == (dim,) else dim
        for axis, dim in enumerate(wanted)
    )
    fixed = constant_target(x.shape, after) if entries is None else entries
    return None if fixed is None or (literal and 0 in wanted) else op.Reshape(x, integers(fixed))


@rule(MAY_RESHAPE, native=True)
def merge_reshapes(node: Node) -> Outcome:
    """Of two steps that keep the order of elements, only the last shape matters."""
    x = reshape_source(node.input(0))
    if x is None or not is_reshape(node):
        return None
    merged: Outcome = reshaped(x, x.shape, node.outputs[0].shape, node.context.opset)
    if merged is not None or node.op_type != "Reshape":
        return merged
    # A 0 would copy a size from the shape in between.
    target = node.input(1).content
    is_plain = target is not None and all(d == -1 or dims.at_most(1, d) for d in target.tolist())
    return like(node, x, node.input(1)) if is_plain or node.get("allowzero") else None


@rule(RESHAPES | op.Transpose)
def merge_axis_moves(node: Node) -> Outcome:
    """Transposes, and reshapes that only add or drop axes of 1, need one of each at most."""
    after, step = node.outputs[0].shape, node
    if after is None:
        return None
    order = list(range(len(without_ones(after))))  # Where each axis that is not 1 comes from.
    for length in range(1, _LONGEST_CHAIN + 1):
        x = step.input(0)
        if x.shape is None:
            return None
        wide = [axis for axis, size in enumerate(x.shape) if size != 1]
        if step.op_type == "Transpose":
            moved = [wide.index(axis) for axis in permutation(step) or () if axis in wide]
            order = [moved[position] for position in order]
        elif without_ones(x.shape) != without_ones(step.outputs[0].shape or ()):
            return None
        if len(wide) != len(order):
            return None
        axes = [wide[position] for position in order]
        ones = [axis for axis, size in enumerate(x.shape) if size == 1]
        if length > 1 and len(x.shape) == len(after):
            return _transposed(x, tuple((ones if size == 1 else axes).pop(0) for size in after))
        if length > 2:
            perm = tuple(axis if size == 1 else axes.pop(0) for axis, size in enumerate(x.shape))
            between = tuple(x.shape[axis] for axis in perm)
            result: Outcome = reshaped(_transposed(x, perm), between, after, node.context.opset)
            return result
        earlier = sole_producer(x, RESHAPES | op.Transpose)
        if earlier is None:
            return None
        step = earlier
    return None


class _Tree:
    """Elementwise nodes of one rank that only feed `root`, and the tensors that enter them."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.shape = root.outputs[0].shape
        self.nodes = [root]
        self.leaves: list[Value] = []
        for node in self.nodes:
            for value in node.inputs:
                inner = sole_producer(value, ELEMENTWISE)
                if inner and inner.outputs[0].rank == root.outputs[0].rank:
                    self.nodes += [inner] if len(self.nodes) < _LARGEST_TREE else []
                    self.leaves += [] if inner in self.nodes else inner.outputs
                elif value and not value.weights and value.shape != ():
                    self.leaves.append(value)

    def rebuilt(self, leaves: dict[Value, Any], move: Callable[[Array], Array | None]) -> Any:
        """The tree on other leaves, with `move` applied to its constants. None if one resists."""
        for node in reversed(self.nodes):
            operands = []
            for value in node.inputs:
                operand = leaves.get(value, value) if value else None
                if value and value.weights and value.shape:
                    array = editable(value, node)
                    if array is None or (operand := move(array)) is None:
                        return None
                operands.append(operand)
            leaves[node.outputs[0]] = like(node, *operands)
        return leaves[self.root.outputs[0]]

    def transposed(self, leaves: dict[Value, Any], perm: tuple[int, ...]) -> Any:
        def move(array: Array) -> Array:
            padded = array.reshape((1,) * (len(perm) - array.ndim) + array.shape)
            return array if array.size == 1 else padded.transpose(perm)

        return self.rebuilt(leaves, move)

    def in_shape(self, leaves: dict[Value, Any], shape: Shape) -> Any:
        def move(array: Array) -> Array | None:
            sizes = array.shape[
                next((a for a, n in enumerate(array.shape) if n != 1), array.ndim) :
            ]
            count = len(sizes)
            if not sizes or (self.shape and shape[-count:] == self.shape[-count:]):
                return array.reshape(sizes)
            whole = dims.static(shape)
            return array.reshape(whole) if whole and math.prod(whole) == array.size else None

        return self.rebuilt(leaves, move)

    def transposes(self) -> list[Node] | None:
        """The node behind each leaf, if all are transposes of full rank that nothing else reads."""
        found = [sole_producer(leaf, op.Transpose) for leaf in self.leaves]
        rank = len(self.shape or ())
        nodes = [node for node in found if node and node.input(0).rank == rank]
        return nodes if self.shape and nodes and len(nodes) == len(found) else None

    def unsqueezes(self) -> list[Node] | None:
        """The node behind each leaf, if all add the same axes. Their sizes need only broadcast."""
        found = [sole_producer(leaf, op.Unsqueeze) for leaf in self.leaves]
        nodes = [node for node in found if node and node.outputs[0].rank == len(self.shape or ())]
        if len(nodes) != len(found):
            return None
        return nodes if len({int_list(node, "axes", 1) for node in nodes}) == 1 else None

    def reshape_sources(self) -> list[Value] | None:
        found = [
            reshape_source(leaf, sole=True) for leaf in self.leaves if leaf.shape == self.shape
        ]
        sources = [value for value in found if value and value.shape is not None]
        return sources if sources and len(sources) == len(self.leaves) else None


@rule(MAY_RESHAPE)
def lift_layout(node: Node) -> Outcome:
    """A transpose or reshape moves up through elementwise nodes, to merge with those above."""
    root, after = sole_producer(node.input(0), ELEMENTWISE), node.outputs[0].shape
    if root is None or root.outputs[0].shape is None or after is None:
        return None
    tree = _Tree(root)
    result: Outcome = None
    if node.op_type == "Transpose" and (inner := tree.transposes()):
        perm = permutation(node) or ()
        moved = {
            each.outputs[0]: _transposed(each.input(0), tuple(first[axis] for axis in perm))
            for each in inner
            if (first := permutation(each))
        }
        result = tree.transposed(moved, perm)
    elif is_reshape(node) and (sources := tree.reshape_sources()):
        merged = [reshaped(x, x.shape, after, node.context.opset) for x in sources]
        if all(item is not None for item in merged):
            result = tree.in_shape(dict(zip(tree.leaves, merged, strict=True)), after)
    return result


@rule(ELEMENTWISE)
def sink_layout(node: Node) -> Outcome:
    """Operands that are all transposed or reshaped alike are combined first, and moved once."""
    after = node.outputs[0].shape
    if after is None or sum(1 for v in node.inputs if v and v.producer and not v.weights) < 2:
        return None
    tree = _Tree(node)
    if len(tree.leaves) < 2:
        return None
    inner = tree.transposes()
    if inner and len({permutation(each) for each in inner}) == 1:
        perm = permutation(inner[0]) or ()
        leaves = {each.outputs[0]: each.input(0) for each in inner}
        combined = tree.transposed(leaves, tuple(np.argsort(perm).tolist()))
        return combined and op.Transpose(combined, perm=perm)
    sources = tree.reshape_sources()
    if sources and len({x.shape for x in sources}) == 1:
        before = sources[0].shape or ()
        combined = tree.in_shape(dict(zip(tree.leaves, sources, strict=True)), before)
        result: Outcome = combined and reshaped(combined, before, after, node.context.opset)
        return result
    if inner := tree.unsqueezes():
        leaves = {each.outputs[0]: each.input(0) for each in inner}
        combined = tree.rebuilt(
            leaves, lambda array: array.reshape(()) if array.size == 1 else None
        )
        return combined and like(inner[0], combined, *inner[0].inputs[1:])
    return None


@rule(MAY_RESHAPE)
def reshape_gather_indices(node: Node) -> Term | None:
    """To reshape the axes that Gather's indices gave, reshape the indices."""
    gather, after = sole_producer(node.input(0), op.Gather), node.outputs[0].shape
    if gather is None or after is None or not is_reshape(node):
        return None
    x, indices = gather.input(0), editable(gather.input(1), gather)
    if x.shape is None or indices is None:
        return None
    axis = gather.get("axis") % len(x.shape)
    end = len(after) - (len(x.shape) - axis - 1)
    middle = dims.static(after[axis:end])
    if end < axis or after[:axis] + after[end:] != x.shape[:axis] + x.shape[axis + 1 :]:
        return None
    if middle is None or math.prod(middle) != indices.size:
        return None
    return like(gather, x, indices.reshape(middle))


@rule(op.Concat)
def concat_before_reshape(node: Node) -> Outcome:
    """Parts that are all reshaped alike are joined first, and reshaped once."""
    after, parts = node.outputs[0].shape, []
    for value in node.inputs:
        part = reshape_source(value, sole=True)
        if part is None or part.shape is None or after is None:
            return None
        parts.append(part)
    before = parts[0].shape
    if not after or not before or any(part.shape != before for part in parts):
        return None
    # Both joins append blocks within the same number of rows.
    rows = dims.product(after[: node.get("axis")])
    for axis, size in enumerate(before):
        if dims.product(before[:axis]) == rows:
            joined = (*before[:axis], size * len(parts), *before[axis + 1 :])
            result: Outcome = reshaped(
                like(node, *parts, axis=axis), joined, after, node.context.opset
            )
            return result
    return None
