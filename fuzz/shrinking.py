"""Makes a failing case as small as it can be while it still fails."""

import time
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from fuzz.jitter import copied
from fuzz.judging import all_values, judge
from fuzz.worker import Died

_SECONDS = 90


def shrunk(case, verdict, worker):
    """The smaller case and its verdict. A dispute may turn out to be a fault, or no fault."""
    end = time.monotonic() + _SECONDS
    kinds = {verdict.kind, "wrong"} if verdict.kind == "disputed" else {verdict.kind}
    is_smaller = True
    while is_smaller:
        is_smaller = False
        for candidate in _candidates(case, worker):
            if time.monotonic() > end:
                return case, verdict
            found = worker.verdict(judge, candidate)
            if found.kind in kinds and (found.kind == "wrong" or verdict.kind != "wrong"):
                case, verdict, is_smaller = candidate, found, True
                break
    return case, verdict


def _candidates(case, worker):
    graph = case.model.graph
    for number in range(len(case.feeds)) if len(case.feeds) > 1 else ():
        yield replace(case, feeds=[case.feeds[number]])
    for number in range(len(case.feeds)) if len(case.feeds) > 2 else ():
        yield replace(case, feeds=case.feeds[:number] + case.feeds[number + 1 :])
    try:
        runs = [worker.call(all_values, case, number)[0] for number in range(len(case.feeds))]
    except Died:
        return
    feeders = list(case.request.get("state", {}).values())
    results = [name for node in graph.node if node.op_type != "Constant" for name in node.output]
    results = [name for name in results if isinstance(runs[0].get(name), np.ndarray)]
    for name in results:
        candidate = _cut(case, runs, [name, *feeders], None)
        if name not in feeders and _size(candidate) < _size(case):
            yield candidate
    outputs = [info.name for info in graph.output]
    for name in reversed(results) if not case.request else ():
        if name not in outputs:
            candidate = _cut(case, runs, outputs, name)
            if _size(candidate) < _size(case):
                yield candidate
    if case.is_eager:
        yield replace(case, is_eager=False)
    for name in case.options:
        yield replace(case, options={n: item for n, item in case.options.items() if n != name})


def _size(case):
    return len(case.model.graph.node), len(case.model.graph.output)


def _read_by(node):
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return {*node.input, *(name for each in inner for name in _read_by(each))}


def _cut(case, runs, outputs, fed):
    """The part of the model that gives `outputs`, with the value `fed` made an input."""

    def declared(name):
        sizes = zip(*(values[name].shape for values in runs), strict=True)
        shape = [n[0] if len(set(n)) == 1 else None for n in sizes] if name == fed else None
        code = helper.np_dtype_to_tensor_dtype(runs[0][name].dtype)
        return helper.make_tensor_value_info(name, code, shape)

    graph, needed, nodes = case.model.graph, set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output) and fed not in node.output:
            needed |= _read_by(node)
            nodes.append(node)
    inputs = [info for info in graph.input if info.name in needed or case.request]
    inputs += [declared(fed)] if fed else []
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    model = copied(case.model)
    results = list(map(declared, outputs))
    model.graph.CopyFrom(helper.make_graph(nodes[::-1], "case", inputs, results, weights))
    if case.request:
        return replace(case, model=model)
    return replace(case, model=model, feeds=[{i.name: run[i.name] for i in inputs} for run in runs])


def write_case(case, verdict, stem):
    """The model as ONNX text, with its settings in comments, and the feeds beside it."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    shapes = [{name: list(x.shape) for name, x in feeds.items()} for feeds in case.feeds]
    notes = [
        f"{case.way} {case.request | case.options} on {case.target}" + ", eager" * case.is_eager,
        f"feeds: {shapes}",
        *f"{verdict.kind}: {verdict.detail}".splitlines(),
    ]
    text = "".join(f"# {note}\n" for note in notes) + onnx.printer.to_text(case.model)
    stem.with_suffix(".onnxtxt").write_text(text)
    arrays = {f"{at}.{name}": x for at, feeds in enumerate(case.feeds) for name, x in feeds.items()}
    np.savez(stem.with_suffix(".npz"), **arrays)
