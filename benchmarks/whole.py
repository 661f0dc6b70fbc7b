"""Whole runs of large models beside the peers, with compile time, error and peak memory.

    python benchmarks/large_models.py FOLDER
    python benchmarks/whole.py FOLDER [NAME ...] [--threads 1] [--seconds 2]

A NAME is that of a file (minilm) or of a row (minilm/128). Each row has a process of its own, whose
peak memory is read before any peer is imported. Compile time includes the first run. Errors are
against ONNX Runtime. Dynamic quantization turns a last-bit difference into a whole step, so the
int8 rows differ between any two engines, and between ONNX Runtime's own optimization levels.
With `--seconds 0`, runs are not timed.
"""

import argparse
import resource
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from workloads import in_new_process

import loopwise as lw
from loopwise.cli.bench import largest_error
from loopwise.cli.peers import load_peers
from loopwise.cli.stopwatch import median_seconds

PEERS = ("ONNX Runtime", "OpenVINO")
TIMES = ("loopwise (ms)", *PEERS)
ERRORS = {"error": TIMES[0], "OpenVINO's error": "OpenVINO"}
COLUMNS = ("model", *TIMES, "gain", "compile (s)", *ERRORS, "peak (MB)", "bound (MB)")
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def tokens(count):
    ids = np.random.default_rng(0).integers(1000, 30000, (1, count))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def phonemes(count):
    ids = np.random.default_rng(0).integers(3, 60, (1, count))
    without_noise = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([count]), "scales": without_noise}


def signal(name, *shape):
    return {name: np.random.default_rng(0).standard_normal(shape, np.float32)}


ROWS = {
    **{f"{m}/{n}": partial(tokens, n) for m in ("minilm", "minilm_int8") for n in (16, 128, 512)},
    "piper": partial(phonemes, 100),
    "resnet50": partial(signal, "image", 1, 3, 224, 224),
    "mobilenet_v2": partial(signal, "image", 1, 3, 224, 224),
    "whisper_encoder": partial(signal, "features", 1, 80, 3000),
}


def model_of(row):
    return row.partition("/")[0]


def measure(row, folder, threads, seconds):
    """The cells of a row by column, and how many times faster than the faster peer loopwise is."""
    path, feeds = folder / f"{model_of(row)}.onnx", ROWS[row]()
    start = time.perf_counter()
    run = partial(lw.compile(path, threads=threads, cache=False).run, feeds)
    run()
    compiling = time.perf_counter() - start
    results = {TIMES[0]: list(run().values())}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT / 1e6
    bound = 2.5 * path.stat().st_size / 1e6 + 300
    loaded = load_peers(path, feeds, threads)
    peers = {name: loaded[name] for name in PEERS if callable(loaded.get(name))}
    cells = {name: "fails" for name in PEERS if name in loaded and name not in peers} | {
        "compile (s)": f"{compiling:.1f}",
        "peak (MB)": f"{peak:.0f}" if peak <= bound else f"**{peak:.0f}**",
        "bound (MB)": f"{bound:.0f}",
    }
    results |= {name: peer() for name, peer in peers.items()}
    for column, name in ERRORS.items():
        if name in results:
            cells[column] = f"{largest_error(results[name], results['ONNX Runtime']):.0e}"
    if not seconds:
        return cells, None
    times = median_seconds({TIMES[0]: run, **peers}, seconds)
    gain = min(times[name] for name in peers) / times[TIMES[0]]
    cells |= {name: f"{each * 1e3:.2f}" for name, each in times.items()}
    return cells | {"gain": f"{gain:.2f}x"}, gain


def measure_apart(*arguments):
    try:
        return in_new_process(measure, *arguments)
    except Exception as error:
        reason = " ".join(str(error).split())[:100].replace("|", "/")
        return {TIMES[0]: f"fails: {type(error).__name__}: {reason}"}, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ROWS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2.0)
    arguments = parser.parse_intermixed_args()
    names = set(arguments.names or ROWS)
    if unknown := names.difference(ROWS, map(model_of, ROWS)):
        parser.error(f"there is no model {', '.join(sorted(unknown))}; try {', '.join(ROWS)}")
    print(f"| {' | '.join(COLUMNS)} |\n{'| --- ' * len(COLUMNS)}|")
    rows, gains = [row for row in ROWS if names & {row, model_of(row)}], []
    for row in rows:
        cells, gain = measure_apart(row, arguments.folder, arguments.threads, arguments.seconds)
        print(f"| {row} | {' | '.join(cells.get(c, '-') for c in COLUMNS[1:])} |", flush=True)
        gains += [gain] if gain else []
    if gains:
        mean = f"Geometric mean {statistics.geometric_mean(gains):.2f}x"
        print(f"\n{mean}, least {min(gains):.2f}x, over {len(gains)} of {len(rows)} rows")


if __name__ == "__main__":
    main()
