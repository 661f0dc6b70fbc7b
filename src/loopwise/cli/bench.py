"""`loopwise bench`."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.table import Table

import loopwise
from loopwise.cli import options
from loopwise.cli.arrays import read_feeds
from loopwise.cli.options import console
from loopwise.cli.peers import load_peers
from loopwise.cli.stopwatch import format_seconds, median_seconds
from loopwise.errors import OptionError
from loopwise.jit.model import Model
from loopwise.runtime.drafts import scratch_folder
from loopwise.runtime.feeds import Input
from loopwise.runtime.memory import Array
from loopwise.tools.check.comparison import relative_errors
from loopwise.tools.made_up import complete


@options.with_flags(keywords=options.model_keywords)
def bench(
    model: options.ModelPath,
    feeds: options.ArrayFiles = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each runtime.")] = 1.0,
    *,
    keywords: options.Keywords,
    precision: options.PrecisionFlag = "float32",
    threads: options.ThreadsFlag = 1,
    cycle_detection: options.CycleDetectionFlag = "incremental",
) -> None:
    """Time a model beside the other runtimes that are installed. Missing feeds are random."""
    keywords.update(precision=precision)
    start = time.perf_counter()
    compiled = loopwise.compile(
        model, threads=threads, cycle_detection=cycle_detection, cache=False, **keywords
    )
    given = read_feeds(feeds or (), compiled.inputs)
    for each in compiled.inputs:
        if each.name not in given and not each.is_optional:
            _require_fixed_shape(each)
    given = complete(compiled.inputs, given, {}, 1)
    compiled.run(given)
    console.print(f"Compiled and first run in {format_seconds(time.perf_counter() - start)}.")
    with scratch_folder() as folder:
        edits = {name: keywords[name] for name in ("inputs", "outputs", "constants")}
        if any(edits.values()) or model.suffix.lower() != ".onnx":
            # The peers read only binary ONNX, and cannot cut it or fix an input themselves.
            source, model = model, folder / "model.onnx"
            loopwise.optimize_file(source, model, skip="all", **edits)
        console.print(comparison(compiled, model, given, seconds, threads or 1))


def _require_fixed_shape(wanted: Input) -> None:
    if wanted.shape is None or any(isinstance(size, str) for size in wanted.shape):
        example = ",".join(str(n) if isinstance(n, int) else "1" for n in wanted.shape or (1,))
        raise OptionError(
            f'Cannot make up a feed for "{wanted.name}" ({wanted}): its shape is not fixed.\n'
            f"  Give a file, or the sizes to time, like --shapes {wanted.name}={example}."
        )


def largest_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    worst = 0.0
    for got, wanted in zip(actual, expected, strict=True):
        if np.shape(got) != np.shape(wanted):
            return np.inf
        worst = max(worst, relative_errors(got, wanted).max(initial=0))
    return worst


def comparison(
    compiled: Model, path: Path, feeds: Mapping[str, Array], seconds: float, threads: int = 1
) -> Table:
    results = list(compiled.run(feeds).values())
    peers = load_peers(path, feeds, threads)
    working = {name: peer for name, peer in peers.items() if not isinstance(peer, str)}
    times = median_seconds({"loopwise": partial(compiled.run, feeds), **working}, seconds)
    table = Table("runtime", "median time", "relative", "largest difference", box=None)
    table.add_row("loopwise", format_seconds(times["loopwise"]), "1.00x")
    for name, peer in peers.items():
        if isinstance(peer, str):
            table.add_row(name, "failed", "", peer)
        else:
            ratio, error = times[name] / times["loopwise"], largest_error(results, peer())
            table.add_row(name, format_seconds(times[name]), f"{ratio:.2f}x", f"{error:.1e}")
    if not peers:
        table.caption = "Install onnxruntime, openvino or tract to compare."
    return table
