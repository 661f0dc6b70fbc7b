"""The models and feeds that the benchmarks run.

The shared models are in $LOOPWISE_DATA. The others are in a folder that `other_models.py` fills.
"""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
DATA = Path(os.environ.get("LOOPWISE_DATA", Path(__file__).parents[2] / "shared"))
OFFLINE_CHUNKS = 50


class Workload(NamedTuple):
    path: Path
    feeds: dict
    chunk: int | None = None  # Of a stream, whose feeds are that long.
    inputs: dict | None = None  # Of a stream: shapes with "T" for time.


def noise(shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def _feed(description, length):
    if isinstance(description, list):
        return noise([length if size == "T" else size for size in description])
    if "value" in description:
        return np.array(description["value"], description["dtype"])
    limits = description["low"], description["high"], description["shape"]
    return np.random.default_rng(0).integers(*limits).astype(description["dtype"])


def _feeds(inputs, length=None):
    return {name: _feed(description, length) for name, description in inputs.items()}


def _listed(folder, file):
    for name, facts in json.loads((folder / file).read_text()).items():
        yield folder / f"{name}.onnx", facts


def steps(others=None):
    if others:
        listed = _listed(others, "others.json")
        return [Workload(path, _feeds(f["inputs"])) for path, f in listed if f["kind"] == "step"]
    return [
        Workload(path, _feeds(f["shapes"]) | {k: np.array(v) for k, v in f["constants"].items()})
        for path, f in _listed(DATA / "models", "models.json")
    ]


def _over_time(others):
    return _listed(others, "others.json") if others else _listed(DATA / "streams", "streams.json")


def streams(others=None):
    return [
        Workload(path, _feeds(f["inputs"], f["chunk"]), f["chunk"], f["inputs"])
        for path, f in _over_time(others)
        if f.get("streamable") or f.get("kind") == "stream"
    ]


def whole_runs(others=None):
    return [
        Workload(path, _feeds(f["inputs"], f.get("chunk", 0) * OFFLINE_CHUNKS))
        for path, f in _over_time(others)
        if f.get("kind") != "step"
    ]


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
