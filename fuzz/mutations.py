"""Damages model files. Each must then give a LoopwiseError or a run, and nothing else."""

import random
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import loopwise as lw
from fuzz import campaign
from fuzz.cases import make_case, standard_cases
from fuzz.damage import damage_bytes, damage_fields, damage_text
from fuzz.guards import guarded
from fuzz.worker import Died, Verdict, Worker, may_run_long, raw_error
from tests.frontends.test_kaldi import NETWORKS
from tests.rewrite.checks import feeds_for
from tests.support import noise

_TRAPS = sorted((Path(__file__).parents[1] / "tests" / "traps").glob("*.onnxtxt"))
ORIGINS = ("small", "rules", "cells", "stream layers", "stream graph", "stream steps", "trap")
FORMS = {
    "onnx fields": (damage_fields, ".onnx", 10),
    "onnx bytes": (damage_bytes, ".onnx", 3),
    "onnx text": (damage_text, ".onnxtxt", 3),
    "kaldi bytes": (damage_bytes, ".mdl", 1),
    "kaldi text": (damage_text, ".mdl", 2),
}
_MOST_FED = 1 << 20


class Mutant(NamedTuple):
    data: bytes
    suffix: str
    feeds: dict  # Those of the intact model.
    request: dict


def _intact(form, origins, seed, choose):
    suffix = FORMS[form][1]
    if suffix == ".mdl":
        network = choose.choice(list(NETWORKS.values()))
        is_binary = form == "kaldi bytes" or choose.random() < 0.3
        data = network.file(binary=is_binary, transitions=choose.random() < 0.3)
        return Mutant(data, suffix, {"input": noise(20, 3)}, {"time": {"input": 0}})
    if (origin := choose.choice(origins)) == "trap":
        model = onnx.parser.parse_model(choose.choice(_TRAPS).read_text())
        feeds, request = feeds_for(model, 3), {}
    else:
        case = make_case(origin, seed)
        model, feeds, request = case.model, case.feeds[0], case.request
    data = (
        onnx.printer.to_text(model).encode() if suffix == ".onnxtxt" else model.SerializeToString()
    )
    return Mutant(data, suffix, feeds, request)


def make_mutant(form, origins, seed):
    choose = random.Random(f"mutant {seed}")
    intact = _intact(form, origins, seed, choose)
    data, changes = intact.data, choose.choice((1, 1, 1, 2, 3))
    for _ in range(10 * changes):
        with suppress(Exception):  # Not every change can be made to every file.
            data, changes = FORMS[form][0](data, choose), changes - 1
        if not changes:
            break
    return intact._replace(data=data)


def _feeds(inputs, intact):
    """The intact model's where they still fit, and else ones of the declared shape."""
    feeds = {}
    for each in inputs:
        x = intact.get(each.name, np.ones([5] * len(each.shape or ())))
        sizes = zip(each.shape or (), [*x.shape, *[5] * len(each.shape or ())], strict=False)
        shape = [n if isinstance(n, int) else given for n, given in sizes]
        if (
            each.dtype.char in "?bBhHiIlLefd"
            and np.prod(np.maximum(shape, 1), dtype=float) < _MOST_FED
        ):
            feeds[each.name] = np.resize(x, shape).astype(each.dtype)
    return feeds


def _optimize(path, mutant, guards):
    lw.optimize_file(path, path.with_name("optimized.onnx"))


def _compile(path, mutant, guards):
    with warnings.catch_warnings(
        record=True, action="always", category=lw.ReferenceWarning
    ) as slow:
        model = lw.compile(path)
    # A damaged condition can make a Loop endless, and onnx.reference takes its own time.
    with may_run_long(b"Loop" in mutant.data or bool(slow)):
        model.run(guards.feeds(_feeds(model.inputs, mutant.feeds)))


def _stream(path, mutant, guards):
    stream = lw.stream(path, **mutant.request)
    with may_run_long(b"Loop" in mutant.data):
        stream.push(guards.feeds(_feeds(stream.inputs, mutant.feeds)))
        stream.flush()


def _to_streaming(path, mutant, guards):
    lw.to_streaming(path, **mutant.request)


def judge(mutant):
    ways = [_optimize, _compile, *[_stream, _to_streaming] * bool(mutant.request)]
    verdict = Verdict("rejected")
    with tempfile.TemporaryDirectory() as folder, guarded(0) as guards:
        path = Path(folder, "model").with_suffix(mutant.suffix)
        path.write_bytes(mutant.data)
        for way in ways:
            try:
                way(path, mutant, guards)
            except lw.LoopwiseError:
                continue
            except Exception as error:
                return raw_error(error)
            verdict = verdict if way is _optimize else Verdict("ran")
        return verdict if guards.are_intact() else Verdict("overwrite", "a canary has changed")


def try_mutant(worker, form, origins, number, folder):
    try:
        mutant = worker.call(make_mutant, form, origins, number)
    except Died:
        return Verdict("not made")
    verdict = worker.verdict(judge, mutant)
    if verdict.kind in campaign.FAULTS:
        folder.mkdir(parents=True, exist_ok=True)
        stem = folder / f"mutant-{number}"
        stem.with_suffix(mutant.suffix).write_bytes(mutant.data)
        stem.with_suffix(".log").write_text(f"{mutant.request}\n{verdict.kind}: {verdict.detail}\n")
    return verdict


def main():
    flags = campaign.arguments(__doc__).parse_args()
    worker, origins = Worker(seconds=30, memory=2 << 30), (*ORIGINS, *["standard"] * 7)
    standard_cases()  # Once, for all workers.

    def numbered(number):
        shares = [share for *_, share in FORMS.values()]
        form = random.Random(f"form {number}").choices(list(FORMS), shares)[0]
        return form, try_mutant(worker, form, origins, number, flags.out)

    return campaign.run(flags, worker, numbered)


if __name__ == "__main__":
    sys.exit(main())
