"""Runs a model with its probes off and on in turn, and keeps the least disturbed rounds."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from loopwise.codegen.probes import TICKS
from loopwise.graph import Array
from loopwise.tools.explain.recorder import Build

_ROUND_SECONDS = 0.0005  # Short enough that many rounds meet no other process.
_LEAST_ROUNDS, _MOST_ROUNDS = 5, 1000
_MOST_ATTEMPTS = 3


class Timing(NamedTuple):
    seconds: float  # Of one run without probes.
    tallies: dict[Build, Array]  # Of one run, for each build that took part.


def measure(run: Callable[[], object], builds: Sequence[Build], seconds: float) -> Timing:
    """`builds` may grow meanwhile: a stage is compiled anew once its sizes change."""
    for _ in range(_MOST_ATTEMPTS):
        known = len(builds)
        timing = _measure(run, builds, seconds)
        if len(builds) == known:
            break
    return timing


def _measure(run: Callable[[], object], builds: Sequence[Build], seconds: float) -> Timing:
    def one_round(runs: int, is_probed: bool) -> Timing:
        for build in builds:
            build.switch[:], build.tallies[:] = is_probed, 0
        start = time.perf_counter()
        for _ in range(runs):
            run()
        taken = time.perf_counter() - start
        used = (build for build in builds if is_probed and build.tallies[-1].any())
        return Timing(taken / runs, {build: build.tallies / runs for build in used})

    once = min(one_round(1, is_probed).seconds for is_probed in (True, False))
    runs = max(round(max(_ROUND_SECONDS, seconds / 2 / _MOST_ROUNDS) / once), 1)
    plain: list[Timing] = []
    probed: list[Timing] = []
    end = time.perf_counter() + seconds
    while len(plain) < _LEAST_ROUNDS or time.perf_counter() < end:
        plain.append(one_round(runs, is_probed=False))
        probed.append(one_round(runs, is_probed=True))
    plain, probed = (sorted(rounds, key=lambda each: each.seconds) for rounds in (plain, probed))
    kept = max(len(plain) // 4, 1)
    tallies = {}
    for build in builds:
        if not (share := sum(build in each.tallies for each in probed[:kept]) / kept):
            continue
        rows = np.array([each.tallies[build] for each in probed if build in each.tallies])
        if once > _ROUND_SECONDS:
            # Every long run is disturbed somewhere, so each call keeps its own best rounds.
            rows = np.take_along_axis(rows, rows[:, :, TICKS, None].argsort(0), 0)
        # Means and not medians: a counter may tick more slowly than short kernels end.
        tallies[build] = rows[:kept].mean(0) * share
    return Timing(float(np.mean([each.seconds for each in plain[:kept]])), tallies)
