import pytest

from loopwise.codegen.targets import runnable_targets


@pytest.fixture(autouse=True)
def default_environment(monkeypatch):
    monkeypatch.delenv("LOOPWISE_SKIP", raising=False)


@pytest.fixture(params=list(runnable_targets()))
def target(request, monkeypatch):
    """Runs a test once for each instruction set that this processor has."""
    monkeypatch.setenv("LOOPWISE_TARGET", request.param)
    return runnable_targets()[request.param]
