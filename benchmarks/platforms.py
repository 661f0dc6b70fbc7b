"""The six steps on other machines: in Node beside onnxruntime-web, and on two Cortex-M boards.

    npm install --prefix FOLDER onnxruntime-web
    python benchmarks/platforms.py --node FOLDER [--seconds 1] [NAME ...]
    python benchmarks/platforms.py --boards [NAME ...]

The boards are emulated, so they give instructions and not time. They need what the tests do.
"""

import argparse
import json
import statistics
import sys
import tempfile
import zlib
from pathlib import Path

from workloads import DATA

import loopwise as lw

sys.path.append(str(Path(__file__).parents[1]))
from tests.platforms import PLATFORMS, build, emulate, succeeds, tensors

# Under `-icount shift=0` an instruction takes a nanosecond, and SysTick counts the board's clock.
INSTRUCTIONS_A_TICK = {"cortex-m4": 1000 / 25, "cortex-m55": 1000 / 32}
COUNTER = """
#include <stdio.h>
#include <stdlib.h>
#include "m.h"

static void *noise(size_t count) {{
    float *x = malloc(4 * count);
    for (size_t i = 0; i < count; i++) x[i] = (rand() % 2001 - 1000) / 1000.0f;
    return x;
}}

int main(void) {{
    volatile uint32_t *systick = (uint32_t *)0xE000E010;
    void *memory = malloc(M_MEMORY_BYTES), *a[] = {{{arrays}}};
    int status = m_init(memory, M_MEMORY_BYTES);
    systick[1] = 0xFFFFFF, systick[2] = 0, systick[0] = 5;
    uint32_t start = systick[2];
    status |= m_run(memory, {arguments});
    printf("%lu\\n", (unsigned long)((start - systick[2]) & 0xFFFFFF));
    return status;
}}
"""


def exported(name, facts, folder, target):
    fixed = {key: facts[key] for key in ("shapes", "constants")}
    return lw.export(DATA / "models" / f"{name}.onnx", folder, name="m", target=target, **fixed)


def on_board(name, facts, folder, board):
    written, platform = exported(name, facts, folder, board), PLATFORMS[board]
    shapes = [shape for side in ("in", "out") for _, _, shape, _ in tensors(written, side)]
    source = COUNTER.format(
        arrays=", ".join(f"noise({'*'.join(map(str, [1, *shape]))})" for shape in shapes),
        arguments=", ".join(f"a[{at}]" for at in range(len(shapes))),
    )
    (folder / "count.c").write_text(source)
    ticks = int(emulate(platform, build(written, platform, folder / "count.c")).split()[-1])
    sizes = written.flash_bytes, written.memory_bytes, written.stack_bytes
    return [
        f"{ticks * INSTRUCTIONS_A_TICK[board] / 1000:,.0f}",
        *(f"{n / 1000:,.1f}" for n in sizes),
    ]


def in_node(name, facts, folder, packages, seconds):
    """The cells of a row, and the gain."""
    written = exported(name, facts, folder, "wasm")
    job = {"model": str(DATA / "models" / f"{name}.onnx"), "seconds": seconds, **facts}
    job |= {"ours": str(folder / "m.mjs"), "packages": str(packages.resolve())}
    found = json.loads(succeeds("node", Path(__file__).with_suffix(".mjs"), json.dumps(job)))
    assert found["error"] < 1e-4, found
    gain, size = found["theirs"] / found["ours"], len(zlib.compress(written.object.read_bytes()))
    times = [f"{found[key] * 1e3:,.1f}" for key in ("ours", "theirs")]
    starts = [f"{found[key]:,.0f}" for key in ("ourStart", "theirStart")]
    return [*times, f"{gain:.1f}x", *starts, f"{size / 1e6:.2f}"], gain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--node", type=Path, metavar="FOLDER")
    where.add_argument("--boards", action="store_true")
    parser.add_argument("--seconds", type=float, default=1.0)
    arguments = parser.parse_args()
    if arguments.boards:
        each = "thousand instructions", "flash (kB)", "RAM", "stack"
        columns = [f"{board}: {each[0]} | {' | '.join(each[1:])}" for board in INSTRUCTIONS_A_TICK]
    else:
        columns = [
            "loopwise (µs) | onnxruntime-web | gain | first result (ms) | theirs | MB, zipped"
        ]
    head, gains = " | ".join(["model", *columns]), []
    print(f"| {head} |\n{'| --- ' * (head.count('|') + 1)}|")
    for name, facts in json.loads((DATA / "models" / "models.json").read_text()).items():
        if arguments.names and name not in arguments.names:
            continue
        with tempfile.TemporaryDirectory() as folder:
            given = name, facts, Path(folder)
            if arguments.boards:
                cells = [cell for board in INSTRUCTIONS_A_TICK for cell in on_board(*given, board)]
            else:
                cells, gain = in_node(*given, arguments.node, arguments.seconds)
                gains.append(gain)
        print(f"| {' | '.join([name, *cells])} |", flush=True)
    if gains:
        print(f"\nGeometric mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x")


if __name__ == "__main__":
    main()
