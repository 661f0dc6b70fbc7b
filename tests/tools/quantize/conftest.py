import pytest

from tests.tools.quantize.models import time_by_size


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    time_by_size(monkeypatch)
