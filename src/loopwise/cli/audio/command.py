"""`loopwise run`, when a feed is an audio file."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from loopwise import pipeline
from loopwise.cli.arrays import assign_files, load_arrays, require_writable_form
from loopwise.cli.audio.choice import choose_run
from loopwise.cli.audio.formats import is_audio
from loopwise.cli.audio.job import Job, Wishes, prepare_job
from loopwise.cli.audio.outputs import writing
from loopwise.cli.audio.recording import Recording, is_recording
from loopwise.cli.audio.runs import AudioRun
from loopwise.cli.audio.writer import require_encoding
from loopwise.cli.options import error_console
from loopwise.cli.summary import Summary, selected
from loopwise.errors import FeedError
from loopwise.options import Options
from loopwise.runtime.feeds import as_scalar
from loopwise.streaming.request import require_among
from loopwise.streaming.steps import require_state_pairs

_RATE_NAMES = ("sr", "sample_rate", "sampling_rate")


def run_recordings(
    model: Path,
    files: Sequence[str],
    keywords: Mapping[str, Any],
    wishes: Wishes,
    out: Path | None,
    select: Sequence[str],
    encoding: str | None,
) -> Summary:
    job = _job(model, files, keywords, wishes)
    outputs = [port.name for port in job.graph.ports if port.name not in wishes.state.values()]
    names = selected(outputs, select)
    if out is not None:
        require_encoding(out, encoding)
        if not is_audio(out):
            require_writable_form(out, names)
    for note in chain.from_iterable(each.notes for each in job.recordings.values()):
        error_console.print(note)
    run = choose_run(job, wishes, error_console.print)
    return _pump(run, names, out, encoding)


def _job(model: Path, files: Sequence[str], keywords: Mapping[str, Any], wishes: Wishes) -> Job:
    def load(path: Path) -> Any:
        return Recording(path) if is_recording(path) else load_arrays(path)

    graph = pipeline.load(model, Options.of(**keywords))
    require_state_pairs(graph, wishes.state)
    inputs = [value for value in graph.inputs if value.name not in wishes.state]
    names = [value.name for value in inputs]
    feeds: dict[str, Any] = assign_files(files, names, load)
    for option, named in (("FEEDS", feeds), ("time", wishes.time)):
        for name in named:
            require_among(name, names, option, "input")
    for value in inputs:
        if value.name not in feeds and value not in graph.defaults:
            raise FeedError(
                f"No feed was given for {value}.\n  Feed it a file, fix it with --constants "
                f"{value.name}=VALUE or, if it is state, use --state {value.name}=OUTPUT."
            )
    recordings = {name: feed for name, feed in feeds.items() if isinstance(feed, Recording)}
    arrays = {name: feed for name, feed in feeds.items() if name not in recordings}
    arrays |= {v.name: as_scalar(arrays[v.name], v.shape) for v in inputs if v.name in arrays}
    job = prepare_job(model, keywords, graph, recordings, arrays, wishes)
    for name in _RATE_NAMES:
        given = np.asarray(keywords["constants"].get(name, arrays.get(name, ())))
        if (
            given.size == 1
            and given.dtype.kind in "iu"
            and (rate := given.item()) != job.first.rate
        ):
            raise FeedError(
                f'"{job.first.path}" is at {job.first.rate} Hz, but "{name}" is {rate}.\n'
                "  Resample the file, or give the model its rate."
            )
    return job


def _pump(run: AudioRun, names: Sequence[str], out: Path | None, encoding: str | None) -> Summary:
    summary, axes = Summary(), {name: run.axis(name) for name in names}
    blocks = ((done, {name: results[name] for name in names}) for done, results in run.results())
    with Progress(
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=error_console,
        transient=True,
        disable=not error_console.file.isatty(),
    ) as progress:
        task = progress.add_task("", total=None)  # It pulses while the model compiles.
        first = next(blocks)
        with writing(out, run, first[1], encoding, error_console.print) as write:
            for done, results in chain([first], blocks):
                write(results)
                summary.add(results, axes)
                progress.update(task, completed=done, total=run.job.first.length)
    return summary
