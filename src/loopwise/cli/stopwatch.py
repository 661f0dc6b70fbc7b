"""Times several ways of doing the same work against each other."""

import statistics
import time
from collections.abc import Callable, Mapping

_ROUNDS = 10
_WARM_UP_SHARE = 0.2


def median_seconds(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The median time of one call of each, from about `seconds` of calls each.

    They take turns, so that a change in the machine's speed meets all alike. The start of each
    turn only warms the caches.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    clock, turn = time.perf_counter, seconds / _ROUNDS
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            begin = clock()
            call()
            while clock() - begin < turn * _WARM_UP_SHARE:
                call()
            while True:
                start = clock()
                call()
                samples[name].append((end := clock()) - start)
                if end - begin >= turn:
                    break
    return {name: statistics.median(times) for name, times in samples.items()}


def format_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
