"""Turns terms into nodes. They are built and checked apart from the graph, then committed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwise.errors import EditError, ModelError
from loopwise.graph import Dim, Editor, Graph, Node, Symbol, Value, dims
from loopwise.ops import infer_node
from loopwise.ops.emitter import Emitter
from loopwise.rewrite.patterns import Replacement, Result, Term


class TermEmitter(Emitter):
    """Holds back new nodes, which are to stand where `anchor` does, until `commit`."""

    def __init__(self, anchor: Node) -> None:
        super().__init__(anchor.graph)
        self.anchor = anchor
        self._results: dict[Term, list[Value]] = {}

    def build(self, item: Any, depth: int = 0) -> Value:
        if isinstance(item, Value):
            return item
        if isinstance(item, np.ndarray | np.generic):
            return self.constant(item)
        term, slot = item if isinstance(item, Result) else (item, 0)
        if not isinstance(term, Term):
            raise TypeError(f"A replacement is made of values, terms and arrays, not of {item!r}.")
        if term not in self._results:
            inputs = [None if x is None else self.build(x, depth + 1) for x in term.operands]
            given = {k: tuple(v) if isinstance(v, list) else v for k, v in term.attributes.items()}
            name = term.bind or ("" if depth else self.anchor.name)
            self._results[term] = self.add(
                term.op_types[0], inputs, given, term.count, name, domain=term.domain
            )
            self.added[-1].rank = self.anchor.rank - depth
        return self._results[term][slot]

    def insert(self, node: Node) -> list[Value]:
        while node.inputs and node.inputs[-1] is None:
            node.inputs.pop()
        if not node.domain:
            _require_standard(node)
        try:
            infer_node(node)
        except ModelError as error:
            raise EditError(str(error)) from None
        self.added.append(node)
        return list(node.outputs)

    def commit(self, editor: Editor) -> None:
        for node in self.added:
            editor.insert(node, node.rank)


def substitute(editor: Editor, replacements: Mapping[Value, Replacement], anchor: Node) -> None:
    """Give the readers of each value its replacement, or raise `EditError`. Needs a transaction."""
    emit = TermEmitter(anchor)
    edits = [(old, emit.build(item), list(old.uses)) for old, item in replacements.items()]
    for old, new, _ in edits:
        if not _keeps_type(editor.graph, old, new):
            raise EditError(f"{old} cannot be replaced by {new}.")
        if new.producer and new.producer not in editor.graph.members:
            new.name = new.name or old.name
            if old.shape is not None:
                new.dtype, new.shape = old.dtype, old.shape
    emit.commit(editor)
    for _, new, uses in edits:
        for reader, slot in uses:
            editor.set_input(reader, slot, new)


def _require_standard(node: Node) -> None:
    if node.schema is None:
        raise EditError(f"Opset {node.context.opset} has no {node.op_type}.")
    rules = node.schema.origin
    names = node.attributes.keys()
    is_complete = len(node.inputs) in rules.inputs and len(node.outputs) in rules.outputs
    if not is_complete or not set(rules.required) <= names <= rules.attribute_types.keys():
        raise EditError(f"{node} does not have this form in opset {node.context.opset}.")


def _keeps_type(graph: Graph, old: Value, new: Value) -> bool:
    """Whether inference finds no difference. Only a size that it gave up on may differ."""
    if old.dtype is not None and new.dtype is not None and old.dtype != new.dtype:
        return False
    if old.shape == new.shape:
        return True
    if graph.context.assumptions is not None:
        return False
    if old.shape is None or new.shape is None:
        return True
    return len(old.shape) == len(new.shape) and all(
        a == b or _is_unknown(graph, a) or _is_unknown(graph, b)
        for a, b in zip(old.shape, new.shape, strict=True)
    )


def _is_unknown(graph: Graph, dim: Dim) -> bool:
    def is_given(symbol: Symbol) -> bool:
        return symbol.name != "?" or any(symbol in (value.shape or ()) for value in graph.inputs)

    return not all(map(is_given, dims.symbols(dim)))
