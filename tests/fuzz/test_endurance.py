"""Short forms of the long runs, and processes that are killed while they write."""

import os
import resource
import signal

import onnx
import pytest
from typer.testing import CliRunner

from fuzz.endurance import TRIALS, endure
from fuzz.worker import Verdict, Worker
from loopwise.cli.main import app
from tests.support import assert_close, noise, parse, reference

MODEL = parse(
    "g (float[1,32,T] x) => (float[1,32,T] y) { c = Conv<pads = [2, 0]>(x, w)  y = Identity(c) }",
    w=noise(32, 32, 3),
)
COMMANDS = {
    "optimize": ["optimize", "--no-check"],
    "external data": ["optimize", "--no-check", "--external-data"],
    "stream": ["stream", "--no-check", "--time", "x:2", "--chunk", "4"],
}


@pytest.mark.parametrize("name", TRIALS)
def test_late_results_are_right(name):
    with Worker() as worker:
        assert worker.call(endure, TRIALS[name], 3000, 2)[-1]


def killed(arguments, moment):
    """The kernel kills the process in the middle of a write; or it dies just before a rename."""
    if moment == "writing":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    else:
        replace = os.replace

        def replace_or_die(source, target):
            if str(target).endswith(".onnx"):
                os.kill(os.getpid(), signal.SIGKILL)
            replace(source, target)

        os.replace = replace_or_die
    return Verdict("survived", CliRunner().invoke(app, arguments).output)


@pytest.mark.parametrize("moment", ["writing", "renaming"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_killed_command_leaves_the_old_model_whole(command, moment, tmp_path):
    source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
    arguments = [*COMMANDS[command], str(source), str(target)]
    onnx.save(MODEL, source)
    assert CliRunner().invoke(app, [*COMMANDS["external data"], *arguments[-2:]]).exit_code == 0
    before = target.read_bytes()
    changed = onnx.load(source)
    changed.graph.initializer[0].raw_data = noise(32, 32, 3, seed=1).tobytes()
    onnx.save(changed, source)

    with Worker() as worker:
        verdict = worker.verdict(killed, arguments, moment)
    cause = signal.SIGXFSZ if moment == "writing" else signal.SIGKILL
    assert verdict == ("crash", signal.strsignal(cause))
    assert target.read_bytes() == before
    feeds = {"x": noise(1, 32, 5)}
    assert_close(reference(target, feeds), reference(MODEL, feeds))
    assert CliRunner().invoke(app, arguments).exit_code == 0
