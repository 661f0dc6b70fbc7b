"""Feeds for timing or checking a model, where the user gave none."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwise.errors import FeedError, ModelError, OptionError
from loopwise.graph.inputs import declared_inputs
from loopwise.runtime.feeds import Input
from loopwise.runtime.memory import Array

if TYPE_CHECKING:
    from loopwise.graph import Graph

_LENGTHS = (128, 16_000)  # The second is for waveforms, whose models refuse the first.
_MOST_ELEMENTS = 1 << 24


def random_array(
    random: np.random.Generator,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    integers: tuple[int, int] = (0, 2),
) -> Array:
    """Floats from N(0, 1), or integers in a range that leaves out its end."""
    is_float = dtype.kind == "f"
    drawn = random.standard_normal(shape) if is_float else random.integers(*integers, shape)
    return np.asarray(drawn).astype(dtype)


def random_feeds(graph: Graph, size: int) -> dict[str, Array]:
    """Floats from N(0, 1) and integers from 0 to 1, with `size` for each open dimension."""
    random, feeds = np.random.default_rng(size), {}
    for each in declared_inputs(graph):
        if each.is_optional:
            continue
        if each.shape is None or each.dtype.kind not in "biuf":
            raise FeedError(_no_feed_for(each))
        shape = [dim if isinstance(dim, int) else size for dim in each.shape]
        feeds[each.name] = random_array(random, shape, each.dtype)
    return feeds


def _no_feed_for(wanted: Input) -> str:
    return (
        f'Cannot make up a feed for "{wanted.name}" ({wanted}): it is no tensor of numbers '
        "with a known rank.\n  Give a feed for it, or its shape in `shapes`."
    )


def complete(
    inputs: Sequence[Input], given: Mapping[str, Any], axes: Mapping[str, int], length: int
) -> dict[str, Any]:
    """Adds random floats, or ones. An open size is that of a given feed, `length`, or 1."""
    if not isinstance(given, Mapping):
        raise FeedError(f"The feeds must be a dictionary of arrays, not a {type(given).__name__}.")
    known = {
        dim: size
        for each in inputs
        if len(shape := getattr(given.get(each.name), "shape", ())) == len(each.shape or ())
        for dim, size in zip(each.shape or (), shape, strict=True)
        if isinstance(dim, str) and dim != "?"
    }
    feeds, random = dict(given), np.random.default_rng(0)
    for each in inputs:
        if each.name in given or each.is_optional:
            continue
        if each.shape is None or each.dtype.kind not in "biuf":
            raise OptionError(_no_feed_for(each))
        sizes = [
            dim
            if isinstance(dim, int)
            else known.get(dim, length if is_long(each, at, axes) else 1)
            for at, dim in enumerate(each.shape)
        ]
        if any(isinstance(dim, str) for dim in each.shape) and math.prod(sizes) > _MOST_ELEMENTS:
            raise FeedError(
                f'Cannot make up a feed for "{each.name}" ({each}): {sizes} is too large a guess.\n'
                "  Give a feed for it, or its shape in `shapes`."
            )
        feeds[each.name] = random_array(random, sizes, each.dtype, integers=(1, 2))
    return feeds


def is_long(wanted: Input, axis: int, axes: Mapping[str, int]) -> bool:
    """Time, if it is known which axis that is. Else all that does not look like a batch."""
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
