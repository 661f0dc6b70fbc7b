"""The results of a case: from loopwise, and from a reference."""

import math
import os
import random
import re
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import loopwise as lw
from fuzz.worker import uncapped_memory
from loopwise.codegen import long_sums
from loopwise.ops import winograd_plan
from loopwise.schedule.fusion import blocking, inlining
from loopwise.schedule.tiling import layout, reuse, sharing, widening
from loopwise.targets import native
from loopwise.targets.target import TYPICAL_CACHES
from tests.platforms import PLATFORMS, Refused, results, tensors
from tests.streaming.driver import Streamed
from tests.support import reference

_EAGER = {
    (layout, "_WAYS"): 2,
    (layout, "_WAY_BYTES"): 8,
    (sharing, "_SHORTEST_RUN"): 0,
    (sharing, "_LEAST_SHARE"): 1,
    (blocking, "_BLOCK_SHARE"): 64 / TYPICAL_CACHES.l2,
    (blocking, "_LEAST_REUSE"): 1,
    (blocking, "_WHOLE_TILES"): (1, 3),
    (blocking, "_LEAST_OVER_OVERLAP"): 0,
    (inlining, "_LARGE"): 1,
    (long_sums, "_RUN"): 3,
    (winograd_plan, "_FEWEST_CHANNELS"): 1,
    (winograd_plan, "_TRANSFORM"): ((np.inf, 0),),
    (winograd_plan, "_CHECK"): (0, 0, 0),
    (winograd_plan, "_FETCH"): ((np.inf, 0),),
    (reuse, "_NEAR_SHARE"): 40_000 / TYPICAL_CACHES.l2,
    (widening, "_LEAST_HALVED"): 1 / TYPICAL_CACHES.l1,
}


def expected_results(case, run):
    """What each run should give. `run` takes feeds through the whole model."""
    if "state" in case.request:
        return [_step_by_step(case, run, feeds) for feeds in case.feeds]
    if "hop" in case.request:
        return [_window_by_window(case, run, feeds) for feeds in case.feeds]
    return [run(feeds) for feeds in case.feeds]


def _declared_shape(case, name):
    info = next(info for info in case.model.graph.input if info.name == name)
    return [dim.dim_value for dim in info.type.tensor_type.shape.dim]


def _step_by_step(case, run, feeds):
    pairs, steps = case.request["state"], []
    state = {name: np.zeros(_declared_shape(case, name), np.float32) for name in pairs}
    for at in range(len(next(iter(feeds.values())))):
        steps.append(run({name: x[at, ...] for name, x in feeds.items()} | state))
        state = {name: steps[-1].pop(feeder) for name, feeder in pairs.items()}
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}


def _window_by_window(case, run, feeds):
    name, x = next(iter(feeds.items()))
    width = _declared_shape(case, name)[-1]
    windows = [
        run({name: np.ascontiguousarray(x[..., at : at + width]) for name, x in feeds.items()})
        for at in range(0, x.shape[-1] - width + 1, case.request["hop"])
    ]
    return {name: np.concatenate([np.atleast_1d(y[name]) for y in windows]) for name in windows[0]}


@contextmanager
def _settings(case):
    with ExitStack() as patches:
        target = "" if case.way == "export" else case.target
        patches.enter_context(patch.dict(os.environ, LOOPWISE_TARGET=target))
        patches.enter_context(patch.object(native, "available_cores", lambda: 4))
        patches.enter_context(patch.object(native, "host_caches", lambda: TYPICAL_CACHES))
        for (module, name), number in _EAGER.items() if case.is_eager else ():
            patches.enter_context(patch.object(module, name, number))
        yield


