"""`loopwise run`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.table import Table

import loopwise
from loopwise.cli import options
from loopwise.cli.arrays import read_feeds, require_writable_form, write_results
from loopwise.cli.options import console

FeedFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FEEDS]...", help="FILE.npz, NAME=FILE.npy, or .npy files in input order."
    ),
]


def run(
    model: options.ModelPath,
    feeds: FeedFiles = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="An .npy or .npz file.")] = None,
    shapes: options.ShapesFlag = None,
    constants: options.ConstantsFlag = None,
    skip: options.SkipFlag = None,
    preserve: options.PreserveFlag = None,
    threads: options.ThreadsFlag = None,
    seed: options.SeedFlag = None,
    cycle_detection: options.CycleDetectionFlag = "incremental",
) -> None:
    """Compile a model and run it once."""
    keywords = options.keyword_options(shapes, constants, skip, preserve)
    compiled = loopwise.compile(
        model, threads=threads, seed=seed, cycle_detection=cycle_detection, **keywords
    )
    if out is not None:
        require_writable_form(out, compiled.output_names)
    results = compiled.run(read_feeds(feeds or (), compiled.inputs))
    if out is not None:
        write_results(out, results)
    table = Table("output", "type", "least", "greatest", box=None)
    for name, array in results.items():
        if not isinstance(array, np.ndarray):
            table.add_row(name, type(array).__name__)
            continue
        has_ends = array.size and not array.dtype.hasobject
        ends = (f"{float(end()):.6g}" if has_ends else "" for end in (array.min, array.max))
        table.add_row(name, f"{array.dtype}{list(array.shape)}", *ends)
    console.print(table)
    if out is not None:
        console.print(f'Wrote "{out}".')
