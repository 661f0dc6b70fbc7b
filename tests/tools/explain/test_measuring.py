from itertools import cycle
from types import SimpleNamespace

import numpy as np

from loopwise.tools.explain import measuring as timing
from loopwise.tools.explain.recorder import Build


def test_a_disturbance_of_every_run_is_charged_to_no_kernel(monkeypatch):
    build = Build([], [], None, {}, [], np.zeros(1, int), np.zeros((4, 8), int))
    clock, victims = [0.0], cycle(range(3))

    def run():
        clock[0] += 1
        if build.switch[0]:
            build.tallies[:, :2] += [[10, 1], [20, 1], [30, 1], [1, 1]]
            build.tallies[next(victims), 0] += 1000

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    found = timing.measure(run, [build], seconds=20)
    assert found.seconds == 1
    assert found.tallies[build][:, 0].tolist() == [10, 20, 30, 1]
