"""Checks the user's samples, and parts those that fit the weights from those that judge them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwise.errors import FeedError
from loopwise.runtime.feeds import Feeds, Input, checked_feeds, frames_of, held_scalars
from loopwise.tools.quantize.usage import WayOfUse

_HELD_SHARE = 0.4  # Of a single signal.
_FEWEST_FRAMES = 8  # A shorter signal is not parted.
# Limits on the pieces that long signals are cut into, where every layer's input is kept.
_PIECE_FRAMES = 1 << 15
_PIECE_ELEMENTS = 1 << 18
_PIECE_STEPS = 512
_MOST_PIECES = 32
_PROBED_PIECES = 4


class SampleSplit(NamedTuple):
    fitting: list[Feeds]  # Empty if there is nothing to spare.
    judging: list[Feeds]
    probing: list[Feeds]  # A few pieces of the judging ones, to try each layer on.
    made_up: int  # How many at the end of both are not the user's, but copies with pauses.


def listed_samples(samples: object) -> list[Any]:
    if isinstance(samples, Mapping | str | bytes | np.ndarray) or not isinstance(samples, Iterable):
        raise FeedError(
            f"`samples` must be a list of feeds, not a {type(samples).__name__}.\n"
            '  Write it like [{"x": first}, {"x": second}].'
        )
    if not (listed := list(samples)):
        raise FeedError("`samples` is empty.\n  Give a few real inputs of the model.")
    return listed


def checked_samples(
    samples: Sequence[Any], inputs: Sequence[Input], usage: WayOfUse
) -> list[Feeds]:
    checked = []
    for number, sample in enumerate(samples, 1):
        try:
            checked.append(_checked(sample, inputs, usage))
        except FeedError as error:
            raise FeedError(f"Cannot use sample {number} of {len(samples)}. {error}") from None
    if not any(x.any() for sample in checked for x in sample.values() if x.ndim):
        raise FeedError(
            "The samples hold only zeros, which say nothing of the error on real inputs.\n"
            "  Give inputs like those that the model will meet."
        )
    return checked


def _checked(sample: Any, inputs: Sequence[Input], usage: WayOfUse) -> Feeds:
    expected = [each.with_time(usage.time[each.name]) for each in inputs if each.name in usage.time]
    expected += [each for each in inputs if each.name not in {**usage.time, **usage.state}]
    if usage.state and isinstance(sample, Mapping):
        for name in usage.state.keys() & sample.keys():
            raise FeedError(f'It feeds "{name}", which `state` carries.\n  Leave it out.')
        sample = held_scalars(sample, expected)
        expected = [_as_fed(each, sample.get(each.name)) for each in expected]
    feeds = checked_feeds(sample, expected, usage.options.constants)
    for name, x in feeds.items():
        if not isinstance(x, np.ndarray) or x.dtype.hasobject:
            raise FeedError(f'"{name}" is no tensor of numbers.\n  Cut the model with `inputs`.')
        if x.dtype.kind == "f" and np.isnan(x).any():
            raise FeedError(f'Its feed for "{name}" holds NaN.\n  Repair it, or leave it out.')
    lengths = {feeds[name].shape[axis] for name, axis in usage.axes(feeds).items()}
    if usage.state and not lengths:
        raise FeedError(
            "It is a single step, and with `state` each sample is a whole signal.\n"
            "  Stack its steps on a new axis 0."
        )
    if 0 in lengths or (usage.state and len(lengths) > 1):
        raise FeedError(
            f"Its feeds have {sorted(lengths)} frames.\n  Give each the same number, above 0."
        )
    return feeds


def _as_fed(declared: Input, feed: object) -> Input:
    """With an axis of steps, unless the feed lacks one and so holds for all steps."""
    rank = getattr(feed, "ndim", None if isinstance(feed, list | tuple) else 0)
    if declared.shape is None or rank == len(declared.shape):
        return declared
    return declared._replace(shape=("steps", *declared.shape))


def split_samples(samples: list[Feeds], usage: WayOfUse) -> SampleSplit:
    if len(samples) > 1:
        judging = samples[1::3]
        fitting = [sample for at, sample in enumerate(samples) if at % 3 != 1]
    else:
        fitting, judging = _parted(samples[0], usage)
    pieces = [
        _spread([piece for sample in group for piece in _pieces(sample, usage)], most)
        for group, most in (
            (fitting, _MOST_PIECES if usage.time or usage.state else 256),
            (judging, _PROBED_PIECES),
        )
    ]
    paused = _with_pauses(pieces[1][0], usage)
    return SampleSplit(pieces[0], judging + paused, pieces[1] + paused, len(paused))


def _with_pauses(sample: Feeds, usage: WayOfUse) -> list[Feeds]:
    """Any signal may fall silent, which samples seldom do, and which can upset a model most."""
    paused = {}
    for name, axis in usage.axes(sample).items():
        if (x := sample[name]).dtype.kind == "f" and (length := x.shape[axis]) >= _FEWEST_FRAMES:
            paused[name] = x.copy()
            np.moveaxis(paused[name], axis, 0)[np.arange(length) * 10 // length % 2 == 1] = 0
    return [sample | paused] if paused else []


def _spread(items: list[Feeds], most: int) -> list[Feeds]:
    return items if len(items) <= most else [items[at * len(items) // most] for at in range(most)]


def _parted(sample: Feeds, usage: WayOfUse) -> tuple[list[Feeds], list[Feeds]]:
    """The start and the end of the one signal. If it cannot be cut, all of it judges."""
    length = usage.length(sample)
    tail = _accepted(round(length * _HELD_SHARE), sample, usage)
    head = _accepted(length - tail, sample, usage)
    if length < _FEWEST_FRAMES or not (head and tail):
        return [], [sample]
    axes = usage.axes(sample)
    return [frames_of(sample, axes, 0, head)], [frames_of(sample, axes, length - tail)]


def _pieces(sample: Feeds, usage: WayOfUse) -> list[Feeds]:
    length, axes = usage.length(sample), usage.axes(sample)
    width = max(sum(sample[name].size for name in axes) // length, 1)
    most = min(_PIECE_STEPS if usage.state else _PIECE_FRAMES, max(_PIECE_ELEMENTS // width, 64))
    count = -(-length // most)
    if count == 1 or not (size := _accepted(length // count, sample, usage)):
        return [sample]
    return [frames_of(sample, axes, at * size, (at + 1) * size) for at in range(count)]


def _accepted(most: int, sample: Feeds, usage: WayOfUse) -> int:
    """The greatest length up to `most` that the model is known to take, or 0."""
    if usage.state:
        return most
    if usage.chunks is None or len({sample[n].shape[a] for n, a in usage.axes(sample).items()}) > 1:
        return 0
    lengths = np.arange(max(most - usage.chunks.lengths.period, 0), most + 1)
    return int(lengths[usage.chunks.lengths.accepts(lengths)].max(initial=0))
