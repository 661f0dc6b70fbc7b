"""The general form of a rewrite: grow a set of nodes, validate it, and replace it."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Literal

from loopwise.errors import EditError, OptionError
from loopwise.graph import Editor, Graph, Node, Value
from loopwise.rewrite.dead_code import is_preserved, remove_unread
from loopwise.rewrite.patterns import Replacement
from loopwise.rewrite.replacement import substitute


class Transform:
    """Subclasses say which nodes belong together, and what takes their place.

    A match lists its nodes in the order in which they joined. Each set of nodes is tried once,
    in the first order that `admits` allows.
    """

    name = ""
    # Which nodes may join: neighbours of a member, those that run after the last member, or any.
    order: Literal["connected", "execution", "general"] = "connected"
    budget = 2_000  # The most sets that are tried from one first node.

    def admits(self, match: Sequence[Node], node: Node) -> bool:
        """Whether `node` may extend `match`, which may be empty."""
        raise NotImplementedError

    def accepts(self, match: Sequence[Node]) -> bool:
        """Whether `match` is complete."""
        raise NotImplementedError

    def replace(self, match: Sequence[Node]) -> Mapping[Value, Replacement] | None:
        """What stands for each result that is read outside the match. None declines."""
        raise NotImplementedError

    def apply(self, graph: Graph) -> int:
        """Rewrite `graph`, which is inferred, and its subgraphs. Returns the number of changes."""
        changed = 0
        for each in list(graph.walk()):
            if each.fault is None:
                changed += sum(self._rewrite(each, match) for match in self.find(each))
        return changed

    def find(self, graph: Graph) -> list[list[Node]]:
        """Matches that do not overlap. The largest wins, and the earliest among equals."""
        if self.order not in ("connected", "execution", "general"):
            raise OptionError(
                f'Transform "{self.name}" has the order "{self.order}".\n  '
                'Use "connected", "execution" or "general".'
            )
        return _Search(self, graph).winners()

    def _rewrite(self, graph: Graph, match: list[Node]) -> bool:
        if not all(node in graph.members for node in match):
            return False
        replacements = self.replace(match)
        if replacements is None:
            return False
        editor = Editor(graph)
        try:
            with editor.transaction():
                substitute(editor, replacements, max(match, key=lambda node: node.rank))
                for node in sorted(match, key=lambda node: -node.rank):
                    editor.remove(node)
        except EditError:
            return False
        remove_unread(editor, [earlier for node in match for earlier in node.predecessors()])
        return True


class _Search:
    def __init__(self, transform: Transform, graph: Graph) -> None:
        self.transform = transform
        self.nodes = [node for node in graph.nodes() if not is_preserved(node)]
        self.free = {node: position for position, node in enumerate(self.nodes)}

    def winners(self) -> list[list[Node]]:
        queue: list[tuple[int, int, list[Node]]] = []
        # Where the budget ran out, it would run out again from every other member.
        settled: set[Node] = set()
        for position, node in enumerate(self.nodes):
            if node not in settled:
                match, is_exhaustive = self._largest_from(node)
                queue += [(-len(match), position, match)] if match else []
                settled.update(() if is_exhaustive else match)
        heapq.heapify(queue)
        found = {}
        while queue:
            _, position, match = heapq.heappop(queue)
            if all(node in self.free for node in match):
                found[position] = match
                for node in match:
                    del self.free[node]
            elif match[0] in self.free and (smaller := self._largest_from(match[0])[0]):
                heapq.heappush(queue, (-len(smaller), position, smaller))
        return [found[position] for position in sorted(found)]

    def _largest_from(self, first: Node) -> tuple[list[Node], bool]:
        """The largest valid match, and whether every set was tried."""
        best: list[Node] = []
        match: list[Node] = []
        members: set[Node] = set()
        seen: set[frozenset[Node]] = set()
        stack: list[Iterator[Node]] = [iter([first])]
        while stack:
            node = next(stack[-1], None)
            if node is None:
                stack.pop()
                members.difference_update(match[-1:])
                del match[-1:]
                continue
            if node in members or node not in self.free or not self.transform.admits(match, node):
                continue
            grown = frozenset((*members, node))
            if grown in seen:
                continue
            if len(seen) >= self.transform.budget:
                return best, False
            seen.add(grown)
            match.append(node)
            members.add(node)
            if len(match) > len(best) and self.transform.accepts(match):
                best = list(match)
            stack.append(self._candidates(tuple(match)))
        return best, True

    def _candidates(self, match: tuple[Node, ...]) -> Iterator[Node]:
        if self.transform.order == "connected":
            return chain.from_iterable(
                chain(node.successors(), node.predecessors()) for node in reversed(match)
            )
        start = self.free[match[-1]] + 1 if self.transform.order == "execution" else 0
        return (self.nodes[position] for position in range(start, len(self.nodes)))
