"""Computes each symbolic shape afresh, from the earliest tensor that has its dimensions.

Cast(Reshape(Concat([0], Unsqueeze(Sub(Gather(Shape(late), 2), 1))), [-1]))
    =>    Concat([0], Add(Shape(early, start=2, end=3), [-1]))
"""

from collections.abc import Hashable
from contextlib import suppress
from itertools import groupby

import numpy as np

from loopwise.errors import EditError
from loopwise.graph import Dim, Editor, Graph, Node, Value, dims
from loopwise.graph.types import INT64
from loopwise.rewrite.dead_code import is_preserved, remove_unread
from loopwise.rewrite.patterns import Term, op
from loopwise.rewrite.replacement import TermEmitter

_MOST_TERMS = 8


class _NoSource(Exception):
    """No tensor so far has the dimension, and it cannot be computed from those that do."""


def rebuild_shape_arithmetic(graph: Graph) -> bool:
    """Keeps the new arithmetic only if the graph is then smaller. Returns whether it is."""
    if not any(map(_is_arithmetic, graph.members)):
        return False
    editor = Editor(graph)
    before = len(graph.members)
    with suppress(EditError), editor.transaction():
        _Rebuilder(editor).run()
        if len(graph.members) >= before:
            raise EditError("The new shape arithmetic is no shorter.")
    return len(graph.members) < before


def _is_arithmetic(node: Node) -> bool:
    if len(node.outputs) != 1:
        return False
    known = node.outputs[0].known
    return known is not None and known.ndim <= 1 and node.outputs[0].dtype == INT64


class _Rebuilder:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.opset = editor.graph.context.opset
        self.sources: dict[Dim, tuple[Value, int]] = {}
        self.shapes: dict[tuple[Dim, ...], Value] = {}
        self.built: dict[Hashable, Value] = {}
        self.added: list[Node] = []
        self.anchor = editor.graph.sink

    def run(self) -> None:
        graph = self.editor.graph
        for value in graph.inputs + [value for value in graph.captures if value.uses]:
            self._offer(value)
        replaced = []
        for node in graph.nodes():
            if not _is_arithmetic(node):
                for value in node.outputs:
                    self._offer(value)
            elif not is_preserved(node) and not all(map(_is_arithmetic, node.successors())):
                self.anchor = node
                with suppress(_NoSource):
                    self.editor.replace(node.outputs[0], self._tensor(node.outputs[0]))
                    replaced.append(node)
        remove_unread(self.editor, replaced + self.added)

    def _offer(self, value: Value) -> None:
        if value.shape and (value.uses or not value.producer):
            self.shapes.setdefault(value.shape, value)
            for axis, dim in enumerate(value.shape):
                if not isinstance(dim, int):
                    self.sources.setdefault(dim, (value, axis))

    def _emit(self, key: Hashable, term: Term) -> Value:
        if key not in self.built:
            emit = TermEmitter(self.anchor)
            self.built[key] = emit.build(term, depth=1)
            emit.commit(self.editor)
            self.added += emit.added
        return self.built[key]

    def _shape(self, value: Value) -> Value:
        return self._emit(value.shape, op.Shape(value))

    def _tensor(self, value: Value) -> Value:
        assert value.known is not None
        items = tuple(value.known.flat)
        if len(items) == 1:
            return self._number(items[0], value.known.ndim)
        if items in self.shapes:
            return self._shape(self.shapes[items])
        parts: list[object] = []
        for is_fixed, group in groupby(items, lambda dim: not isinstance(dim, dims.Expr)):
            run = list(group)
            parts += [np.array(run, INT64)] if is_fixed else [self._number(d, 1) for d in run]
        return self._emit(items, op.Concat(*parts, axis=0))

    def _number(self, dim: Dim, rank: int) -> Value:
        if not isinstance(dim, dims.Expr):
            return Value.constant(np.full((1,) * rank, dim, INT64))
        key = ("number", dim, rank)
        return self.built[key] if key in self.built else self._emit(key, self._formula(dim, rank))

    def _formula(self, dim: dims.Expr, rank: int) -> Term:
        def of(*operands: Dim) -> list[Value]:
            return [self._number(operand, rank) for operand in operands]

        if dim in self.sources:
            value, axis = self.sources[dim]
            if rank and self.opset >= 15:
                return op.Shape(value, start=axis, end=axis + 1)
            return op.Gather(self._shape(value), *of(axis))
        if isinstance(dim, dims.Binary) and dim.kind != "//" and self.opset >= 13:
            return op(dim.kind.title())(*of(dim.left, dim.right))
        # Div truncates, which is the floor only where nothing is negative.
        if isinstance(dim, dims.Binary) and dim.kind == "//":
            if dims.at_most(0, dim.left) and dims.at_most(1, dim.right):
                return op.Div(*of(dim.left, dim.right))
            raise _NoSource
        numbers = (dim.constant, *dim.terms.values())
        if isinstance(dim, dims.Atom) or len(numbers) > _MOST_TERMS:
            raise _NoSource
        monomial, factor = next(iter(dim.terms.items()))
        if max(map(abs, numbers)) >> 62 or len(monomial) > _MOST_TERMS:
            raise _NoSource
        if dim.constant:
            return op.Add(*of(dim - dim.constant, dim.constant))
        first = dims.product(monomial)
        if len(dim.terms) > 1:
            return op.Add(*of(first * factor, dim - first * factor))
        if factor != 1:
            return op.Mul(*of(first, factor))
        return op.Mul(*of(monomial[0], dims.product(monomial[1:])))
