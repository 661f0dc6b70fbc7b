"""Finds the layout of each input that takes a recording. This needs the graph."""

from collections.abc import Collection, Mapping

from loopwise.cli.audio.layout import MOST_CHANNELS, AudioLayout
from loopwise.cli.audio.recording import Recording
from loopwise.errors import FeedError, OptionError
from loopwise.graph import Graph, Value
from loopwise.streaming.request import require_among, time_axes

_MOST_MICROPHONES = 32
_SURELY_TIME = 1024  # No count of channels or features is this high.


def require_feeds(
    graph: Graph, fed: Collection[str], timed: Collection[str], states: Collection[str]
) -> None:
    inputs = [value for value in graph.inputs if value.name not in states]
    for option, named in (("FEEDS", fed), ("time", timed)):
        for name in named:
            require_among(name, [value.name for value in inputs], option, "input")
    for value in inputs:
        if value.name not in fed and value not in graph.defaults:
            raise FeedError(
                f"No feed was given for {value}.\n  Feed it a file, fix it with --constants "
                f"{value.name}=VALUE or, if it is state, use --state {value.name}=OUTPUT."
            )


def layout_of(
    graph: Graph, value: Value, recording: Recording, time: Mapping[str, int], in_steps: bool
) -> AudioLayout:
    if value.dtype is None or value.dtype.kind != "f" or value.shape == ():
        raise FeedError(
            f'Cannot feed "{recording.path}" to {value}: samples are a series of floats.\n'
            "  Name the input that takes them, as in NAME=FILE.wav, or feed an .npy file."
        )
    if value.shape is None:
        raise OptionError(
            f"The shape of {value} is not known.\n  Give it, as in --shapes {value.name}=1,T."
        )
    fixed = {at: size for at, size in enumerate(value.shape) if isinstance(size, int)}
    if value.name in time:
        axis = time_axes(graph, time)[value.name]
    else:
        axis = _time_axis(graph, value, fixed, in_steps)
    channel_axis = _channel_axis(value, axis, fixed, recording)
    sizes = {channel_axis: recording.channels, axis: fixed.get(axis)}
    shape = tuple(sizes.get(at, 1) for at in range(len(value.shape)))
    return AudioLayout(shape, axis, channel_axis)


def _time_axis(graph: Graph, value: Value, fixed: Mapping[int, int], in_steps: bool) -> int:
    """An open axis, unless a fixed one looks like a window. Axis 0 is often a batch."""
    free = [at for at in range(len(value.shape or ())) if at not in fixed]
    longest = max(reversed(list(fixed)), key=fixed.__getitem__, default=0)
    shortest_window = 3 if in_steps else MOST_CHANNELS + 1 if free == [0] else _SURELY_TIME
    if not free or fixed.get(longest, 0) >= shortest_window:
        return longest
    if len(free) == 1 or (len(free) == 2 and free[0] == 0 and in_steps):
        return free[-1]
    alone = Graph(graph.context)
    alone.inputs = [value]
    try:
        return time_axes(alone, None)[value.name]
    except OptionError:
        raise OptionError(
            f"Cannot tell which axis of {value} is time.\n"
            f"  Name it, as in --time {value.name}:{free[-1]}."
        ) from None


def _channel_axis(value: Value, axis: int, fixed: Mapping[int, int], recording: Recording) -> int:
    others = [at for at in range(len(value.shape or ())) if at != axis]
    wide = [at for at in others if fixed.get(at, 1) != 1]
    free = [at for at in others if at not in fixed]
    expected = fixed[wide[0]] if wide else 1
    # Four axes, as in [1, bins, 1, 2], are those of a spectrum.
    is_spectrum = len(wide) > 1 or (bool(wide) and len(others) > 2)
    if is_spectrum or (expected > _MOST_MICROPHONES and expected != recording.channels):
        raise FeedError(
            f'"{recording.path}" has {_channels(recording.channels)}, but {value} '
            "looks like features, not like the samples of that many channels.\n"
            "  Compute the features first, and feed them as an .npy file."
        )
    if not wide and free and free[-1] > 0:
        return free[-1]
    if recording.channels != expected:
        remedy = f"Convert the file to {_channels(expected)}"
        if free and not wide:
            sizes = (recording.channels if at == 0 else n for at, n in enumerate(value.shape or ()))
            shape = ",".join(str(n) if isinstance(n, int) else "T" for n in sizes)
            remedy += f", or run its channels as a batch with --shapes {value.name}={shape}"
        raise FeedError(
            f'"{recording.path}" has {_channels(recording.channels)}, but the model takes '
            f"{_channels(expected)}: {value}, with time on axis {axis}.\n  {remedy}."
        )
    return wide[0] if wide else axis


def _channels(count: int) -> str:
    return f"{count} channel{'s' * (count != 1)}"
