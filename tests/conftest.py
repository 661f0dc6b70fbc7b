import os

import pytest

from loopwise import pipeline
from loopwise.graph import dims
from loopwise.schedule.checker import check_program
from loopwise.targets import catalog
from loopwise.targets.catalog import runnable_targets
from loopwise.targets.target import TYPICAL_CACHES

MOST_CHECKED_BYTES = 32 << 20  # The checker needs several times the memory of the run itself.


def checked(schedule):
    def schedule_and_check(source, *args, **keywords):
        program = schedule(source, *args, **keywords)
        sizes = source.graphs[0].context.assumptions.example if program.sizes else {}
        needs = [program.arena_bytes, program.state_bytes, *(b.nbytes for b in program.outputs)]
        if dims.evaluate(dims.total(needs), sizes) <= MOST_CHECKED_BYTES:
            check_program(program, sizes)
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
    # Tests expect certain tiles and blocks, on any machine.
    monkeypatch.setattr(catalog, "host_caches", lambda: TYPICAL_CACHES)


@pytest.fixture(params=list(runnable_targets()))
def target(request, monkeypatch):
    """Runs a test once for each instruction set that this processor has."""
    monkeypatch.setenv("LOOPWISE_TARGET", request.param)
    return runnable_targets()[request.param]
