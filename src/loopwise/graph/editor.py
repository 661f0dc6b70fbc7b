"""The one door for changes to a graph: listeners see every edit, and transactions roll back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from loopwise.errors import EditError
from loopwise.graph.core import Graph, Node, Twins, Value, copy_node
from loopwise.graph.order import put_before, rank_behind_operands

_INLINE_GAP = 16


class Listener:
    """Callbacks after each edit. A rollback is reported as the opposite edits."""

    def node_added(self, node: Node) -> None:
        pass

    def input_changed(self, node: Node, slot: int, old: Value | None) -> None:
        pass

    def node_removed(self, node: Node) -> None:
        pass

    def validate(self) -> None:
        """Called as a transaction ends. Raise `EditError` to veto it."""


class Editor:
    """Edits one graph. Subgraphs are closed, so each takes an editor of its own."""

    def __init__(self, graph: Graph, listeners: Iterable[Listener] = ()) -> None:
        self.graph = graph
        self.listeners = list(listeners)
        self._undo: list[Callable[[], object]] | None = None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep all the edits made inside, or none if an exception or a veto ends it."""
        outer = self._undo
        steps: list[Callable[[], object]] = []
        self._undo = steps
        try:
            yield
            for listener in self.listeners:
                listener.validate()
        except BaseException:
            self._undo = None
            for step in reversed(steps):
                step()
            raise
        else:
            if outer is not None:
                outer.extend(steps)
        finally:
            self._undo = outer

    def add(
        self,
        op_type: str,
        inputs: Iterable[Value | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: int = 1,
        name: str = "",
    ) -> Node:
        results = [Value() for _ in range(outputs)]
        return self.insert(Node(self.graph, op_type, inputs, results, attributes or {}, name))

    def insert(self, node: Node, rank: int = 0) -> Node:
        """Add `node` at `rank`, or as soon after it as its operands allow."""
        node.rank = max(rank, rank_behind_operands(node))
        self.graph.link(node)
        if self._undo is not None:
            self._undo.append(lambda: self.remove(node))
        for listener in self.listeners:
            listener.node_added(node)
        return node

    def remove(self, node: Node) -> None:
        for value in node.outputs:
            if value.uses:
                raise EditError(f"Cannot remove {node}: {value.readers[0]} still reads {value}.")
        self.graph.unlink(node)
        if self._undo is not None:
            rank = node.rank
            self._undo.append(lambda: self.insert(node, rank))
        for listener in self.listeners:
            listener.node_removed(node)

    def set_input(self, node: Node, slot: int, value: Value | None) -> None:
        old = node.inputs[slot]
        if value is old:
            return
        if value and value.producer and not put_before(value.producer, node):
            raise EditError(f"{node} cannot read {value}, which depends on it: that is a cycle.")
        if old:
            del old.uses[node, slot]
        if value:
            value.uses[node, slot] = None
        node.inputs[slot] = value
        if self._undo is not None:
            self._undo.append(lambda: self.set_input(node, slot, old))
        for listener in self.listeners:
            listener.input_changed(node, slot, old)

    def replace(self, old: Value, new: Value) -> None:
        """Make every reader of `old`, graph outputs included, read `new`."""
        for node, slot in list(old.uses):
            self.set_input(node, slot, new)

    def replace_node(self, node: Node, results: Iterable[Value]) -> None:
        """Remove `node`, whose readers get `results`. These may end after the last that is read."""
        for old, new in zip(node.outputs, results, strict=False):
            self.replace(old, new)
        self.remove(node)

    def keep_captures(self, node: Node, positions: Sequence[int]) -> None:
        """Drop the other captures of `node`, which its subgraphs must not read."""
        outer = node.captures
        inner = [[body.captures[at] for at in positions] for body in node.subgraphs]
        self._set_captures(node, [outer[at] for at in positions], inner)

    def add_captures(self, node: Node, values: Sequence[Value]) -> list[list[Value]]:
        """Let the subgraphs of `node` read `values`. Returns what stands for them in each."""
        for value in values:
            if value.producer and not put_before(value.producer, node):
                raise EditError(f"{node} cannot read {value}, which depends on it.")
        added = [[Value(v.name, *v.type) for v in values] for _ in node.subgraphs]
        inner = [body.captures + new for body, new in zip(node.subgraphs, added, strict=True)]
        self._set_captures(node, [*node.captures, *values], inner)
        return added

    def _set_captures(self, node: Node, outer: list[Value], inner: list[list[Value]]) -> None:
        before = node.captures, [body.captures for body in node.subgraphs]
        self.graph.unlink(node)
        for listener in self.listeners:
            listener.node_removed(node)
        node.inputs, node.captured = [*node.operands, *outer], len(outer)
        for body, captures in zip(node.subgraphs, inner, strict=True):
            body.captures = captures
        self.graph.link(node)
        if self._undo is not None:
            self._undo.append(lambda: self._set_captures(node, *before))
        for listener in self.listeners:
            listener.node_added(node)

    def inline(
        self, body: Graph, arguments: Sequence[Value], rank: int = 0
    ) -> tuple[list[Node], list[Value]]:
        """Copy in `body`, given its inputs and then its captures. Returns its nodes and outputs."""
        twins = Twins(zip(body.inputs + body.captures, arguments, strict=True))
        copies = [copy_node(node, self.graph, twins) for node in body.nodes()]
        # Spread out below `rank`, so that later edits find room between the copies.
        first = rank - _INLINE_GAP * len(copies)
        nodes = [self.insert(node, first + _INLINE_GAP * at) for at, node in enumerate(copies)]
        return nodes, [twins[value] for value in body.outputs]
