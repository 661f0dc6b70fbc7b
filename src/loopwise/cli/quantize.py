"""`loopwise quantize MODEL OUT SAMPLES...`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from rich.table import Table

from loopwise.cli import options
from loopwise.cli.arrays import feed_paths, read_feeds
from loopwise.cli.audio.job import Wishes, prepare_job
from loopwise.cli.audio.recording import is_audio, is_recording
from loopwise.cli.audio.samples import recorded_samples
from loopwise.cli.options import console
from loopwise.cli.run import HopFlag
from loopwise.cli.stopwatch import format_seconds
from loopwise.errors import LoopwiseError, OptionError
from loopwise.frontends.overwriting import require_inputs_kept
from loopwise.options import Options
from loopwise.runtime.feeds import Feeds

if TYPE_CHECKING:
    from loopwise.tools.quantize.entry import Outcome

SampleFiles = Annotated[
    list[str],
    typer.Argument(
        metavar="SAMPLES...",
        help="Each an .npz, .npy or audio file, or several joined by commas, named as for run.",
    ),
]
ToleranceFlag = Annotated[
    float, typer.Option(help="The most RMS error of each output, relative to its RMS.")
]
ChunkFlag = Annotated[
    int | None, typer.Option("--chunk", help="With --time, the frames in each call.")
]


@options.with_flags(keywords=options.model_keywords)
def quantize(
    model: options.ModelPath,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The quantized model to write.")],
    samples: SampleFiles,
    tolerance: ToleranceFlag = 0.05,
    time: options.TimeFlag = None,
    chunk: ChunkFlag = None,
    hop: HopFlag = None,
    state: options.StateFlag = None,
    *,
    keywords: options.Keywords,
    threads: options.ThreadsFlag = None,
) -> None:
    """Write a faster model with smaller weights, within a stated error on real samples."""
    from loopwise.frontends.onnx.saving import save_graph
    from loopwise.streaming import Request
    from loopwise.tools.quantize.entry import quantize_graph

    groups = [[each] if os.path.exists(each) else each.split(",") for each in samples]
    require_inputs_kept(out, model, [path for files in groups for path in feed_paths(files)])
    if out.suffix.lower() in (".npy", ".npz") or is_audio(out):
        raise OptionError(
            f'Cannot write a model to "{out}", which is named like a sample.\n'
            "  The order is MODEL OUT SAMPLES..., as in net.onnx small.onnx speech.wav."
        )
    way = options.stream_keywords(time, chunk, hop, state)
    feeds, axes = _read_samples(model, groups, keywords, way)
    request = Request(axes or None, chunk, state=way["state"])
    chosen = Options.of(**keywords, threads=threads)
    outcome = quantize_graph(model, feeds, tolerance, request, chosen)
    if outcome.refusal:
        raise LoopwiseError(f'Nothing was written to "{out}". {outcome.refusal}')
    files = save_graph(outcome.graph, out)
    console.print(_layers(outcome))
    console.print(_totals(outcome, tolerance))
    for file in files:
        console.print(f"Wrote {file} ({decimal(file.stat().st_size)}).", soft_wrap=True)


def _read_samples(
    model: Path, groups: list[list[str]], keywords: options.Keywords, way: options.Keywords
) -> tuple[list[Feeds], dict[str, int]]:
    """The samples, and the time axes that the flags or the recordings give."""
    from loopwise import pipeline
    from loopwise.graph.inputs import declared_inputs

    axes, pairs = dict(way["time"] or {}), way["state"] or {}
    declared = declared_inputs(pipeline.load(model, Options.of(**keywords)))
    samples = []
    for files in groups:
        if any(map(is_recording, feed_paths(files))):
            wishes = Wishes(way["time"] or {}, None, way["hop"], pairs, False, None, None)
            recorded, found = recorded_samples(prepare_job(model, files, keywords, wishes))
            samples += recorded
            axes = {name: at for name, at in axes.items() if found} | found
        elif way["hop"] is not None:
            raise OptionError("--hop needs audio files as samples.\n  Leave it out.")
        else:
            samples.append(read_feeds(files, [x for x in declared if x.name not in pairs]))
    return samples, axes


def _layers(outcome: Outcome) -> Table:
    table = Table(box=None)
    table.add_column("layer", overflow="fold")
    for heading in ("operator", "format"):
        table.add_column(heading, no_wrap=True)
    for heading in ("before", "after", "error alone"):
        table.add_column(heading, justify="right", no_wrap=True)
    before = after = 0
    for layer in outcome.layers:
        old = new = layer.weights.array.nbytes
        form, error = "float32", ""
        if option := outcome.choice.get(layer):
            form, new = option.encoded.format.name, option.encoded.nbytes
            error = f"{option.errors.max():.2%}"
        cells = layer.name, layer.op_type, form, decimal(old), decimal(new), error
        table.add_row(*cells, style=None if option else "dim")
        before, after = before + old, after + new
    table.add_row("all layers", "", "", decimal(before), decimal(after), style="bold")
    return table


def _totals(outcome: Outcome, tolerance: float) -> Table:
    table = Table(box=None, show_header=False)
    times = " to ".join(map(format_seconds, (outcome.before, outcome.after)))
    table.add_row("speed", f"{outcome.before / outcome.after:.2f}x: a call goes from {times}")
    for name, error in outcome.errors.items():
        table.add_row("error", f'"{name}": {error:.2%}, of {100 * tolerance:g}% allowed')
    return table
