"""The ways to take recordings through a model: in chunks, in steps, or whole."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import loopwise
from loopwise.cli.audio import survey
from loopwise.cli.audio.job import Arrays, Job
from loopwise.errors import FeedError
from loopwise.runtime.feeds import frames_of
from loopwise.runtime.memory import Array

_BLOCK = 1 << 14  # Samples in a push.


class Waveform(NamedTuple):
    samples: Array  # Time comes first.
    ratio: Fraction  # To the input's sample rate.


class AudioRun(ABC):
    job: Job
    padding = 0  # Samples of silence after the end.

    @abstractmethod
    def results(self) -> Iterator[tuple[int, Arrays]]:
        """How many samples have been read, and the next frames of each output."""

    def axis(self, name: str) -> int:
        """The axis along which the frames of an output are joined."""
        return 0

    @abstractmethod
    def waveform(self, name: str, frames: Array) -> Waveform | None:
        """The frames as a signal, if they follow the input's time at a steady rate."""


class Chunks(AudioRun):
    """An offline model, streamed."""

    def __init__(
        self, job: Job, outputs: Mapping[str, survey.FrameRate], chunk: int, padding: int
    ) -> None:
        self.job, self.padding, self._outputs, self._chunk = job, padding, outputs, chunk

    def results(self) -> Iterator[tuple[int, Arrays]]:
        job = self.job
        stream = loopwise.stream(
            job.model,
            time=job.axes,
            chunk=self._chunk,
            capacity=job.wishes.capacity,
            **job.shaped(),
        )
        # Frames that only the padding made are dropped.
        left = {name: math.ceil(job.first.length * y.rate) for name, y in self._outputs.items()}

        def trimmed(results: Arrays) -> Arrays:
            for name in list(results) if self.padding else ():
                results = frames_of(results, {name: self.axis(name)}, 0, left[name])
                left[name] -= results[name].shape[self.axis(name)]
            return results

        for done, samples in job.blocks(multiple_near(self._chunk, _BLOCK), self.padding):
            yield done, trimmed(stream.push(job.feeds(samples)))
        yield job.first.length, trimmed(stream.flush())

    def axis(self, name: str) -> int:
        return self._outputs[name].axis

    def waveform(self, name: str, frames: Array) -> Waveform:
        return _timed(frames, self._outputs[name])


class _Stepwise(AudioRun):
    """Each `hop` samples give one result, made from the latest `window`. Each result is a row."""

    window: int
    hop: int

    def waveform(self, name: str, frames: Array) -> Waveform | None:
        steps = frames if frames.ndim > 1 else frames[:, None]
        size = max(steps.shape[1:])
        if self.hop != self.window and size != self.hop:
            return None  # The results overlap, or leave gaps.
        samples = np.moveaxis(steps, steps.shape.index(size, 1), 1)
        joined = samples.reshape(len(steps) * size, *samples.shape[2:])
        return Waveform(joined, Fraction(size, self.hop))


class Windows(_Stepwise):
    """A fixed-window model, slid along."""

    def __init__(self, job: Job, window: int, hop: int, pads: bool) -> None:
        self.job, self.window, self.hop = job, window, hop
        self._rows = survey.window_rows(job, hop)
        beyond = job.first.length - window
        self.padding = -beyond if beyond < 0 else -beyond % hop if pads else 0

    def results(self) -> Iterator[tuple[int, Arrays]]:
        job = self.job
        stream = loopwise.stream(job.model, time=job.axes, hop=self.hop, **job.shaped())
        for done, samples in job.blocks(multiple_near(self.hop, _BLOCK), self.padding):
            yield done, stream.push(job.feeds(samples))
        yield job.first.length, stream.flush()

    def waveform(self, name: str, frames: Array) -> Waveform | None:
        rows = self._rows[name]
        return super().waveform(name, frames.reshape(len(frames) // rows, rows, *frames.shape[1:]))


class StatefulSteps(_Stepwise):
    """A one-step model with state. Where windows overlap, silence comes before the start."""

    def __init__(self, job: Job, window: int, hop: int) -> None:
        self.job, self.window, self.hop = job, window, hop
        self.padding = -job.first.length % hop

    def results(self) -> Iterator[tuple[int, Arrays]]:
        job, state, capacity = self.job, self.job.wishes.state, self.job.wishes.capacity
        stream = loopwise.stream(
            job.model, state=state, capacity=capacity, **job.shaped(self.window)
        )
        for done, windows in self.windows():
            yield done, stream.push(job.feeds(windows))

    def windows(self) -> Iterator[tuple[int, Arrays]]:
        """How many samples have been read, and each input's next, as [steps, channels, time]."""
        job, overlap, chunk = self.job, self.window - self.hop, self.job.wishes.chunk
        past: Arrays = {}
        size = chunk * self.hop if chunk else multiple_near(self.hop, _BLOCK)
        for done, samples in job.blocks(size, self.padding):
            for name, new in samples.items():
                before = past.get(name, np.zeros((len(new), overlap), new.dtype))
                joined = np.concatenate([before, new], axis=1)
                past[name] = joined[:, new.shape[1] :]
                windows = sliding_window_view(joined, self.window, axis=1)[:, :: self.hop]
                samples[name] = windows.swapaxes(0, 1)
            yield done, samples


class Whole(AudioRun):
    """One run on all the samples."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def results(self) -> Iterator[tuple[int, Arrays]]:
        job = self.job
        compiled = loopwise.compile(job.model, **job.shaped(job.first.length))
        try:
            [(done, samples)] = job.blocks(job.first.length)
        except MemoryError:
            raise FeedError(
                f'"{job.first.path}" does not fit in memory.\n  Cut it into shorter files.'
            ) from None
        yield done, compiled.run(job.feeds(samples))

    def waveform(self, name: str, frames: Array) -> Waveform | None:
        length = self.job.first.length
        if timing := survey.output_timing(self.job, name):
            return _timed(frames, timing)
        if length not in frames.shape:
            return None
        return Waveform(np.moveaxis(frames, frames.shape.index(length), 0), Fraction(1))


def _timed(frames: Array, timing: survey.FrameRate) -> Waveform:
    return Waveform(np.moveaxis(frames, timing.axis, 0), timing.rate)


def multiple_near(step: int, near: int) -> int:
    return step * max(near // step, 1)
