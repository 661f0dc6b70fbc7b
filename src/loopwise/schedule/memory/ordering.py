"""Orders the commands of a block so that few bytes are live at once."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from loopwise.kernel.tensors import Buffer

Dependences: TypeAlias = Sequence[Sequence[int]]  # For each command, those that it must follow.


def stable_order(earlier: Dependences) -> list[int]:
    """The given order, but that a command's predecessors are brought forward if they are late."""
    return _depth_first(earlier, range(len(earlier)))


def _depth_first(
    earlier: Dependences, goals: Sequence[int], rank: Callable[[int], int] = lambda at: at
) -> list[int]:
    """An order in which each command runs only when a goal is waiting for it.

    Of those that one command waits for, the lowest in `rank` comes first.
    """
    order, seen = [], set()
    pending = [(goal, False) for goal in reversed(goals)]
    while pending:
        at, is_ready = pending.pop()
        if is_ready:
            order.append(at)
        elif at not in seen:
            seen.add(at)
            pending.append((at, True))
            pending += ((each, False) for each in sorted(earlier[at], key=rank, reverse=True))
    return order


def frugal_order(
    earlier: Dependences, touched: Sequence[Sequence[Buffer]], size: Callable[[Buffer], int]
) -> list[int]:
    """The best of four orders. The given one is kind to the caches, so it wins a tie."""
    stable = stable_order(earlier)
    if len(stable) < 3:
        return stable
    users: defaultdict[Buffer, list[int]] = defaultdict(list)
    for at, buffers in enumerate(touched):
        for buffer in buffers:
            users[buffer].append(at)
    sizes = {buffer: size(buffer) for buffer in users}

    def peak(order: list[int]) -> int:
        left: Counter[Buffer] = Counter()
        live = most = 0
        for at in order:
            for buffer in touched[at]:
                live += 0 if left[buffer] else sizes[buffer]
                left[buffer] += 1
            most = max(most, live)
            live -= sum(sizes[b] for b in touched[at] if left[b] == len(users[b]))
        return most

    awaited = {at for each in earlier for at in each}
    goals, depths = [at for at in stable if at not in awaited], [0] * len(stable)
    for at in stable:
        depths[at] = 1 + max((depths[each] for each in earlier[at]), default=0)
    lazy, deep = _depth_first(earlier, goals), _depth_first(earlier, goals, lambda at: -depths[at])
    bases = dict.fromkeys(map(tuple, (stable, lazy, deep)))
    eager = (_freeing_first(base, earlier, touched, users, sizes) for base in bases)
    return min(stable, *eager, key=peak)


def _freeing_first(
    base: Sequence[int],
    earlier: Dependences,
    touched: Sequence[Sequence[Buffer]],
    users: dict[Buffer, list[int]],
    sizes: dict[Buffer, int],
) -> list[int]:
    """`base`, but a command that frees as much as it takes runs as soon as it can."""
    later: list[list[int]] = [[] for _ in base]
    for at, each in enumerate(earlier):
        for other in each:
            later[other].append(at)
    place = {at: position for position, at in enumerate(base)}
    waiting = [len(each) for each in earlier]
    left = {buffer: len(each) for buffer, each in users.items()}
    ready: list[tuple[bool, int]] = []
    done: dict[int, None] = {}

    def offer(at: int) -> None:
        if not waiting[at] and at not in done:
            taken = sum(sizes[b] for b in touched[at] if left[b] == len(users[b]))
            freed = sum(sizes[b] for b in touched[at] if left[b] == 1)
            # The copy of a cache takes no scratch, and is best made just before it is read.
            heapq.heappush(ready, (taken > freed or not touched[at], place[at]))

    for at in base:
        offer(at)
    while ready:
        at = base[heapq.heappop(ready)[1]]
        if at in done:
            continue
        done[at] = None
        affected = list(later[at])
        for other in later[at]:
            waiting[other] -= 1
        for buffer in touched[at]:
            left[buffer] -= 1
            if left[buffer] in (1, len(users[buffer]) - 1):
                affected += users[buffer]
        for other in affected:
            offer(other)
    return list(done)