def actual_results(case, guards):
    """Yields a run's number and its results, as parts that are still to be joined."""
    with _settings(case):
        if case.way == "optimize":
            run = _onnx_runtime(lw.optimize(case.model, **case.options))
        elif case.way == "to_streaming":
            run = _where_exact(Streamed(case.model, **case.request))
        elif case.way == "export":
            run = partial(_exported, case)
        elif case.way == "stream":
            stream, choose = (
                lw.stream(case.model, **case.request, **case.options),
                random.Random(case.seed),
            )
            for number, feeds in enumerate(case.feeds):
                yield number, _pushed(stream, feeds, case.request.get("time", {}), choose, guards)
            return
        else:
            run = lw.compile(case.model, **case.options).run
        # The first feeds come again at the end, when the arena is no longer clean.
        for number in [*range(len(case.feeds)), *[0] * (case.way == "compile")]:
            yield number, [run(guards.feeds(case.feeds[number]))]


def _onnx_runtime(model):
    """It reads past the end of some empty feeds, so it gets copies without guard pages."""
    return lambda feeds: reference(model, {name: x.copy() for name, x in feeds.items()})


def _exported(case, feeds):
    platform, axes = PLATFORMS[case.target], case.request.get("time", {})
    shapes = {
        name: [None if at == axes.get(name) else size for at, size in enumerate(x.shape)]
        for name, x in feeds.items()
    }
    keywords = case.request | case.options | platform.keywords
    if "state" in case.request:
        shapes = {name: shape[1:] for name, shape in shapes.items()}
    keywords |= {} if "hop" in case.request else {"shapes": shapes}
    with TemporaryDirectory() as folder:
        written = lw.export(case.model, folder, **keywords)
        if not platform.holds(written):
            raise lw.UnsupportedError("It does not fit the board.")
        ports = *tensors(written, "in"), *tensors(written, "out")
        if any(axis is not None and not math.prod(shape) for _, _, shape, axis in ports):
            raise lw.UnsupportedError("The example's files cannot count empty frames.")
        try:
            with uncapped_memory():  # Node and the emulators reserve far more than they use.
                return results(written, platform, feeds)
        except Refused as error:
            is_stated = re.search("exact only for|not enough memory", str(error))
            kind = lw.UnsupportedError if is_stated else lw.FeedError
            raise kind(str(error)) from None


def _where_exact(streamed):
    """Streaming ONNX cannot raise as `flush` does. Its metadata states the lengths."""

    def run(feeds):
        name, axis = next(iter(streamed.chunks.inputs.items()))
        if not streamed.chunks.lengths.accepts(feeds[name].shape[axis]):
            raise lw.UnsupportedError(f"It is exact for {streamed.chunks.lengths}.")
        return streamed.run(feeds)

    return run


def _pushed(stream, feeds, axes, choose, guards):
    length = next(x.shape[axes.get(name, 0)] for name, x in feeds.items())
    sizes = choose.choice(((1,), (12,), (24,), (48,), (length,), (0, 1, 2, 3, 7, 12, 24, 50)))
    parts, start, current = [], 0, stream
    while start < length:
        frames = range(start, min(start + choose.choice(sizes), length))
        piece = {name: x.take(frames, axes.get(name, 0)) for name, x in feeds.items()}
        if choose.random() < 0.03:
            # What the original is given later must not reach its fork.
            original, current = current, current.fork()
            original.push(piece)
            original.reset()
        parts.append(current.push(guards.feeds(piece)))
        start = frames.stop
    return [*parts, current.flush()]


def joined(parts, expected):
    """Joins each output along the axis on which the parts differ: among them, or from the whole."""
    results = {}
    for name, first in parts[0].items():
        # Before its first step, a stream may not know the shape of its empty results.
        arrays = [part[name] for part in parts if part[name].shape != (0,)] or [first]
        first = arrays[0]
        others = [*arrays, expected.get(name, first)] if len(parts) > 1 else []
        sizes = (enumerate(zip(first.shape, x.shape, strict=False)) for x in others)
        axis = next((axis for pairs in sizes for axis, (n, m) in pairs if n != m), None)
        results[name] = first if axis is None else np.concatenate(arrays, axis)
    return results
