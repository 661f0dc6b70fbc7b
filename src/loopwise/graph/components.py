"""Strongly connected components, by Tarjan's algorithm with an explicit stack."""

import sys
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def strong_components(
    vertices: Iterable[Vertex], sources: Callable[[Vertex], Iterable[Vertex]]
) -> list[list[Vertex]]:
    """Each component comes after those that it reads from, and otherwise in the order given."""
    found: list[list[Vertex]] = []
    low: dict[Vertex, int] = {}  # The lowest place on `waiting` that a vertex is known to reach.
    waiting: list[Vertex] = []
    for root in vertices:
        if root in low:
            continue
        low[root] = 0
        waiting.append(root)
        path = [(root, 0, iter(sources(root)))]
        while path:
            vertex, place, edges = path[-1]
            for source in edges:
                if source not in low:
                    low[source] = len(waiting)
                    path.append((source, len(waiting), iter(sources(source))))
                    waiting.append(source)
                    break
                low[vertex] = min(low[vertex], low[source])
            else:
                path.pop()
                if low[vertex] < place:
                    reader = path[-1][0]
                    low[reader] = min(low[reader], low[vertex])
                    continue
                found.append(waiting[place:])
                low.update(dict.fromkeys(found[-1], sys.maxsize))
                del waiting[place:]
    return found


def is_cycle(component: list[Vertex], sources: Callable[[Vertex], Iterable[Vertex]]) -> bool:
    """One vertex alone is a cycle only if it reads from itself."""
    return len(component) > 1 or component[0] in sources(component[0])
