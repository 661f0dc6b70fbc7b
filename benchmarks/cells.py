"""The time for a sample of each small recurrent cell, exported to C and called from C.

    python benchmarks/cells.py [--target avx2] [--seconds 1] [NAME ...]

It needs only `lw.export`, so PYTHONPATH may name the source of an older version.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

from workloads import DATA

import loopwise as lw

CHUNKS = (1, 64)


def seconds_a_sample(path, chunk, target, seconds):
    # Older versions lack the stopwatch that `exported` imports to time Python, which is not needed.
    sys.modules.setdefault("loopwise.cli.stopwatch", Mock())
    from exported import seconds_in_c

    with tempfile.TemporaryDirectory() as folder:
        written = lw.export(path, folder, name="m", target=target, chunk=chunk)
        return seconds_in_c(Path(folder), written.header.read_text(), True, seconds) / chunk


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="avx2")
    parser.add_argument("--seconds", type=float, default=1.0)
    arguments = parser.parse_args()
    print(f"| cell | {' | '.join(f'chunk {chunk} (ns a sample)' for chunk in CHUNKS)} |")
    print("| --- " * (len(CHUNKS) + 1) + "|")
    for path in sorted((DATA / "cells").glob("*.onnx")):
        if not arguments.names or path.stem in arguments.names:
            times = [seconds_a_sample(path, n, arguments.target, arguments.seconds) for n in CHUNKS]
            print(f"| {path.stem} | {' | '.join(f'{t * 1e9:.1f}' for t in times)} |", flush=True)


if __name__ == "__main__":
    main()
