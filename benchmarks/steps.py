"""One step of each published real-time model, and each offline model, beside the peers.

    python benchmarks/steps.py [--offline] [--seconds 1] [NAME ...]

All run on one thread and are called from Python. loopwise is given no `shapes` or `constants`.
"""

import argparse
import json
import os
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

import loopwise as lw
from loopwise.cli.bench import largest_error
from loopwise.cli.peers import load_peers
from loopwise.cli.timing import median_seconds

DATA = Path(os.environ.get("LOOPWISE_DATA", Path(__file__).parents[2] / "shared"))
PEERS = ("ONNX Runtime", "OpenVINO", "tract")
OFFLINE_CHUNKS = 50


def noise(shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def real_time_steps():
    for name, facts in json.loads((DATA / "models/models.json").read_text()).items():
        feeds = {key: noise(shape) for key, shape in facts["shapes"].items()}
        feeds |= {key: np.array(value) for key, value in facts["constants"].items()}
        yield DATA / f"models/{name}.onnx", feeds


def offline_runs():
    for name, facts in json.loads((DATA / "streams/streams.json").read_text()).items():
        length = facts["chunk"] * OFFLINE_CHUNKS
        shapes = {key: [length if n == "T" else n for n in s] for key, s in facts["inputs"].items()}
        yield DATA / f"streams/{name}.onnx", {key: noise(shape) for key, shape in shapes.items()}


def measure(path, feeds, seconds):
    """Prints one row, and returns how many times faster than the fastest peer loopwise is."""
    start = time.perf_counter()
    compiled = lw.compile(path, threads=1, cache=False)
    results = list(compiled.run(feeds).values())
    compiling = time.perf_counter() - start
    peers = {name: run for name, run in load_peers(path, feeds).items() if callable(run)}
    error = largest_error(results, peers["ONNX Runtime"]())
    times = median_seconds({"loopwise": partial(compiled.run, feeds), **peers}, seconds)
    gain = min(times[name] for name in peers) / times["loopwise"]
    cells = [
        f"{times[name] * 1e6:.1f}" if name in times else "fails" for name in ("loopwise", *PEERS)
    ]
    print(
        f"| {path.stem} | {' | '.join(cells)} | {gain:.2f}x | {compiling:.2f} | {error:.0e} |",
        flush=True,
    )
    return gain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--offline", action="store_true", help=f"{OFFLINE_CHUNKS} chunks at once")
    parser.add_argument("--seconds", type=float, default=1.0)
    arguments = parser.parse_args()
    print(f"| model | loopwise (µs) | {' | '.join(PEERS)} | gain | compile (s) | error |")
    print("| --- " * 8 + "|")
    gains = [
        measure(path, feeds, arguments.seconds)
        for path, feeds in (offline_runs() if arguments.offline else real_time_steps())
        if not arguments.names or path.stem in arguments.names
    ]
    print(f"\nGeometric mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x")


if __name__ == "__main__":
    main()
