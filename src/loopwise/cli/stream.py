"""`loopwise stream`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from rich.table import Table

from loopwise.cli import options
from loopwise.cli.options import console
from loopwise.errors import UnsupportedError
from loopwise.frontends.overwriting import require_inputs_kept
from loopwise.options import Options

if TYPE_CHECKING:
    from loopwise.streaming import ChunkModel, OpenBatch


@options.with_flags(keywords=options.model_keywords, streaming=options.stream_keywords)
def stream(
    model: options.ModelPath,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The streaming model to write.")],
    *,
    streaming: options.Keywords,
    check: Annotated[bool, typer.Option(help="Compare it with the original first.")] = True,
    keywords: options.Keywords,
) -> None:
    """Write a model that runs chunk by chunk, with exactly the same result."""
    from loopwise.frontends.onnx.saving import save_graph
    from loopwise.frontends.sources import load_graph
    from loopwise.streaming import Request, streaming_graph, to_rows
    from loopwise.tools.check.stream_check import check_stream

    require_inputs_kept(out, model)
    request, chosen = Request(**streaming), Options.of(**keywords)
    chunks, batch = to_rows(load_graph(model), request, chosen)
    graph, verdict = streaming_graph(chunks, chosen, batch), "not checked"
    if check:
        try:
            frames = check_stream(model, request, chosen, chunks, graph, batch)
        except UnsupportedError as error:
            raise type(error)(f"{error}\n  Nothing was written; --no-check writes it.") from None
        verdict = f"equals the original on {frames} random frames"
        verdict += ", in rows that start and end apart" if batch else ""
    save_graph(graph, out)
    console.print(_report(chunks, batch, verdict))
    console.print(f'Wrote "{out}".')


def _report(chunks: ChunkModel, batch: OpenBatch | None, verdict: str) -> Table:
    ahead = math.ceil(chunks.lookahead)
    table = Table(box=None, show_header=False)
    for name, axis in chunks.inputs.items():
        table.add_row("input", f'"{name}": {chunks.chunk} frames on axis {axis}')
    for name, y in chunks.outputs.items():
        table.add_row("output", f'"{name}": {y.frames} frames on axis {y.axis}, delay {y.delay}')
    if batch:
        axes = {**batch.inputs, **{name: rows.axis for name, rows in batch.outputs.items()}}
        places = ", ".join(f'axis {axis} of "{name}"' for name, axis in axes.items())
        table.add_row("batch", f"open, with a stream in each row: {places}")
    each = ", for each row" if batch else ""
    table.add_row("lookahead", f"{ahead} input frames")
    table.add_row("latency", f"{ahead + chunks.chunk} input frames, with the chunk")
    table.add_row("state", f"{decimal(chunks.state_bytes)} in {len(chunks.states)} tensors{each}")
    table.add_row("work", f"{chunks.multiply_adds:,} multiply-adds per chunk{each}")
    table.add_row("exact for", str(chunks.lengths))
    table.add_row("check", verdict)
    return table
