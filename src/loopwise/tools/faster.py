"""Keeps a transform only if a measurement says that it pays."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import onnx

from loopwise import pipeline
from loopwise.errors import OptionError
from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.sources import ModelSource
from loopwise.graph import Array
from loopwise.graph.inputs import declared_inputs
from loopwise.jit.model import compile
from loopwise.options import Options
from loopwise.rewrite.registry import find_transform
from loopwise.tools.check.comparison import disagreement
from loopwise.tools.made_up import random_feeds
from loopwise.tools.optimize import TransformSource, prepared_graph, transform_graph

Arrays: TypeAlias = Mapping[str, Array]
# Prepares a model, and returns a function from its feeds to its outputs by name.
Runtime: TypeAlias = Callable[[onnx.ModelProto], Callable[[Arrays], Arrays]]

THRESHOLD = 1.01  # How many times as fast a change must be, to be kept.
_OPEN_SIZE = 16


class Trial(NamedTuple):
    model: onnx.ModelProto  # Transformed if `kept`, else as it was.
    kept: bool
    reason: str
    before: float = math.nan  # Median seconds for one run, where they were measured.
    after: float = math.nan


def apply_if_faster(
    transform: TransformSource,
    model: ModelSource,
    warmup: int = 3,
    runs: int = 20,
    threshold: float = THRESHOLD,
    *,
    feeds: Arrays | None = None,
    runner: Runtime | None = None,
) -> Trial:
    """Keep `transform` if the outputs agree and the old time exceeds `threshold` times the new."""
    if warmup < 0 or runs < 1 or not threshold > 0:
        raise OptionError(
            f"Cannot time with warmup={warmup}, runs={runs} and threshold={threshold}.\n  "
            "Use 0 or more warm-up runs, 1 or more timed runs and a threshold above 0."
        )
    graph = prepared_graph(model, Options())
    old = write_model(graph)
    if not transform_graph(graph, transform):
        return Trial(old, False, "the transform does not apply")
    new = write_model(graph)
    feeds = random_feeds(declared_inputs(graph), _OPEN_SIZE) if feeds is None else feeds
    # If the compiler ran the transform itself, both versions would be the same.
    skip = {find_transform(transform).name}.intersection(pipeline.PASSES)
    versions = [
        runner(each) if runner else compile(each, skip=skip, cache=False).run for each in (old, new)
    ]
    expected, actual = (run(feeds) for run in versions)
    if problem := disagreement(actual, expected):
        return Trial(old, False, f"the results change: {problem}")
    before, after = median_times([partial(run, feeds) for run in versions], warmup, runs)
    if before > threshold * after:
        return Trial(new, True, "it is faster", before, after)
    return Trial(old, False, "it does not win by the threshold", before, after)


def median_times(calls: Sequence[Callable[[], object]], warmup: int, runs: int) -> list[float]:
    """The median seconds of each call, over `runs` turns that follow `warmup` others."""
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(warmup + runs):
        # Each goes first in turn, so that none always finds the caches warm.
        for side in ((turn + at) % len(calls) for at in range(len(calls))):
            start = time.perf_counter()
            calls[side]()
            times[side].append(time.perf_counter() - start)
    return [statistics.median(each[warmup:]) for each in times]
