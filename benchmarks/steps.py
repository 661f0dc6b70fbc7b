"""One step of each published real-time model, and each offline model, beside the peers.

    python benchmarks/steps.py [--offline] [--others FOLDER] [--seconds 1] [NAME ...]

All run on one thread and are called from Python. loopwise is given no `shapes` or `constants`.
"session" is loopwise through `InferenceSession`.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

from workloads import steps, whole_runs

import loopwise as lw
from loopwise.cli.bench import largest_error
from loopwise.cli.peers import load_peers
from loopwise.cli.stopwatch import median_seconds

PEERS = ("ONNX Runtime", "OpenVINO", "tract")
COLUMNS = ("loopwise", "session", *PEERS)


def measure(path, feeds, seconds):
    """Prints one row, and returns how many times faster than the fastest peer loopwise is."""
    start = time.perf_counter()
    compiled = lw.compile(path, threads=1, cache=False)
    results = list(compiled.run(feeds).values())
    compiling = time.perf_counter() - start
    peers = {name: run for name, run in load_peers(path, feeds).items() if callable(run)}
    error = largest_error(results, peers["ONNX Runtime"]())
    options = lw.SessionOptions()
    options.intra_op_num_threads = 1
    session = lw.InferenceSession(path, options, cache=False)
    ours = {"loopwise": partial(compiled.run, feeds), "session": partial(session.run, None, feeds)}
    times = median_seconds(ours | peers, seconds)
    gain = min(times[name] for name in peers) / times["loopwise"]
    cells = [f"{times[name] * 1e6:.1f}" if name in times else "fails" for name in COLUMNS]
    print(
        f"| {path.stem} | {' | '.join(cells)} | {gain:.2f}x | {compiling:.2f} | {error:.0e} |",
        flush=True,
    )
    return gain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--offline", action="store_true", help="whole runs in place of steps")
    parser.add_argument("--others", type=Path, help="the folder of other_models.py")
    parser.add_argument("--seconds", type=float, default=1.0)
    arguments = parser.parse_args()
    print(f"| model | loopwise (µs) | {' | '.join(COLUMNS[1:])} | gain | compile (s) | error |")
    print("| --- " * 9 + "|")
    gains = [
        measure(path, feeds, arguments.seconds)
        for path, feeds, *_ in (whole_runs if arguments.offline else steps)(arguments.others)
        if not arguments.names or path.stem in arguments.names
    ]
    print(f"\nGeometric mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x")


if __name__ == "__main__":
    main()
