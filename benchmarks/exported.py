"""Checks every published model and stream, exported to C, against Python, and times both.

    python benchmarks/exported.py [--target avx2] [--seconds 1] [NAME ...]

Each is exported, built, checked against its test vector, and run from file to file on other data.
Python is timed on the same target, and with --seconds 0 nothing is. On x86-64, --target neon runs
untimed under qemu-aarch64-static, and needs aarch64-linux-gnu-gcc.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from workloads import DATA, noise, steps

import loopwise as lw
from loopwise.cli.stopwatch import median_seconds

CHUNKS = 20
WARM_UP_CALLS = 200
TIMER = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "m.h"

static double now(void) {{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}}

static void *noise(size_t count) {{
    float *x = aligned_alloc(64, (count / 16 + 1) * 64);
    for (size_t i = 0; i < count; i++) x[i] = rand() * 2.0 / RAND_MAX - 1;
    return x;
}}

int main(void) {{
    void *memory = malloc(M_MEMORY_BYTES), *a[] = {{{arrays}}};
    int status = m_init(memory, M_MEMORY_BYTES);
    for (int i = 0; i < {warm_up}; i++) status |= {call};
    for (double start = now(), round = start; round - start < {seconds}; round = now()) {{
        int calls = 0;
        do {{ status |= {call}; }} while (++calls % 16 || now() - round < 1e-4);
        printf("%g\\n", (now() - round) / calls);
    }}
    return status;
}}
"""


def facts(folder):
    return json.loads((DATA / folder / f"{folder}.json").read_text()).items()


def over_time(inputs, length):
    return {x: noise([length if n == "T" else n for n in shape]) for x, shape in inputs.items()}


def cases():
    """A title, a model, its feeds, its options, and those that make it a stream or else None."""
    for (path, feeds, *_), (name, each) in zip(steps(), facts("models"), strict=True):
        fixed = {"shapes": each["shapes"], "constants": each["constants"]}
        feeds = {x: feeds[x] for x in each["shapes"]}
        yield name, path, feeds, fixed, None
        if each["state"]:
            stacked = {
                x: noise([CHUNKS, *a.shape]) for x, a in feeds.items() if x not in each["state"]
            }
            yield f"{name}, state", path, stacked, fixed, {"state": each["state"]}
    path, window = DATA / "models/oww_embedding.onnx", {"shapes": {"input_1": [1, 76, 32, 1]}}
    feeds = {"input_1": noise([1, 203, 32, 1])}
    yield "oww_embedding, hop", path, feeds, window, {"time": {"input_1": 1}, "hop": 8}
    for folder in ("streams", "loops"):
        for name, each in facts(folder):
            path, chunk = DATA / folder / f"{name}.onnx", each.get("chunk", 8)
            partial_chunk = 3 if each.get("multiple", 1) == 1 else 0
            length = each.get("minimum", 1) + CHUNKS * chunk + partial_chunk
            feeds = over_time(each["inputs"], length)
            yield name, path, feeds, {"shapes": {x: a.shape for x, a in feeds.items()}}, None
            if each.get("streamable", True):
                yield f"{name}, stream", path, feeds, {}, {"chunk": chunk}
    for folder in sorted(path for path in (DATA / "kaldi").iterdir() if path.is_dir()):
        path = f"{folder}/model.raw:subsampling={1 if folder.name == 'rnn' else 3}"
        declared = lw.compile(path).inputs
        feeds = {
            x.name: noise([n if isinstance(n, int) else 200 for n in x.shape]) for x in declared
        }
        fixed = {"shapes": {x: a.shape for x, a in feeds.items()}}
        yield f"kaldi {folder.name}", path, feeds, fixed, None
        yield f"kaldi {folder.name}, stream", path, feeds, {}, {"chunk": 21}


def tensors(header, side):
    """The name, shape and time axis of each input or output."""
    found = re.findall(rf'the {side}put "(.*)", \w+(\[.*\])(?:\.\n \* Time is axis (\d+))?', header)
    return [(name, json.loads(shape), int(axis) if axis else None) for name, shape, axis in found]


def time_first(array, axis):
    return array if axis is None else np.moveaxis(array, axis, 0)


