"""Chooses the way in which a job runs."""

from loopwise.cli.audio.job import Job
from loopwise.cli.audio.recording import is_audio
from loopwise.cli.audio.runs import AudioRun, Chunks, StatefulSteps, Whole, Windows, multiple_near
from loopwise.cli.options import error_console
from loopwise.errors import FeedError, ModelError, OptionError, UnsupportedError
from loopwise.graph import dims
from loopwise.options import Options
from loopwise.streaming import Lengths, Request, to_chunks
from loopwise.streaming.preparation import settle
from loopwise.streaming.request import time_axes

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
    request = Request(chunk=wishes.chunk, state=wishes.state, capacity=wishes.capacity)
    window = window or wishes.hop
    if window is None:
        raise OptionError(
            "The model does not say how many samples a step takes.\n  Give them with --hop."
        )
    if not 0 < (hop := window if wishes.hop is None else wishes.hop) <= window:
        raise OptionError(f"--hop must be from 1 to {window}, the samples in a step; it is {hop}.")
    return StatefulSteps(job, window, hop, request)


def _windows(job: Job, window: int | None) -> AudioRun:
    wishes = job.wishes
    hop = Request(chunk=wishes.chunk, hop=wishes.hop, capacity=wishes.capacity).hop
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
    for name in sorted(job.arrays.keys() & time_axes(job.graph, {**wishes.time, **job.axes})):
        return whole(f'The model does not stream, because the array for "{name}" has time too.')
    try:
        request = Request(job.axes, wishes.chunk, capacity=wishes.capacity)
        model = to_chunks(job.load(), request, Options())
    except UnsupportedError as error:
        return whole(str(error))
    length, lengths = job.first.length, model.lengths
    padding = 0
    if not lengths.accepts(length):
        reason = f'The stream is exact for {lengths}, and "{job.first.path}" has {length} samples.'
        if not wishes.pads and _takes_length(job):
            return whole(f"{reason}\n  --pad adds silence until it fits, and streams.")
        if (padded := _next_length(lengths, length)) is None:
            raise FeedError(f"{reason}\n  Cut it into shorter files.")
        padding = padded - length
    usual = min(_CHUNK, (lengths.maximum or 1 << 30) // 4)  # A table of positions may be shorter.
    return Chunks(job, model, wishes.chunk or multiple_near(model.chunk, usual), padding)


def _takes_length(job: Job) -> bool:
    """Whether the offline model has a result for this many samples."""
    graph = job.load(job.first.length)
    try:
        settle(graph)
    except ModelError:
        return False
    return all(
        dims.static(value.shape) is None or all(value.shape or ()) for value in graph.outputs
    )


def _next_length(lengths: Lengths, length: int) -> int | None:
    start = max(length, lengths.minimum)
    return next((n for n in range(start, start + lengths.multiple) if lengths.accepts(n)), None)
