import os
import sys

import pytest

from loopwise import pipeline
from loopwise.schedule.checker import check_if_small
from loopwise.targets import native
from loopwise.targets.native import runnable_targets
from loopwise.targets.target import TYPICAL_CACHES

# The fuzzers fork, and cap their memory through /proc.
collect_ignore = [] if sys.platform == "linux" else ["fuzz"]


def checked(schedule):
    def schedule_and_check(source, *args, **keywords):
        program = schedule(source, *args, **keywords)
        check_if_small(program, source.example)
        return program

    return schedule_and_check


@pytest.fixture(autouse=True, scope="session")
def every_program_is_checked():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "schedule_items", checked(pipeline.schedule_items))
        yield


def pytest_configure():
    """The checker must see every compile, and the user's own cache must stay as it is."""
    os.environ["LOOPWISE_CACHE"] = "off"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Tests use no network.


@pytest.fixture(autouse=True)
def default_environment(monkeypatch):
    monkeypatch.delenv("LOOPWISE_SKIP", raising=False)
    monkeypatch.delenv("LOOPWISE_DUMP", raising=False)
    # Tests expect certain tiles and blocks, on any machine.
    monkeypatch.setattr(native, "host_caches", lambda: TYPICAL_CACHES)


@pytest.fixture(params=list(runnable_targets()))
def target(request, monkeypatch):
    """Runs a test once for each instruction set that this processor has."""
    monkeypatch.setenv("LOOPWISE_TARGET", request.param)
    return runnable_targets()[request.param]


@pytest.fixture
def compiles(monkeypatch):
    """Gives the number of compiles since it was last called."""
    calls, generate = [], pipeline.generate
    monkeypatch.setattr(pipeline, "generate", lambda *a, **k: calls.append(1) or generate(*a, **k))
    return lambda: (len(calls), calls.clear())[0]
