"""`loopwise run`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import loopwise
from loopwise.cli import options
from loopwise.cli.arrays import feed_paths, read_feeds, require_writable_form, write_results
from loopwise.cli.audio.command import run_recordings
from loopwise.cli.audio.job import Wishes, prepare_job
from loopwise.cli.audio.recording import is_recording
from loopwise.cli.options import console
from loopwise.cli.summary import Summary, selected
from loopwise.errors import OptionError
from loopwise.frontends.overwriting import require_inputs_kept

FeedFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FEEDS]...",
        help="FILE.npz, NAME=FILE, or .npy and audio files in the order of the inputs.",
    ),
]
OutFlag = Annotated[
    Path | None, typer.Option("--out", "-o", help="An .npy, .npz or audio file to write.")
]
SelectFlag = Annotated[
    list[str] | None, typer.Option("--select", metavar="OUTPUT", help="Keep only these outputs.")
]
ChunkFlag = Annotated[
    int | None, typer.Option("--chunk", help="Samples of audio per call; with --state, steps.")
]
HopFlag = Annotated[
    int | None, typer.Option("--hop", help="Samples of audio from one window or step to the next.")
]
PadFlag = Annotated[
    bool, typer.Option("--pad", help="Add silence to a recording until its length fits the stream.")
]
EncodingFlag = Annotated[
    str | None,
    typer.Option("--encoding", help="Of the audio written, such as pcm_16. By default, the best."),
]


@options.with_flags(keywords=options.model_keywords)
def run(
    model: options.ModelPath,
    feeds: FeedFiles = None,
    out: OutFlag = None,
    select: SelectFlag = None,
    time: options.TimeFlag = None,
    chunk: ChunkFlag = None,
    hop: HopFlag = None,
    state: options.StateFlag = None,
    capacity: options.CapacityFlag = None,
    pad: PadFlag = False,
    encoding: EncodingFlag = None,
    *,
    keywords: options.Keywords,
    precision: options.PrecisionFlag = "float32",
    threads: options.ThreadsFlag = None,
    seed: options.SeedFlag = None,
    cycle_detection: options.CycleDetectionFlag = "incremental",
    cache: options.CacheFlag = True,
) -> None:
    """Run a model once on arrays, or stream a recording through it."""
    keywords.update(threads=threads, seed=seed, cycle_detection=cycle_detection, cache=cache)
    keywords.update(precision=precision)
    if out is not None:
        require_inputs_kept(out, model, feed_paths(feeds))
    if feeds and any(map(is_recording, feed_paths(feeds))):
        given = options.stream_keywords(time, chunk, hop, state)
        axes, pairs = given["time"] or {}, given["state"] or {}
        wishes = Wishes(axes, chunk, hop, pairs, pad, out, encoding, capacity)
        summary = run_recordings(prepare_job(model, feeds, keywords, wishes), select or ())
    elif time or state or pad or encoding or {chunk, hop, capacity} != {None}:
        raise OptionError(
            "--time, --chunk, --hop, --state, --capacity, --pad and --encoding need an audio file "
            "as a feed.\n  Leave them out: arrays run whole."
        )
    else:
        summary = _run_arrays(model, feeds or (), keywords, out, select or ())
    console.print(summary.table())
    if out is not None:
        console.print(f'Wrote "{out}".')


def _run_arrays(
    model: Path,
    files: Sequence[str],
    keywords: Mapping[str, Any],
    out: Path | None,
    select: Sequence[str],
) -> Summary:
    compiled = loopwise.compile(model, **keywords)
    names = selected(compiled.output_names, select)
    if out is not None:
        require_writable_form(out, names)
    results = compiled.run(read_feeds(files, compiled.inputs))
    results = {name: results[name] for name in names}
    if out is not None:
        write_results(out, results)
    summary = Summary()
    summary.add(results)
    return summary
