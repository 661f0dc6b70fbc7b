"""Takes the results of a run to an audio file or to NumPy's files, as they come."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from loopwise.cli.arrays import growing_results, write_results
from loopwise.cli.audio.job import Arrays
from loopwise.cli.audio.layout import MOST_CHANNELS
from loopwise.cli.audio.recording import is_audio
from loopwise.cli.audio.runs import AudioRun, Waveform, Whole
from loopwise.cli.audio.writer import AudioWriter
from loopwise.cli.options import error_console
from loopwise.errors import OptionError, quoted
from loopwise.runtime.drafts import drafted
from loopwise.runtime.memory import Array

_LOWEST_RATE = 1000  # Slower series are features.


def writing(run: AudioRun, first: Arrays) -> AbstractContextManager[Callable[[Arrays], None]]:
    """Gives a function that takes each block of results, `first` too."""
    if (path := run.job.wishes.out) is None:
        return nullcontext(lambda _: None)
    if is_audio(path):
        return _writing_audio(path, run, first)
    if isinstance(run, Whole):
        return nullcontext(partial(write_results, path))
    return growing_results(path, {name: run.axis(name) for name in first}, first)


@contextmanager
def _writing_audio(path: Path, run: AudioRun, first: Arrays) -> Iterator[Callable[[Arrays], None]]:
    name, like = _audible_output(path, run, first)
    recording, encoding = run.job.first, run.job.wishes.encoding
    rate, length = int(recording.rate * like.ratio), math.ceil(recording.length * like.ratio)
    left = length if run.padding else None

    def write(results: Arrays) -> None:
        nonlocal left
        waveform = like if results is first else run.waveform(name, results[name])
        assert waveform is not None
        samples = _in_channels(waveform.samples)[:left]
        left = None if left is None else left - len(samples)
        writer.write(samples)

    with drafted(path) as draft:
        writer = AudioWriter(path, draft, rate, _in_channels(like.samples), length, encoding)
        with closing(writer):
            yield write
        writer.verify(draft)
    error_console.print(f'"{name}" is {rate} Hz audio, stored as {writer.encoding.lower()}.')


def _in_channels(samples: Array) -> Array:
    return samples.reshape(len(samples), math.prod(samples.shape[1:]))


def _audible_output(path: Path, run: AudioRun, first: Arrays) -> tuple[str, Waveform]:
    audible, reasons = {}, []
    for name, frames in first.items():
        is_float = hasattr(frames, "dtype") and frames.dtype.kind == "f"
        waveform = run.waveform(name, frames) if is_float else None
        if waveform is None:
            reasons.append(f'"{name}" is no series of floats that follows the input\'s time')
        elif reason := _why_not_audio(waveform, run.job.first.rate):
            reasons.append(f'"{name}" has {reason}')
        else:
            audible[name] = waveform
    if not audible:
        raise OptionError(
            f'Cannot write "{path}" as audio: {"; ".join(reasons)}.\n  Write an .npz file instead.'
        )
    if len(audible) > 1:
        raise OptionError(
            f'Cannot write "{path}": it holds one output, and {quoted(audible)} are all audio.\n'
            "  Choose one with --select, or write an .npz file."
        )
    return audible.popitem()


def _why_not_audio(waveform: Waveform, input_rate: int) -> str | None:
    rate, frame = input_rate * waveform.ratio, waveform.samples.shape[1:]
    if sum(size != 1 for size in frame) > 1 or not 0 < math.prod(frame) <= MOST_CHANNELS:
        return f"frames of the shape {list(frame)}, which are no channels"
    if rate < min(_LOWEST_RATE, input_rate):
        return f"only {float(rate):g} frames a second"
    if rate.denominator > 1:
        return f"{float(rate):g} samples a second, which is no whole number"
    return None
