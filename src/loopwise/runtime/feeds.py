"""Checks the feeds of a run against a model's inputs, and brings them into a dense form."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwise.errors import FeedError, quoted, suggestion
from loopwise.runtime.memory import Array

Feeds = dict[str, Array]

CONTAINER = np.dtype("V")  # Stands for the type of a sequence, an optional or a map.


class Input(NamedTuple):
    """An input as the model and the options declare it."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None  # A string is a size that may vary; None, any shape.
    is_optional: bool = False

    def __str__(self) -> str:
        if self.dtype == CONTAINER:
            return "container"
        dims = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.dtype}[{dims}]"

    def with_time(self, axis: int | None) -> Input:
        shape = enumerate(self.shape or ())
        return self._replace(shape=tuple("time" if at == axis else size for at, size in shape))


def frames_of(feeds: Feeds, axes: Mapping[str, int], start: int, stop: int | None = None) -> Feeds:
    part = slice(start, stop)
    return feeds | {name: feeds[name][*[slice(None)] * axis, part] for name, axis in axes.items()}


def run_failure(messages: Sequence[str], status: int | None) -> FeedError:
    """The error for the status that a native call gave in place of results."""
    if status is None:
        return FeedError("Another thread is using this stream.\n  Give each thread a `fork`.")
    return FeedError(f"{messages[status - 1]}\n  Check the values that are fed.")


def checked_feeds(
    feeds: object, inputs: Sequence[Input], constants: Mapping[str, object]
) -> dict[str, Array]:
    names = [each.name for each in inputs]
    if not isinstance(feeds, Mapping):
        raise FeedError(
            f"The feeds must be a dictionary of arrays, not a {type(feeds).__name__}.\n"
            f"  Its keys are the model's inputs: {quoted(names)}."
        )
    for name in feeds:
        if name in constants:
            raise FeedError(f'"{name}" was fixed by `constants`, so it is no input. Leave it out.')
        if name not in names:
            raise FeedError(
                f'The model has no input "{name}".{suggestion(name, names)}\n'
                f"  Its inputs are {quoted(names)}."
            )
    missing = [f'"{i.name}" ({i})' for i in inputs if i.name not in feeds and not i.is_optional]
    if missing:
        raise FeedError(f"No feed was given for {', '.join(missing)}.\n  Every input needs one.")
    return {each.name: _dense(feeds[each.name], each) for each in inputs if each.name in feeds}


def as_scalar(array: Array, declared: Sequence[object] | None) -> Array:
    """A scalar input also takes an array of one element, as in ONNX Runtime."""
    return array.reshape(()) if declared == () and array.size == 1 else array


def held_scalars(feeds: Any, inputs: Collection[Input]) -> Any:
    """Beside several steps, one element for a scalar input holds for them all.

    Beside a single step it stays a step, which may differ from the next at no cost.
    """
    if not isinstance(feeds, Mapping):
        return feeds
    arrays = {i: feeds[i.name] for i in inputs if isinstance(feeds.get(i.name), np.ndarray)}
    if all(x.ndim <= len(i.shape or ()) or len(x) == 1 for i, x in arrays.items()):
        return feeds
    return {**feeds, **{i.name: as_scalar(x, i.shape) for i, x in arrays.items()}}


def _dense(feed: Any, wanted: Input) -> Any:
    if wanted.dtype == CONTAINER:
        return feed
    try:
        array = np.asarray(feed)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FeedError(f'The feed for "{wanted.name}" is not an array: {error}') from error
    if wanted.dtype.hasobject and array.dtype.kind in "UST":
        array = (np.char.decode(array) if array.dtype.kind == "S" else array).astype(object)
    dtype, shape = array.dtype, array.shape

    def misfit(remedy: str) -> FeedError:
        # Only now, since naming a type takes longer than all the checks.
        return FeedError(
            f'The feed for "{wanted.name}" is {dtype}{list(shape)}, but the model takes {wanted}.'
            f"\n  {remedy}"
        )

    if _in_native_order(array.dtype) != wanted.dtype and not _is_plain_fit(feed, array, wanted):
        raise misfit(f"Convert it with .astype(np.{wanted.dtype}).")
    array = as_scalar(array, wanted.shape)
    if wanted.shape is not None:
        if array.ndim != len(wanted.shape):
            raise misfit(f"It needs {len(wanted.shape)} dimensions; reshape it.")
        for axis, (size, declared) in enumerate(zip(array.shape, wanted.shape, strict=True)):
            if isinstance(declared, int) and size != declared:
                raise misfit(f"Axis {axis} must have size {declared}, not {size}.")
    return np.require(array, wanted.dtype, ["C", "A", "E"]).view(wanted.dtype)


def _in_native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _is_plain_fit(feed: object, array: Array, wanted: Input) -> bool:
    """Python's own numbers and lists have no width, so they take the model's if they fit it."""
    if (
        not isinstance(feed, int | float | list | tuple)
        or array.dtype.kind not in "biuf"
        or wanted.dtype.hasobject
    ):
        return False
    with np.errstate(all="ignore"):
        return wanted.dtype.kind == "f" or np.array_equal(array.astype(wanted.dtype), array)
