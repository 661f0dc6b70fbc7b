"""Chooses the way in which a job runs."""

from loopwise.cli.audio import survey
from loopwise.cli.audio.job import Job
from loopwise.cli.audio.recording import is_audio
from loopwise.cli.audio.runs import AudioRun, Chunks, StatefulSteps, Whole, Windows, multiple_near
from loopwise.cli.options import error_console
from loopwise.errors import FeedError, OptionError

_CHUNK = 1 << 10  # Samples in a native call, unless the user says.
_say = error_console.print


def choose_run(job: Job) -> AudioRun:
    """A stream wherever that gives the offline result. Anything else is told to the user."""
    if len(windows := {layout.window for layout in job.layouts.values()}) > 1:
        raise FeedError(
            "The inputs that take audio differ in length, so the files cannot advance together.\n"
            "  Feed .npy files instead."
        )
    [window], wishes = windows, job.wishes
    run: AudioRun
    if wishes.state:
        run = _steps(job, window)
    elif wishes.hop is not None:
        run = _windows(job, window)
    elif window is None:
        run = _offline(job)
    elif window == job.first.length:
        run = Whole(job)
    else:
        raise OptionError(
            f'The model takes {window} samples at a time, and "{job.first.path}" has '
            f"{job.first.length}.\n  Slide it along with --hop {window}, or a smaller hop."
        )
    if run.padding:
        _say(f"Silence of {run.padding} samples follows the recording, to fit the model.")
    return run


def _steps(job: Job, window: int | None) -> AudioRun:
    wishes = job.wishes
    survey.require_request(job, state=wishes.state)
    window = window or wishes.hop
    if window is None:
        raise OptionError(
            "The model does not say how many samples a step takes.\n  Give them with --hop."
        )
    if not 0 < (hop := window if wishes.hop is None else wishes.hop) <= window:
        raise OptionError(f"--hop must be from 1 to {window}, the samples in a step; it is {hop}.")
    return StatefulSteps(job, window, hop)


def _windows(job: Job, window: int | None) -> AudioRun:
    wishes, hop = job.wishes, job.wishes.hop
    survey.require_request(job, hop=hop)
    if window is None or hop is None:
        raise OptionError(
            "--hop needs a fixed window, and the model takes any length.\n"
            "  Give the window's length with --shapes, or leave out --hop."
        )
    run = Windows(job, window, hop, wishes.pads or bool(wishes.out and is_audio(wishes.out)))
    if left := (job.first.length + run.padding - window) % hop:
        _say(f"The last {left} samples complete no window. --pad adds silence until they do.")
    return run


def _offline(job: Job) -> AudioRun:
    def whole(reason: str) -> AudioRun:
        _say(f"{reason}\nIt runs on the whole recording at once, in memory that grows with it.")
        return Whole(job)

    wishes = job.wishes
    if isinstance(cut := survey.offline_cut(job), str):
        return whole(cut)
    length, lengths = job.first.length, cut.lengths
    padding = 0
    if not lengths.accepts(length):
        reason = (
            f'The stream is exact for {lengths.words}, and "{job.first.path}" has {length} samples.'
        )
        if not wishes.pads and survey.takes_length(job, length):
            return whole(f"{reason}\n  --pad adds silence until it fits, and streams.")
        if (padded := lengths.next_from(length)) is None:
            raise FeedError(f"{reason}\n  Cut it into shorter files.")
        padding = padded - length
    usual = min(_CHUNK, (lengths.maximum or 1 << 30) // 4)  # A table of positions may be shorter.
    return Chunks(job, cut.outputs, wishes.chunk or multiple_near(cut.chunk, usual), padding)
