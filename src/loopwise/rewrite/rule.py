"""Declarative rules, and the worklist that runs them to a fixed point."""

import heapq
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from loopwise.errors import EditError, OptionError
from loopwise.graph import Editor, Graph, Listener, Node, Value
from loopwise.rewrite.dead_code import is_preserved, remove_unread
from loopwise.rewrite.folding import release_weights
from loopwise.rewrite.patterns import Match, Operator, Replacement, Term, matches
from loopwise.rewrite.replacement import substitute
from loopwise.rewrite.transform import Transform

Outcome: TypeAlias = Replacement | Mapping[Value, Replacement] | None

_REWRITES_PER_NODE = 100  # Beyond this, some rule is taken to undo another.
_MOST_WOKEN = 16  # An edit wakes the readers of a value only if they are this few.


class Rule(Transform):
    """A transform whose match is a pattern. See `rule`."""

    def __init__(
        self,
        function: Callable[..., Outcome],
        patterns: Sequence[Term | Operator],
        shared: bool = False,
        native: bool = False,
    ) -> None:
        self.function = function
        self.name = function.__name__
        self.__doc__ = function.__doc__
        self.patterns = patterns
        self.shared = shared
        self.native = native
        self.parameters = list(inspect.signature(function).parameters)

    def apply(self, graph: Graph) -> int:
        index = RuleIndex([self])
        graphs = [each for each in graph.walk() if each.fault is None]
        return sum(Rewriter(each, index).run().total() for each in graphs)

    def propose(self, pattern: Term | Operator, root: Node) -> Outcome:
        if isinstance(pattern, Operator):
            return self.function(root)
        for match in matches(pattern, root):
            if self.shared or _is_closed(match):
                variables = {"node": root, **match.variables}
                outcome = self.function(*map(variables.get, self.parameters))
                if outcome is not None:
                    return outcome
        return None


def rule(
    *patterns: Term | Operator, shared: bool = False, native: bool = False
) -> Callable[[Callable[..., Outcome]], Rule]:
    """Make a rule of a function, which is given the pattern's variables and the root as `node`.

    It returns what replaces the root's first result, a mapping from values to replacements, or
    None to decline. With `shared`, inner nodes may have readers outside the match. With `native`,
    the rule helps native code too.
    """
    return lambda function: Rule(function, patterns, shared, native)


def _is_closed(match: Match) -> bool:
    inside = match.nodes
    return all(reader in inside for node in inside[1:] for reader in node.successors())


class RuleIndex:
    """Finds the rules that a node may be the root of, given the operators that it reads from."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.by_root: dict[tuple[str, str], list[tuple[Rule, Term | Operator, frozenset[str]]]] = {}
        for each in rules:
            for pattern in each.patterns:
                operands = pattern.operands if isinstance(pattern, Term) else ()
                inner = next((item.op_types for item in operands if isinstance(item, Term)), ())
                for op_type in pattern.op_types:
                    entry = (each, pattern, frozenset(inner))
                    self.by_root.setdefault((pattern.domain, op_type), []).append(entry)

    def candidates(self, node: Node) -> list[tuple[Rule, Term | Operator]]:
        entries = self.by_root.get((node.domain, node.op_type))
        if not entries or not (node.schema or node.domain) or is_preserved(node):
            return []
        earlier = {value.producer.op_type for value in node.inputs if value and value.producer}
        return [(each, p) for each, p, inner in entries if not inner or inner & earlier]


class Rewriter(Listener):
    """Visits each node of one graph from inputs to outputs, and again when its neighbours change.

    `tidy` sees each new or rewired node before the rules do, and says whether it removed it.
    """

    def __init__(
        self,
        graph: Graph,
        index: RuleIndex,
        tidy: Callable[[Editor, Node], bool] = lambda editor, node: False,
    ) -> None:
        self.graph = graph
        self.index = index
        self.tidy = tidy
        self.editor = Editor(graph, [self])
        nodes = graph.nodes()
        self.queue = [(node.rank, serial, node) for serial, node in enumerate(nodes)]
        self.serial = len(nodes)
        self.queued = set(nodes)
        self.changed: set[Node] = set()
        self.refused: set[tuple[Rule, Node]] = set()

    def run(self) -> Counter[str]:
        """Returns how often each rule applied."""
        applied: Counter[str] = Counter()
        left = _REWRITES_PER_NODE * (len(self.queue) + 10)
        while self.queue:
            node = heapq.heappop(self.queue)[2]
            self.queued.remove(node)
            if node in self.graph.members and (name := self._visit(node)):
                applied[name] += 1
                left -= 1
                if not left:
                    busiest = applied.most_common(1)[0][0]
                    raise OptionError(
                        f'The rules do not settle: "{busiest}" keeps applying, '
                        f"last near {node}.\n  A rule must decline what it, or its opposite, "
                        "has produced. Correct it, or turn it off with `skip`."
                    )
        return applied

    def _visit(self, node: Node) -> str | None:
        if node in self.changed:
            self.changed.remove(node)
            if self.tidy(self.editor, node):
                return None
            for value in node.outputs:
                self._wake_readers(value)
        if not any(value.uses for value in node.outputs):
            return None
        for each, pattern in self.index.candidates(node):
            outcome = None if (each, node) in self.refused else each.propose(pattern, node)
            if outcome is None or outcome is node.outputs[0]:
                continue
            replacements = outcome if isinstance(outcome, Mapping) else {node.outputs[0]: outcome}
            if not any(value.uses for value in replacements):
                continue
            try:
                with self.editor.transaction():
                    substitute(self.editor, replacements, node)
            except EditError:
                self.refused.add((each, node))
                continue
            replaced = [old.producer for old in replacements if old.producer]
            release_weights(remove_unread(self.editor, replaced))
            return each.name
        return None

    def _wake(self, node: Node) -> None:
        if node not in self.queued and node is not self.graph.sink:
            self.queued.add(node)
            self.serial += 1
            heapq.heappush(self.queue, (node.rank, self.serial, node))

    def _wake_readers(self, value: Value) -> None:
        if len(value.uses) <= _MOST_WOKEN:
            for reader, _ in value.uses:
                self._wake(reader)

    def node_added(self, node: Node) -> None:
        self.changed.add(node)
        self._wake(node)

    def input_changed(self, node: Node, slot: int, old: Value | None) -> None:
        self.node_added(node)

    def node_removed(self, node: Node) -> None:
        """A value that is left with one reader may now be absorbed by it, or by the next."""
        for value in node.inputs:
            if value and len(value.uses) == 1:
                ((reader, _),) = value.uses
                self.node_added(reader)
