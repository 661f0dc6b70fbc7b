"""A case is a model, its feeds, and a way to take it through loopwise."""

import random
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuzz.graphs import Graph
from fuzz.signals import with_events
from fuzz.worker import reference_at_work
from loopwise.pipeline import PASSES
from loopwise.targets.native import runnable_targets
from tests.node_cases import as_array, excuse, node_cases
from tests.platforms import PLATFORMS
from tests.recurrence.cells import CELLS, cell
from tests.rewrite.checks import feeds_for
from tests.rewrite.random_models import random_model
from tests.runtime.step_models import ROOM, UPDATES, cached_layers, tokens
from tests.streaming.networks import Network as StreamingNetwork
from tests.support import noise


@dataclass(frozen=True)
class Case:
    way: str  # "optimize", "compile", "stream", "to_streaming" or "export".
    model: onnx.ModelProto
    feeds: list  # Of each run. One Model or Stream takes them all.
    request: dict = field(default_factory=dict)  # The keywords that say how to stream.
    options: dict = field(default_factory=dict)
    target: str = ""  # For an export, its platform.
    is_eager: bool = False  # Small kernels use threads and blocks as large ones do.
    seed: int = 0  # Decides where the input of a stream is cut.


def _graph(style):
    def make(seed, choose):
        graph = Graph(seed, style)
        is_native = style == "large" or choose.random() < 0.75
        return Case("compile" if is_native else "optimize", graph.model, graph.feeds)

    return make


def _convolutions(seed, choose):
    graph = Graph(seed, "convolutional")
    if choose.random() < 0.75:
        return Case("compile", graph.model, graph.feeds, is_eager=True)
    model = graph.build([graph.model.graph.output[0].name])
    return replace(_over_time(model, graph.feeds, choose), is_eager=True)


def _rule_chains(seed, choose):
    model = random_model(seed)
    feeds = [feeds_for(model, size) for size in choose.sample((1, 2, 3, 9, 20), 3)]
    return Case(choose.choice(("optimize", "compile")), model, feeds)


def _cell(seed, choose):
    width = choose.choice((1, 3, 8, 17, 40, 64))
    name = choose.choice([name for name in CELLS if name != "convolutional"])
    model = cell(CELLS[name], choose.choice((18, 21)), width)
    lengths = choose.sample((1, 2, 3, 7, 24, 25, 100, 700), 3)
    feeds = [{"x": noise(length, 2, width, seed=seed)} for length in lengths]
    way = choose.choice(("optimize", "compile", "stream"))
    if way != "stream":
        return Case(way, model, feeds)
    del model.graph.output[:-1]
    return Case(way, model, feeds, {"time": {"x": 0}, "chunk": choose.choice((1, 3, 16))})


def _over_time(model, feeds, choose):
    time = {name: x.ndim - 1 for name, x in feeds[0].items()}
    request = {"time": time, "chunk": choose.choice((None, None, 12, 24, 48))}
    if choose.random() < 1 / 3:  # Long pushes then run many chunks at once.
        request["capacity"] = 1000
    return Case(
        choose.choice(("stream", "stream", "stream", "to_streaming")), model, feeds, request
    )


def _layers_over_time(seed, choose):
    model = StreamingNetwork(seed, may_be_unlimited=True).model
    # ONNX Runtime pools too short an input against the standard.
    pools = any(node.op_type.endswith("Pool") for node in model.graph.node)
    lengths = [choose.randint(60 if pools else 1, 150), 144, choose.choice((72, 216, 432))]
    return _over_time(model, [{"x": noise(1, 2, n, seed=seed)} for n in lengths], choose)


def _graph_over_time(seed, choose):
    graph = Graph(seed, "timed")
    return _over_time(graph.build([graph.model.graph.output[0].name]), graph.feeds, choose)


def _windows(seed, choose):
    graph, hop = Graph(seed, "timed", is_static=True), choose.choice((1, 2, 4, 6, 12))
    extra = choose.randint(0, 5 * hop)
    feeds = {
        name: graph.values(x.dtype, (*x.shape[:-1], x.shape[-1] + extra))
        for name, x in graph.feeds[0].items()
    }
    time = {name: x.ndim - 1 for name, x in feeds.items()}
    return Case("stream", graph.model, [feeds], {"time": time, "hop": hop})


