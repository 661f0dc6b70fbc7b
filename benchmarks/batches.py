"""Many streams in one call, beside the same streams pushed one by one.

    python benchmarks/batches.py [--seconds 1] [--members 4 16 64] [NAME ...]

Each push gives each stream one chunk, or one step. All run on one thread, called from Python.
"""

import argparse
import json
from functools import partial

from workloads import DATA, noise

import loopwise as lw
from loopwise.cli.stopwatch import median_seconds

WARM_UP_PUSHES = 20


def streams():
    """The name of each model, how to make its stream, and the feeds of one push."""
    for name, facts in json.loads((DATA / "models/models.json").read_text()).items():
        if state := facts["state"]:
            shapes = facts["shapes"]
            feeds = {key: noise([1, *shape]) for key, shape in shapes.items() if key not in state}
            options = {"state": state, "shapes": shapes, "constants": facts["constants"]}
            yield name, partial(lw.stream, DATA / f"models/{name}.onnx", **options), feeds
    for name, facts in json.loads((DATA / "streams/streams.json").read_text()).items():
        if facts["streamable"]:
            chunk = facts["chunk"]
            feeds = {"x": noise([chunk if size == "T" else size for size in facts["inputs"]["x"]])}
            yield name, partial(lw.stream, DATA / f"streams/{name}.onnx", chunk=chunk), feeds


def measure(stream, feeds, members, seconds):
    pushes = {key: {name: x.copy() for name, x in feeds.items()} for key in range(members)}
    own, batch = {key: stream.fork() for key in pushes}, stream.batch()
    calls = {
        "alone": lambda: {key: own[key].push(each) for key, each in pushes.items()},
        "batch": partial(batch.push, pushes),
    }
    for call in [*calls.values()] * WARM_UP_PUSHES:
        call()
    times = median_seconds(calls, seconds)
    alone, together = (times[name] / members * 1e6 for name in calls)
    return f"{alone:.1f} → {together:.1f} µs, {alone / together:.1f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--members", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--seconds", type=float, default=1.0)
    arguments = parser.parse_args()
    print("| model | " + " | ".join(f"{count} streams" for count in arguments.members) + " |")
    print("| --- " * (1 + len(arguments.members)) + "|")
    for name, make, feeds in streams():
        if not arguments.names or name in arguments.names:
            stream = make(threads=1)
            cells = (measure(stream, feeds, n, arguments.seconds) for n in arguments.members)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
