"""In-place updates on random graphs, beside PyTensor if it is installed.

From the repository's root: python -m benchmarks.memory
"""

import importlib.util
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import loopwise as lw
from loopwise import pipeline
from loopwise.cli.stopwatch import format_seconds
from loopwise.schedule.memory import planning as memory
from tests.schedule.graphs import random_model, random_steps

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


if __name__ == "__main__":
    columns = "nodes", "mode", "in place", "the pass", "all memory planning", "all of `lw.plan`"
    row(*columns)
    row(*["---"] * len(columns))
    for mode in ("incremental", "fast", "full"):
        random_row(2000, mode)
    for mode in ("regular", "fast") if importlib.util.find_spec("pytensor") else ():
        pytensor_row(2000, mode)
    for count in (10_000, 100_000):
        random_row(count, "incremental")
