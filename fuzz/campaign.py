"""What the fuzzers share: their flags, their clock and their summary."""

import argparse
import itertools
import time
from collections import Counter
from pathlib import Path

FAULTS = ("wrong", "overwrite", "refused", "traceback", "crash", "hang")
_FRESH_WORKER_EVERY = 200


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument(
        "--seed", type=int, default=0, help="campaigns of other seeds share no case"
    )
    parser.add_argument("--case", type=int, nargs="+", help="run only the cases of these numbers")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="where faults go")
    return parser


def headline(verdict):
    return verdict.detail.partition("\n")[0][:160]


def run(flags, worker, try_case):
    """`try_case(number)` gives a row's name and a verdict. Returns the exit status."""
    end = time.monotonic() + 60 * flags.minutes
    counts = Counter()
    try:
        for number in flags.case or itertools.count(flags.seed * 10**7):
            if number % _FRESH_WORKER_EVERY == 0:
                worker.stop()
            row, verdict = try_case(number)
            counts[row, verdict.kind] += 1
            if flags.case or verdict.kind in FAULTS:
                detail = verdict.detail if flags.case else headline(verdict)
                print(f"case {number} ({row}): {verdict.kind}: {detail}", flush=True)
            if time.monotonic() > end and not flags.case:
                break
    except KeyboardInterrupt:
        pass
    finally:
        worker.stop()
    for row in sorted({row for row, _ in counts}):
        found = [f"{n:,} {kind}" for (name, kind), n in counts.most_common() if name == row]
        print(f"{row:>14}: {', '.join(found)}")
    faults = sum(n for (_, kind), n in counts.items() if kind in FAULTS)
    print(
        f"{counts.total():,} cases, {faults:,} faults" + f", written to {flags.out}" * bool(faults)
    )
    return int(bool(faults))
