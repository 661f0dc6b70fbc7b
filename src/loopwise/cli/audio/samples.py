"""Recordings as the samples that `quantize` takes."""

from dataclasses import replace

import numpy as np

from loopwise.cli.audio.choice import choose_run
from loopwise.cli.audio.job import Arrays, Job
from loopwise.cli.audio.runs import StatefulSteps
from loopwise.errors import FeedError
from loopwise.runtime.feeds import frames_of

_MOST_WINDOWS = 256


def recorded_samples(job: Job) -> tuple[list[Arrays], dict[str, int]]:
    """The samples, and their time axes if the model takes any length."""
    window, length = next(iter(job.layouts.values())).window, job.first.length
    if job.wishes.state:
        steps = choose_run(job)
        assert isinstance(steps, StatefulSteps)
        blocks = [windows for _, windows in steps.windows()]
        joined = {name: np.concatenate([each[name] for each in blocks]) for name in job.recordings}
        return [job.feeds(joined)], {}
    if window is None:
        run = choose_run(replace(job, wishes=job.wishes._replace(pads=True)))
        [(_, signal)] = job.blocks(length, run.padding)
        return [job.feeds(signal)], job.axes
    if length < window:
        raise FeedError(
            f'"{job.first.path}" has {length} samples, and the model takes {window} at a time.\n'
            "  Give a longer recording."
        )
    [(_, signal)] = job.blocks(length)
    starts = range(
        0, length - window + 1, max(job.wishes.hop or window, length // _MOST_WINDOWS, 1)
    )
    axes = dict.fromkeys(signal, 1)
    return [job.feeds(frames_of(signal, axes, at, at + window)) for at in starts], {}
