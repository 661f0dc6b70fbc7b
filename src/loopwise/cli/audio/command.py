"""`loopwise run`, when a feed is an audio file."""

from collections.abc import Sequence
from itertools import chain

from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from loopwise.cli.arrays import require_writable_form
from loopwise.cli.audio.choice import choose_run
from loopwise.cli.audio.job import Job
from loopwise.cli.audio.outputs import writing
from loopwise.cli.audio.recording import is_audio
from loopwise.cli.audio.runs import AudioRun
from loopwise.cli.audio.writer import require_encoding
from loopwise.cli.options import error_console
from loopwise.cli.summary import Summary, selected


def run_recordings(job: Job, select: Sequence[str]) -> Summary:
    wishes = job.wishes
    names = selected(job.outputs, select)
    if wishes.out is not None:
        require_encoding(wishes.out, wishes.encoding)
        if not is_audio(wishes.out):
            require_writable_form(wishes.out, names)
    for note in chain.from_iterable(each.notes for each in job.recordings.values()):
        error_console.print(note)
    return _pump(choose_run(job), names)


def _pump(run: AudioRun, names: Sequence[str]) -> Summary:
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
        with writing(run, first[1]) as write:
            for done, results in chain([first], blocks):
                write(results)
                summary.add(results, axes)
                progress.update(task, completed=done, total=run.job.first.length)
    return summary
