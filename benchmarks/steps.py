"""One step of each published real-time model, and each offline model, beside the peers.

    python benchmarks/steps.py [--offline] [--others FOLDER] [--held-out] [--tflite FOLDER]
        [--seconds 1] [NAME ...]

All run on one thread and are called from Python. loopwise is given no `shapes` or `constants`.
"session" is loopwise through `InferenceSession`. Steps also meet the engines of `specialists.py`.
A peer "fails" unless its results match ONNX Runtime's, and "-" marks one that was not tried.
"""

import argparse
import math
import statistics
import time
from functools import partial
from pathlib import Path

from specialists import SPECIALISTS, load_specialists
from workloads import steps, whole_runs

import loopwise as lw
from loopwise.cli.bench import largest_error
from loopwise.cli.peers import load_peers
from loopwise.cli.stopwatch import median_seconds

PEERS = ("ONNX Runtime", "OpenVINO", "tract")
TOLERANCE = 1e-4


def measure(path, feeds, columns, arguments):
    """Prints one row, and returns how many times faster than the fastest peer loopwise is."""
    start = time.perf_counter()
    compiled = lw.compile(path, threads=1, cache=False)
    results = list(compiled.run(feeds).values())
    compiling = time.perf_counter() - start
    loaded = load_peers(path, feeds)
    ways = {name: [run] if callable(run) else [] for name, run in loaded.items()}
    if not arguments.offline:
        ways |= load_specialists(path, feeds, arguments.tflite)
    expected = loaded["ONNX Runtime"]()
    error = largest_error(results, expected)
    # Where a model amplifies rounding, as quantized ones do, the peers get more room than we take.
    tolerance = max(TOLERANCE, 10 * error)
    peers = {
        (name, index): run
        for name, runs in ways.items()
        for index, run in enumerate(runs)
        if largest_error(run(), expected) <= tolerance
    }
    options = lw.SessionOptions()
    options.intra_op_num_threads = 1
    session = lw.InferenceSession(path, options, cache=False)
    ours = {"loopwise": partial(compiled.run, feeds), "session": partial(session.run, None, feeds)}
    times = median_seconds(ours | peers, arguments.seconds)
    for name, index in peers:
        times[name] = min(times[name, index], times.get(name, math.inf))
    gain = min(times[way] for way in peers) / times["loopwise"]
    cells = [
        f"{times[name] * 1e6:.1f}" if name in times else "fails" if name in ways else "-"
        for name in columns
    ]
    print(
        f"| {path.stem} | {' | '.join(cells)} | {gain:.2f}x | {compiling:.2f} | {error:.0e} |",
        flush=True,
    )
    return gain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--offline", action="store_true", help="whole runs in place of steps")
    parser.add_argument("--others", type=Path, help="from other_models.py or sensor_models.py")
    parser.add_argument("--held-out", action="store_true", help="only the models that are held out")
    parser.add_argument("--tflite", type=Path, help="the folder of specialists.py")
    parser.add_argument("--seconds", type=float, default=1.0)
    arguments = parser.parse_args()
    listed = (whole_runs if arguments.offline else steps)(arguments.others, arguments.held_out)
    chosen = [each for each in listed if not arguments.names or each.path.stem in arguments.names]
    if not chosen:
        parser.error("no model fits these arguments")
    columns = ("loopwise", "session", *PEERS, *(() if arguments.offline else SPECIALISTS))
    print(f"| model | loopwise (µs) | {' | '.join(columns[1:])} | gain | compile (s) | error |")
    print("| --- " * (len(columns) + 4) + "|")
    gains = [measure(path, feeds, columns, arguments) for path, feeds, *_ in chosen]
    print(f"\nGeometric mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x")


if __name__ == "__main__":
    main()
