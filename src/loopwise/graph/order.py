"""An incremental topological order.

Each node has a rank above those of its predecessors. Ranks are sparse and need not be unique, so
a new node fits right behind its operands, and an edge against the order moves only those
descendants that are in its way. Searches never look beyond the rank of their goal.
"""

import heapq
from collections.abc import Callable, Iterable
from typing import TypeAlias

from loopwise.graph.core import Node

Successors: TypeAlias = Callable[[Node], Iterable[Node]]


def reaches(
    starts: Iterable[Node], goals: Iterable[Node], successors: Successors = Node.successors
) -> bool:
    """Whether any goal is a start, or a descendant of one."""
    wanted = set(goals)
    horizon = max((node.rank for node in wanted), default=-1)
    seen = {node for node in starts if node.rank <= horizon}
    pending = list(seen)
    while pending:
        node = pending.pop()
        if node in wanted:
            return True
        for later in successors(node) if node.rank < horizon else ():
            if later.rank <= horizon and later not in seen:
                seen.add(later)
                pending.append(later)
    return False


def put_before(first: Node, second: Node, successors: Successors = Node.successors) -> bool:
    """Make room for an edge from `first` to `second`. False, with no change, on a cycle."""
    if first.rank < second.rank:
        return True
    if reaches([second], [first], successors):
        return False
    # In order of old rank, each node is final by the time that it moves its own successors.
    queue = [(second.rank, 0, second)]
    queued = {second}
    second.rank = first.rank + 1
    while queue:
        node = heapq.heappop(queue)[2]
        for later in successors(node):
            if later.rank <= node.rank:
                if later not in queued:
                    heapq.heappush(queue, (later.rank, len(queued), later))
                    queued.add(later)
                later.rank = node.rank + 1
    return True


def rank_behind_operands(node: Node) -> int:
    return max((earlier.rank for earlier in node.predecessors()), default=0) + 1
