"""The figures of docs/memory.md. From the repository's root: python -m benchmarks.memory DATA"""

import argparse
import importlib.util
import json
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import loopwise as lw
from loopwise import pipeline
from loopwise.cli.stopwatch import format_seconds, median_seconds
from loopwise.schedule.memory import planning as memory
from tests.schedule.graphs import random_model, random_steps

MODES = ("incremental", "fast", "full")
SETTINGS = {mode: {"cycle_detection": mode} for mode in MODES} | {"off": {"skip": "inplace"}}
STEPS = [(pipeline, "update_in_place"), (memory, "choose_in_place"), (pipeline, "plan_memory")]


@contextmanager
def timed_steps():
    seconds = Counter()

    def timed(function, *args):
        start = time.process_time()
        result = function(*args)
        seconds[function.__name__] += time.process_time() - start
        return result

    with ExitStack() as stack:
        for module, name in STEPS:
            stack.enter_context(
                mock.patch.object(module, name, partial(timed, getattr(module, name)))
            )
        yield seconds


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def random_row(count, mode):
    model = random_model(count)
    with timed_steps() as seconds:
        start = time.process_time()
        plan = lw.plan(model, skip="fuse", cycle_detection=mode)
        whole = time.process_time() - start
    in_place = seconds["update_in_place"] + seconds["choose_in_place"]
    planning = seconds["update_in_place"] + seconds["plan_memory"]
    share = f"{plan.inplace:,} of {plan.kernels:,} ({plan.inplace / plan.kernels:.0%})"
    row(f"{count:,}", mode, share, *map(format_seconds, (in_place, planning, whole)))


def pytensor_row(count, mode):
    import pytensor
    import pytensor.tensor as pt
    from pytensor.compile.function.types import Supervisor
    from pytensor.graph.destroyhandler import DestroyHandler
    from pytensor.graph.fg import FunctionGraph
    from pytensor.tensor.elemwise import Elemwise
    from pytensor.tensor.rewriting.elemwise import InplaceElemwiseOptimizer

    ops = {"Tanh": pt.tanh, "Sigmoid": pt.sigmoid, "Softsign": pt.arctan, "Add": pt.add}
    ops |= {"Sub": pt.sub, "Mul": pt.mul, "Transpose": pt.transpose, "Reverse": lambda x: x[::-1]}
    steps, unread = random_steps(count, 0)
    values = [pt.fmatrix()]
    for op, operands in steps:
        values.append(ops[op](*(values[operand] for operand in operands)))
    with pytensor.config.change_flags(cycle_detection=mode):
        graph = FunctionGraph(values[:1], [values[value] for value in unread])
        graph.attach_feature(Supervisor(graph.inputs))
        graph.attach_feature(DestroyHandler())
        start = time.process_time()
        InplaceElemwiseOptimizer().rewrite(graph)
        seconds = time.process_time() - start
    ops = [node.op for node in graph.apply_nodes if isinstance(node.op, Elemwise)]
    done = sum(bool(op.destroy_map) for op in ops)
    share = f"{done:,} of {len(ops):,} ({done / len(ops):.0%})"
    row(f"{count:,}", f"PyTensor {mode}", share, format_seconds(seconds), "", "")


def random_graphs(_):
    header("nodes", "mode", "in place", "the pass", "all memory planning", "all of `lw.plan`")
    for mode in MODES:
        random_row(2000, mode)
    if importlib.util.find_spec("pytensor"):
        for mode in ("regular", "fast"):
            pytensor_row(2000, mode)


def scaling(_):
    header("nodes", "mode", "in place", "the pass", "all memory planning", "all of `lw.plan`")
    for count in (1000, 10_000, 100_000):
        random_row(count, "incremental")


def models(data):
    """The path, shapes and constants of each."""
    found = {}
    for name, facts in json.loads((data / "models" / "models.json").read_text()).items():
        found[name] = data / "models" / f"{name}.onnx", facts["shapes"], facts["constants"]
    for name, facts in json.loads((data / "streams" / "streams.json").read_text()).items():
        length = facts["minimum"] + 10 * facts["chunk"] // facts["multiple"] * facts["multiple"]
        shapes = {k: [length if n == "T" else n for n in v] for k, v in facts["inputs"].items()}
        found[name] = data / "streams" / f"{name}.onnx", shapes, {}
    return found


def arenas(data):
    header("model", "kernels", "in place", "arena", "live", "arena without both passes")
    for name, (path, shapes, constants) in models(data).items():
        plan, off = (
            lw.plan(path, shapes=shapes, constants=constants, skip=skip)
            for skip in (None, "inplace,order")
        )
        sizes = (plan.arena_bytes, plan.live_bytes, off.arena_bytes)
        row(name, plan.kernels, plan.inplace, *(f"{size:,}" for size in sizes))


def modes(data):
    header("model", "mode", "in place", "arena", "compile", "run")
    for name in ("tcn", "gtcrn"):
        path, shapes, _ = models(data)[name]
        random = np.random.default_rng(0)
        feeds = {key: random.standard_normal(shape, np.float32) for key, shape in shapes.items()}
        runs, compiles = {}, {}
        lw.compile(path, shapes=shapes, cache=False)  # The first mode must not pay for imports.
        for mode, options in SETTINGS.items():
            start = time.perf_counter()
            runs[mode] = partial(
                lw.compile(path, shapes=shapes, threads=1, cache=False, **options).run, feeds
            )
            compiles[mode] = time.perf_counter() - start
        for mode, seconds in median_seconds(runs, 1.0).items():
            plan = lw.plan(path, shapes=shapes, **SETTINGS[mode])
            times = map(format_seconds, (compiles[mode], seconds))
            row(name, mode, f"{plan.inplace} of {plan.kernels}", f"{plan.arena_bytes:,}", *times)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (arenas, modes, random_graphs, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds models/ and streams/")
    parser.add_argument("--only", choices=tables)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else tables:
        tables[name](arguments.data)
