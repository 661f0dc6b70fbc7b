"""A signal that ends the process leaves the older file, and no scratch."""

import os
import signal
import subprocess
import sys

import pytest

from loopwise.runtime.drafts import drafted
from loopwise.runtime.system import system

PROGRAM = """
import signal, sys
from loopwise.runtime.drafts import drafted, scratch_folder
number = int(sys.argv[1])
signal.signal(number, getattr(signal, sys.argv[2]))
with scratch_folder(), drafted("out") as draft:
    with draft.open("w") as file:
        file.write("new")
        signal.raise_signal(number)
"""


@pytest.mark.parametrize("number", system.TERMINATING_SIGNALS)
@pytest.mark.parametrize("is_ignored", [False, True])
def test_termination(tmp_path, number, is_ignored):
    (tmp_path / "out").write_text("old")
    command = [sys.executable, "-c", PROGRAM, f"{number:d}", "SIG_IGN" if is_ignored else "SIG_DFL"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    status = subprocess.run(command, cwd=tmp_path, env=environment, timeout=60).returncode
    assert status == (0 if is_ignored else -number if os.name == "posix" else 128 + number)
    left = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert left == {"out": "new" if is_ignored else "old"}


def test_handlers_are_put_back(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with drafted(tmp_path / "out") as draft:
        draft.touch()
    assert signal.getsignal(signal.SIGTERM) == before
