import os
import subprocess
import sys

import pytest

from tests.support import needs_fork

pytestmark = needs_fork

# Another thread stops inside `pause` until the fork is over, or until the fork has waited a while.
SCRIPT = """
import os, signal, sys, threading, numpy as np, loopwise as lw
import loopwise.jit.model

TEXT = '<ir_version: 10, opset_import: ["": 18]> g (float[N, T] x) => (float[N, T] y) {y = Neg(x)}'
feeds, reached, forked = {"x": np.ones((1, 4), np.float32)}, threading.Event(), threading.Event()
models = []

def work():
    models.append(models[0] if models else lw.compile(TEXT))
    assert (models[0].run(feeds)["y"] == -1).all()
    assert (lw.stream(TEXT, time={"x": 1}).push(feeds)["y"] == -1).all()

def pause(frame, event, _):
    place = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"
    if place == sys.argv[1] and not reached.is_set():
        reached.set()
        forked.wait(0.3)

threading.settrace(pause)
thread = threading.Thread(target=work)
thread.start()
assert reached.wait(100)
if os.fork() == 0:
    signal.alarm(100)
    work()
    other = threading.Thread(target=work)
    other.start()
    other.join()
    os._exit(0)
forked.set()
thread.join()
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(
    "place",
    [
        "onnx.checker:<module>",
        "loopwise.schedule.program:<module>",
        "loopwise.pipeline:specialize",
        "loopwise.streaming.preparation:freeze_structure",
        "loopwise.runtime.machine:optimized",
        "loopwise.runtime.machine:emit",
        "llvmlite.binding.orcjit:link",
    ],
)
def test_a_child_that_is_forked_during_a_compile_can_compile(place):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", SCRIPT, place], check=True, env=environment, timeout=300)
