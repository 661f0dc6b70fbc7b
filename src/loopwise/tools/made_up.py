"""Feeds for timing or checking a model, where the user gave none."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from loopwise.errors import FeedError, LoopwiseError, ModelError, OptionError
from loopwise.runtime.feeds import Input
from loopwise.runtime.memory import Array

_LENGTHS = (128, 16_000)  # The second is for waveforms, whose models refuse the first.
_MOST_ELEMENTS = 1 << 24


def can_make_up(wanted: Input) -> bool:
    return wanted.shape is not None and wanted.dtype.kind in "biuf"


def choose_shapes(
    inputs: Iterable[Input],
    open_size: Callable[[Input, int], int],
    refusal: type[LoopwiseError] = FeedError,
) -> dict[Input, list[int]]:
    """A shape for each input that needs a feed. `open_size` is given an input and an axis."""
    shapes = {}
    for each in (each for each in inputs if not each.is_optional):
        if not can_make_up(each):
            raise refusal(
                f'Cannot make up a feed for "{each.name}" ({each}): it is no tensor of numbers '
                "with a known rank.\n  Give a feed for it, or its shape in `shapes`."
            )
        sizes = enumerate(each.shape or ())
        shapes[each] = [n if isinstance(n, int) else open_size(each, at) for at, n in sizes]
    return shapes


def draw_feeds(
    shapes: Mapping[Input, Sequence[int]], integers: Callable[[Input], range], seed: int = 0
) -> dict[str, Array]:
    """Floats from N(0, 1), and integers from the range that `integers` gives for their input."""
    random, feeds = np.random.default_rng(seed), {}
    for each, shape in shapes.items():
        low, high, is_float = integers(each).start, integers(each).stop, each.dtype.kind == "f"
        drawn = random.standard_normal(shape) if is_float else random.integers(low, high, shape)
        feeds[each.name] = np.asarray(drawn).astype(each.dtype)
    return feeds


def random_feeds(inputs: Iterable[Input], size: int) -> dict[str, Array]:
    """Feeds to compare results on: `size` for each open dimension, and integers from 0 to 1."""
    return draw_feeds(choose_shapes(inputs, lambda *_: size), lambda _: range(2), seed=size)


def complete(
    inputs: Sequence[Input], given: Mapping[str, Any], axes: Mapping[str, int], length: int
) -> dict[str, Any]:
    """Feeds to time on: those `given`, and made-up ones for the other inputs.

    An open size is that of a given feed, `length`, or 1. Integers are ones, since a 0 could be a
    length and leave nothing to time.
    """
    if not isinstance(given, Mapping):
        raise FeedError(f"The feeds must be a dictionary of arrays, not a {type(given).__name__}.")
    known: dict[object, int] = {
        dim: size
        for each in inputs
        if len(shape := getattr(given.get(each.name), "shape", ())) == len(each.shape or ())
        for dim, size in zip(each.shape or (), shape, strict=True)
        if isinstance(dim, str) and dim != "?"
    }

    def open_size(each: Input, axis: int) -> int:
        return known.get((each.shape or ())[axis], length if is_long(each, axis, axes) else 1)

    shapes = choose_shapes([i for i in inputs if i.name not in given], open_size, OptionError)
    for each, sizes in shapes.items():
        if tuple(sizes) != each.shape and math.prod(sizes) > _MOST_ELEMENTS:
            raise FeedError(
                f'Cannot make up a feed for "{each.name}" ({each}): {sizes} is too large a guess.\n'
                "  Give a feed for it, or its shape in `shapes`."
            )
    return {**given, **draw_feeds(shapes, lambda _: range(1, 2))}


def is_long(wanted: Input, axis: int, axes: Mapping[str, int]) -> bool:
    """Whether the axis is time. Without `axes`, any is that does not look like a batch."""
    if axes:
        return axes.get(wanted.name) == axis
    first, *_ = shape = wanted.shape or ()
    is_in_a_state = isinstance(first, int) and first > 1 and shape[axis] == "?"  # Layers, batch.
    name = str(shape[axis]).lower()
    if axis == 0:
        return name == "t" or name.startswith(("time", "seq", "frame"))
    return "batch" not in name and not is_in_a_state


def first_that_runs(
    run: Callable[[Mapping[str, Any]], object],
    inputs: Sequence[Input],
    given: Mapping[str, Any],
    axes: Mapping[str, int],
) -> dict[str, Any]:
    """Complete feeds, which `run` has accepted."""
    refused: list[tuple[dict[str, Any], Exception]] = []
    for length in _LENGTHS:
        try:
            feeds = complete(inputs, given, axes, length)
        except FeedError:
            if refused:
                break
            raise
        try:
            run(feeds)
        except (FeedError, ModelError) as error:
            if feeds.keys() == given.keys():
                raise
            refused.append((feeds, error))
        else:
            return feeds
    feeds, first = refused[0]
    guesses = ", ".join(f'"{n}" {list(feeds[n].shape)}' for n in feeds if n not in given)
    raise FeedError(
        f"{first}\n  These feeds were made up: {guesses}. Give real ones, `shapes` or `constants`."
    ) from first