def in_python(path, feeds, fixed, streaming, inputs, outputs):
    """The results in the order of the example's files, and one call to time."""
    if streaming is None:
        model = lw.compile(path, threads=1, **fixed)
        return list(model.run(feeds).values()), partial(model.run, feeds)
    stream = lw.stream(path, threads=1, **fixed, **streaming)
    parts = stream.push(feeds), stream.flush()
    results = [np.concatenate([time_first(p[y], axis) for p in parts]) for y, _, axis in outputs]
    return results, partial(stream.push, {x: noise(shape) for x, shape, _ in inputs})


def seconds_in_c(folder, header, is_stream, seconds):
    counts = re.findall(r"#define (M_(IN|OUT)_\w+_COUNT)", header)
    arrays = [f"noise({count})" for count, _ in counts] + ["noise(64)"]
    arguments = [
        f"a[{i}]" + f", (m_range *)a[{len(counts)}] + {i}" * (is_stream and side == "OUT")
        for i, (_, side) in enumerate(counts)
    ]
    call = f"m_{'push' if is_stream else 'run'}(memory, {', '.join(arguments)})"
    warm_up = WARM_UP_CALLS if is_stream else 1
    source = TIMER.format(arrays=", ".join(arrays), call=call, warm_up=warm_up, seconds=seconds)
    (folder / "timer.c").write_text(source)
    subprocess.run(["cc", "-O2", "timer.c", "m.o", "-lm", "-o", "timer"], cwd=folder, check=True)
    rounds = subprocess.run([folder / "timer"], check=True, capture_output=True).stdout.split()
    return float(np.median([float(each) for each in rounds]))


def measure(folder, target, seconds, title, path, feeds, fixed, streaming):
    """Prints one row, and returns whether C agrees with Python."""
    written = lw.export(path, folder, name="m", target=target, **fixed, **(streaming or {}))
    is_foreign = written.target == "neon" and platform.machine() == "x86_64"
    compiler = ["aarch64-linux-gnu-gcc", "-static"] if is_foreign else ["cc"]
    example = ["qemu-aarch64-static"] * is_foreign + ["./example"]
    run = partial(subprocess.run, cwd=folder, stdout=subprocess.DEVNULL)
    run([*compiler, "example.c", "m.o", "-lm", "-o", "example"], check=True)
    passes = run(example).returncode == 0

    header = written.header.read_text()
    inputs, outputs = tensors(header, "in"), tensors(header, "out")
    pieces = [feeds[x] for x, _, axis in inputs if axis is None]
    if timed := [time_first(feeds[x], axis) for x, _, axis in inputs if axis is not None]:
        pieces.append(np.hstack([x.reshape(len(x), -1) for x in timed]))
    (folder / "in").write_bytes(b"".join(piece.tobytes() for piece in pieces))
    files = [f"out{index}" for index in range(len(outputs))]
    run([*example, "in", *files], check=True)
    is_timed = seconds and not is_foreign
    with patch.dict(os.environ, {"LOOPWISE_TARGET": written.target} if is_timed else {}):
        expected, call = in_python(path, feeds, fixed, streaming, inputs, outputs)
    error = max(
        np.abs(np.fromfile(folder / file, y.dtype).reshape(y.shape) - y).max()
        / np.abs(y).max(initial=1)
        for file, y in zip(files, expected, strict=True)
    )

    times = ["", ""]
    if is_timed:
        for _ in range(WARM_UP_CALLS if streaming else 1):
            call()
        in_c = seconds_in_c(folder, header, streaming is not None, seconds)
        times = [f"{t * 1e6:.1f}" for t in (in_c, median_seconds({"call": call}, seconds)["call"])]
    sizes = [f"{n / 1000:,.0f}" for n in (written.object.stat().st_size, written.memory_bytes)]
    cells = [title, "passes" if passes else "FAILS", f"{error:.0e}", *sizes, *times]
    print(f"| {' | '.join(cells)} |", flush=True)
    return passes and error <= 1e-4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target")
    parser.add_argument("--seconds", type=float, default=1.0)
    arguments = parser.parse_args()
    print("| model | test vector | error | object (kB) | memory (kB) | C (µs) | Python (µs) |")
    print("| --- " * 7 + "|")
    verdicts = []
    for case in cases():
        if not arguments.names or not set(arguments.names).isdisjoint(re.findall(r"\w+", case[0])):
            with tempfile.TemporaryDirectory() as folder:
                verdicts.append(measure(Path(folder), arguments.target, arguments.seconds, *case))
    print(f"\n{sum(verdicts)} of {len(verdicts)} agree with Python.")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
