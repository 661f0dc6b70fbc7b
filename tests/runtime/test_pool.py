import ctypes
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.kernel.program import uses_threads
from loopwise.runtime.machine import assemble
from loopwise.runtime.pool import parallel_address
from loopwise.runtime.support import support_text
from loopwise.targets.catalog import TARGETS
from loopwise.targets.host import available_cores
from tests.programs import program_of
from tests.support import needs_proc, noise, parse

pytestmark = pytest.mark.skipif(available_cores() < 2, reason="needs two cores")

LAYERS = parse(
    "g (float[N, 256] x) => (float[N, 256] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }",
    w=noise(256, 256) / 16,
)
PRELUDE = """
import os, sys, time, numpy as np, loopwise as lw
def threads(): return set(os.listdir("/proc/self/task"))
def state(t): return open(f"/proc/self/task/{t}/stat").read().rpartition(")")[2].split()[0]
feeds = {"x": np.ones((1000, 256), np.float32)}
lw.compile(sys.argv[1], threads=1).run(feeds)
before = threads()
"""


@pytest.fixture
def in_new_process(tmp_path):
    onnx.save(LAYERS, tmp_path / "m.onnx")

    def run(script):
        command = [sys.executable, "-c", PRELUDE + script, tmp_path / "m.onnx"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run(command, check=True, timeout=120, env=environment)

    return run


def test_only_large_kernels_are_shared():
    for rows, is_shared in ((4, False), (1000, True)):
        program = program_of(LAYERS, {"x": (rows, 256)})
        assert uses_threads(program.commands) == is_shared


def test_results_do_not_depend_on_threads_or_on_other_runs():
    alone, shared = lw.compile(LAYERS, threads=1), lw.compile(LAYERS)
    feeds = [{"x": noise(rows, 256)} for rows in (999, 1, 500, 37)]
    expected = [(alone.run(each), shared.run(each))[0]["y"] for each in feeds]
    with ThreadPoolExecutor(3) as callers:
        for index, result in enumerate(callers.map(shared.run, feeds * 30)):
            np.testing.assert_array_equal(result["y"], expected[index % 4])


def test_workers_start_and_wake_from_their_sleep():
    word, caller, helped = ctypes.c_int64, threading.get_ident(), threading.Event()

    @ctypes.CFUNCTYPE(ctypes.c_int32, word, word, word)
    def kernel(*_):
        if threading.get_ident() != caller:
            helped.set()
        helped.wait(0.5)
        return 0

    parallel = ctypes.CFUNCTYPE(None, type(kernel), word, word)(parallel_address())
    for _ in range(2):
        helped.clear()
        for _ in range(20):  # A worker that is just falling asleep misses a job.
            if not helped.is_set():
                parallel(kernel, 0, 2)
        assert helped.is_set()
        time.sleep(0.3)


@needs_proc
def test_the_pool_sleeps_when_idle_and_survives_a_fork(in_new_process):
    in_new_process("""
model = lw.compile(sys.argv[1], threads=2)
expected = model.run(feeds)["y"]
(worker,) = threads() - before
while state(worker) != "S":
    time.sleep(0.01)
if os.fork() == 0:
    is_right = all((model.run(feeds)["y"] == expected).all() for _ in range(20))
    os._exit(0 if is_right and len(threads()) == 2 else 1)
assert os.wait()[1] == 0
assert (model.run(feeds)["y"] == expected).all()
""")


@needs_proc
def test_affinity_limits_the_threads(in_new_process):
    in_new_process("""
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
lw.compile(sys.argv[1], threads=8).run(feeds)
assert threads() == before
""")


@needs_proc
def test_threads_that_a_stream_starts_keep_denormals_for_other_models(in_new_process):
    in_new_process("""
stream = lw.stream(sys.argv[1], time={"x": 0}, chunk=1000)
stream.push(feeds)
assert threads() > before
text = "g (float[4000000] x) => (float[4000000] y) { y = Div(x, x) }"
model = lw.compile('<ir_version: 10, opset_import: ["": 18]> ' + text)
for _ in range(5):
    assert (model.run({"x": np.full(4000000, 1e-40, np.float32)})["y"] == 1).all()
""")


def test_threads_flush_denormals_when_their_caller_does():
    model = parse("g (float[T] x) => (float[T] y) { y = Tanh(x) }")
    stream = lw.stream(model, chunk=4_000_000)
    for _ in range(5):
        assert not stream.push({"x": np.full(4_000_000, 1e-40, np.float32)})["y"].any()


@pytest.mark.parametrize(
    ("name", "triple"), [("neon", "arm64-apple-darwin"), ("sse", "x86_64-apple-darwin")]
)
def test_the_mode_is_set_without_the_c_library(name, triple):
    target = replace(TARGETS[name], triple=triple, object_format="macho")
    code = assemble(support_text("pool", target, "posix.ll"), target)
    assert b"pthread_create" in code and b"fese" not in code
