"""An exported audio model on blocks of random sizes, as a plug-in host gives them, from C.

    python benchmarks/blocks.py [--target avx2] [MODEL]

MODEL takes and gives mono samples, and is `amp-wavenet` by default.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from workloads import DATA

import loopwise as lw

FIXED = 64
TIMER = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "m.h"

int main(void) {{
    static float x[1024], y[1024];
    static char memory[M_MEMORY_BYTES];
    double best = 1;
    m_range valid;
    for (int i = 0; i < 1024; i++) x[i] = rand() * 2.0 / RAND_MAX - 1;
    int status = m_init(memory, sizeof memory);
    for (int round = 0; round < 12; round++) {{
        size_t samples = 0;
        clock_t start = clock();
        while (clock() - start < CLOCKS_PER_SEC / 20)
            for (int i = 0; i < 50; i++) {{
                size_t frames = {frames};
                status |= {call};
                samples += frames;
            }}
        double seconds = (double)(clock() - start) / CLOCKS_PER_SEC / samples;
        best = seconds < best ? seconds : best;
    }}
    printf("%g", best);
    return status;
}}
"""
PUSH, PROCESS = "m_push(memory, x, y, &valid)", "m_process(memory, frames, x, y, &valid.count)"
COLUMNS = {
    "`push`": ("M_CHUNK", PUSH),
    "`process`, 1 to 512 at random": ("1 + rand() % 512", PROCESS),
    "1 to 32": ("1 + rand() % 32", PROCESS),
}


def seconds_a_sample(folder, frames, call):
    (folder / "timer.c").write_text(TIMER.format(frames=frames, call=call))
    subprocess.run(["cc", "-O2", "timer.c", "m.o", "-o", "timer"], cwd=folder, check=True)
    return float(subprocess.run([folder / "timer"], check=True, capture_output=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DATA / "cases" / "amp-wavenet.onnx")
    parser.add_argument("--target", default="avx2")
    arguments = parser.parse_args()
    print(f"| `chunk` (ns a sample) | {' | '.join(COLUMNS)} |\n{'| --- ' * (len(COLUMNS) + 1)}|")
    for chunk in (FIXED, 1):
        with tempfile.TemporaryDirectory() as folder:
            lw.export(arguments.model, folder, name="m", target=arguments.target, chunk=chunk)
            times = [seconds_a_sample(Path(folder), *each) for each in COLUMNS.values()]
        print(f"| {chunk} | {' | '.join(f'{t * 1e9:,.0f}' for t in times)} |", flush=True)


if __name__ == "__main__":
    main()
