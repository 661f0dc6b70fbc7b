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
        str | None,
        typer.Option(
            help="avx2, avx512, sse, neon, armv7, cortex-m4, cortex-m55 or wasm. "
            "By default avx2, or neon on Arm."
        ),
    ] = None,
    system: Annotated[
        str | None,
        typer.Option(help="linux, windows, macos, ios or android. By default this machine's."),
    ] = None,
    *,
    streaming: options.Keywords,
    keywords: options.Keywords,
    precision: options.PrecisionFlag = "float32",
    seed: options.SeedFlag = None,
    cycle_detection: options.CycleDetectionFlag = "incremental",
) -> None:
    """Write a model, or a stream, as an object file for C, or as WebAssembly."""
    written = loopwise.export(
        model,
        out,
        name=name,
        target=target,
        system=system,
        precision=precision,
        seed=seed,
        cycle_detection=cycle_detection,
        **streaming,
        **keywords,
    )
    *others, last = (path.name for path in written.files)
    lines = [f'Wrote {", ".join(others)} and {last} to "{out}".']
    memory, weights = decimal(written.memory_bytes), decimal(written.weight_bytes)
    if written.flash_bytes is None or written.stack_bytes is None:
        place = "" if written.system == "web" else f" on {written.system}"
        lines.append(
            f"The code is for {written.target}{place}, with {weights} of weights. "
            f"An instance takes {memory} of memory."
        )
    else:
        lines.append(
            f"On {written.target} it takes {decimal(written.flash_bytes)} of flash ({weights} for "
            f"weights), {memory} of RAM and {decimal(written.stack_bytes)} of stack."
        )
    if written.system == "web":
        lines.append("To try it, run `python -m http.server` there, and open example.html.")
    elif written.system == "none":
        lines.append("To check it, build example.c with the object for your board, and run it.")
    elif last == "CMakeLists.txt":
        lines.append(
            "To check it, run `cmake -B build && cmake --build build` there, then example."
        )
    else:
        lines.append("Your CMakeLists.txt was kept. To check it, build example.c with the object.")
    console.print("\n".join(lines), soft_wrap=True)