def _steps(seed, choose):
    """The input "x" becomes the sum of a state and a frame."""
    graph = Graph(seed, "small", is_static=True)
    model, shape = graph.model, graph.declared["x"]
    next(info for info in model.graph.input if info.name == "x").name = "frame"
    model.graph.input.append(helper.make_tensor_value_info("state", 1, shape))
    model.graph.output.append(helper.make_tensor_value_info("next", 1, shape))
    model.graph.node.insert(0, helper.make_node("Add", ["frame", "state"], ["x"]))
    model.graph.node.append(helper.make_node("Tanh", [graph.twin("x")], ["next"]))
    runs = []
    for count in choose.sample((1, 2, 5, 9), 2):
        held = {name: np.stack([x] * count) for name, x in graph.feeds[0].items() if name != "x"}
        runs.append({**held, "frame": graph.values(np.float32, (count, *shape))})
    return Case("stream", model, runs, {"state": {"state": "next"}})


def _caches(seed, choose):
    """A decoder's step, whose caches grow or are written in place."""
    update = choose.choice([name for name in UPDATES if name != "a ring"])
    flags = {name: choose.random() < 0.3 for name in ("is_stacked", "reads_old")}
    (model, pairs), count = cached_layers(update, **flags), choose.choice((1, 1, 2, 3))
    runs = []
    for steps in choose.sample(range(1, ROOM // count + 1), 2):
        each = [tokens(count, at * count, choose.randrange(4)) for at in range(steps)]
        runs.append({name: np.stack([step[name] for step in each]) for name in each[0]})
        runs[-1]["x"] *= noise(steps, 1, 1, count, 1, seed=seed)
    return Case("stream", model, runs, {"state": pairs, "capacity": choose.choice((ROOM, 300))})


@cache
def standard_cases():
    """ONNX's own cases that take and give ordinary tensors, and draw nothing, by operator."""

    def is_plain(case):
        arrays = [as_array(item) for side in case.data_sets[0] for item in side]
        are_plain = all(
            isinstance(x, np.ndarray) and x.dtype.isbuiltin == 1 and x.dtype.char in "?bBhHiIlLfd"
            for x in arrays
        )
        return are_plain and not excuse(case) and "random" not in case.name

    groups = {}
    for case in filter(is_plain, node_cases()):
        nodes = case.model.graph.node
        name = nodes[0].op_type if len(nodes) == 1 else f"expanded {case.name.split('_')[1]}"
        groups.setdefault(name, []).append(case)
    return list(groups.values())


def _standard(seed, choose):
    """With some inputs made constant, and the floats of the first one shuffled."""
    case = choose.choice(choose.choice(standard_cases()))
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = min(model.ir_version, 10)
    feeds = {}
    for at, (info, item) in enumerate(
        zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    ):
        x = as_array(item)
        if at == 0 and x.dtype.kind == "f" and x.ndim:
            x = np.random.default_rng(seed).permuted(x)
        if choose.random() < 0.4:
            model.graph.input.remove(info)
            model.graph.initializer.append(numpy_helper.from_array(x, info.name))
        else:
            feeds[info.name] = x
    return Case(choose.choice(("optimize", "compile", "compile")), model, [feeds])


# Each source of cases, and its share of them.
SOURCES = {
    "small": (_graph("small"), 8),
    "special": (_graph("special"), 4),
    "large": (_graph("large"), 2),
    "convolutions": (_convolutions, 2),
    "rules": (_rule_chains, 1),
    "cells": (_cell, 1),
    "standard": (_standard, 2),
    "stream layers": (_layers_over_time, 2),
    "stream graph": (_graph_over_time, 3),
    "stream windows": (_windows, 1),
    "stream steps": (_steps, 1),
    "stream caches": (_caches, 0.5),
}
_PLATFORMS = [name for name in (*PLATFORMS, "wasm", "wasm") if not PLATFORMS[name].missing]
_EVENTFUL = {"convolutions": 0.9, "large": 0.6, "special": 0, "standard": 0, "stream caches": 0}


def source_of(number):
    shares = [share for _, share in SOURCES.values()]
    return random.Random(f"source {number}").choices(list(SOURCES), shares)[0]


def make_case(source, seed, exported=0):
    """`exported` is the share of native cases that run on another platform."""
    choose = random.Random(f"case {seed}")
    with reference_at_work():
        case = SOURCES[source][0](seed, choose)
    options = {}
    if choose.random() < 0.15:
        options["skip"] = choose.choice(("all", choose.sample(PASSES, 4)))
    if case.way in ("compile", "stream"):
        options["threads"] = choose.choice((1, 2, 3, 4))
        options["cycle_detection"] = choose.choice(("incremental", "incremental", "fast", "full"))
    target = choose.choice(list(runnable_targets()))
    is_eager = choose.random() < 0.25 or case.is_eager
    if choose.random() < _EVENTFUL.get(source, 0.3):
        case = with_events(case, choose)
    if case.way in ("compile", "stream") and choose.random() < exported and _PLATFORMS:
        case, target = replace(case, way="export", feeds=case.feeds[:1]), choose.choice(_PLATFORMS)
        del options["threads"]
    return replace(case, options=options, target=target, is_eager=is_eager, seed=seed)
