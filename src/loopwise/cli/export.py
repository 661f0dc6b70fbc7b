"""`loopwise export`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

import loopwise
from loopwise.cli import options
from loopwise.cli.options import console


@options.with_flags(keywords=options.model_keywords, streaming=options.stream_keywords)
def export(
    model: options.ModelPath,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to fill.")],
    name: Annotated[
        str | None, typer.Option(help="The prefix of all C names. By default, from MODEL.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="avx2, avx512 or neon. By default avx2, or neon on Arm.")
    ] = None,
    *,
    streaming: options.Keywords,
    keywords: options.Keywords,
    precision: options.PrecisionFlag = "float32",
    seed: options.SeedFlag = None,
    cycle_detection: options.CycleDetectionFlag = "incremental",
) -> None:
    """Write a model, or a stream, as an object file with a C header and an example."""
    written = loopwise.export(
        model,
        out,
        name=name,
        target=target,
        precision=precision,
        seed=seed,
        cycle_detection=cycle_detection,
        **streaming,
        **keywords,
    )
    console.print(
        f'Wrote {written.object.name}, {written.header.name} and example.c to "{out}".\n'
        f"The code is for {written.target}, with {decimal(written.weight_bytes)} of weights. "
        f"An instance takes {decimal(written.memory_bytes)} of memory.\n"
        "To check it, run this there: cc example.c *.o -lm -o example && ./example",
        soft_wrap=True,
    )
