"""From starting a new process to its first result, beside ONNX Runtime.

    python benchmarks/startup.py [--repeats 15] [NAME ...]

Each time includes starting Python and importing NumPy, which the last column gives alone.
The cache is a temporary folder. All run on one thread.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from workloads import DATA

PRELUDE = """
import json, os, sys, time
import numpy as np
path, facts = sys.argv[1], json.loads(sys.argv[2])
feeds = {name: np.ones(shape, np.float32) for name, shape in facts["shapes"].items()}
feeds |= {name: np.array(value) for name, value in facts["constants"].items()}
"""
PROGRAMS = {
    "warm": "import loopwise\nloopwise.compile(path, threads=1).run(feeds)",
    "command": """
from loopwise.cli.main import app
np.savez(file := os.environ["LOOPWISE_CACHE"] + "/feeds.npz", **feeds)
app(["run", path, file, "--threads", "1"], standalone_mode=False)
""",
    "ONNX Runtime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 4
onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)
""",
    "NumPy alone": "",
}


def seconds_to_result(program, path, facts, cache):
    """The child reads the clock, so that the time it takes to exit does not count."""
    script = f"{PRELUDE}{program}\nprint(time.time())"
    command = [sys.executable, "-c", script, path, json.dumps(facts)]
    start = time.time()
    end = subprocess.check_output(command, env=os.environ | {"LOOPWISE_CACHE": cache})
    return float(end.split()[-1]) - start


def measure(path, facts, repeats):
    times = {name: [] for name in PROGRAMS}
    with tempfile.TemporaryDirectory() as cache:
        cold = seconds_to_result(PROGRAMS["warm"], path, facts, cache)
        for _ in range(repeats):
            for name, program in PROGRAMS.items():
                times[name].append(seconds_to_result(program, path, facts, cache))
    cells = [f"{seconds * 1e3:.0f}" for seconds in (cold, *map(statistics.median, times.values()))]
    print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    print(f"| model | cold (ms) | {' | '.join(PROGRAMS)} |")
    print("| --- " * 6 + "|")
    for name, facts in json.loads((DATA / "models/models.json").read_text()).items():
        if not arguments.names or name in arguments.names:
            measure(DATA / f"models/{name}.onnx", facts, arguments.repeats)


if __name__ == "__main__":
    main()
