"""A stream over a one-step model with explicit state.

Its steps become a Scan, so in a push of many steps all that is not recurrent runs as a batch.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from loopwise import pipeline
from loopwise.api.feeds import Input, checked_feeds, declared_inputs
from loopwise.api.model import Model
from loopwise.api.stream import Stream
from loopwise.errors import FeedError, LoopwiseError
from loopwise.graph import Graph, Symbol, dims
from loopwise.options import Options
from loopwise.rewrite.specialize import fix_constants
from loopwise.runtime.memory import Array
from loopwise.streaming.preparation import in_recent_opset
from loopwise.streaming.steps import require_state_pairs, scan_over_steps

Feeds = dict[str, Array]


class _Feed(NamedTuple):
    """What the code for a push depends on, of one feed."""

    name: str
    shape: tuple[int, ...]  # Of one step.
    is_stacked: bool
    value: int | None  # Of a whole number for all steps, such as a sample rate.


class _Compiled:
    def __init__(self, graph: Graph, pairs: Mapping[str, str], options: Options) -> None:
        self.zeros = {
            value.name: np.zeros(dims.static(value.shape) or (), value.dtype)
            for value in graph.inputs
            if value.name in pairs
        }
        # Apart, so that single steps keep code of their own, which has no loop.
        self.single, self.many = (Model(graph, options) for _ in range(2))


class StepStream(Stream):
    def __init__(self, graph: Graph, pairs: Mapping[str, str], options: Options) -> None:
        """The options' shapes and constants have been applied to `graph`."""
        require_state_pairs(graph, pairs)
        self._pairs, self._constants = dict(pairs), options.constants
        self._declared = {
            each.name: each for each in declared_inputs(graph) if each.name not in pairs
        }
        self.inputs = tuple(map(_stacked, self._declared.values()))
        self.output_names = tuple(p.name for p in graph.ports if p.name not in pairs.values())
        options = replace(options, shapes={}, constants={}, flushes_denormals=True)
        graph = in_recent_opset(graph)
        self._compiled = lru_cache(8)(lambda feeds: _compile(graph, self._pairs, feeds, options))
        values = dict(zip((port.name for port in graph.ports), graph.outputs, strict=True))
        self._latest = {
            name: np.empty((0, *(dims.static(values[name].shape) or ())), values[name].dtype)
            for name in self.output_names
        }
        self._state: Feeds = {}
        self._signature: tuple[_Feed, ...] = ()
        self._code: _Compiled | None = None

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        try:
            # Anything but plain arrays like the last ones is checked in full.
            arrays = [feeds[feed.name] for feed in self._signature]
            is_usual = len(arrays) == len(feeds) > 0 and all(map(_is_like, arrays, self._signature))
        except (KeyError, TypeError, IndexError):
            is_usual = False
        signature, code, state = self._signature, self._code, self._state
        if not is_usual or code is None:
            feeds, signature = self._checked(feeds)
            code = self._compiled(signature)
            state = state or code.zeros
        given = {feed.name: feeds[feed.name] for feed in signature if feed.value is None}
        counts = {len(given[feed.name]) for feed in signature if feed.is_stacked}
        if len(counts) > 1:
            raise FeedError(
                f"A push needs equally many steps of each input, but has {sorted(counts)}."
            )
        results = (code.single if 1 in counts else code.many).run(given | state)
        self._state = {name: results[feeder] for name, feeder in self._pairs.items()}
        self._latest = {name: results[name] for name in self.output_names}
        self._signature, self._code = signature, code
        return dict(self._latest)

    def _checked(self, given: Mapping[str, Any]) -> tuple[Feeds, tuple[_Feed, ...]]:
        expected = [
            each if _is_held(given, each) else _stacked(each) for each in self._declared.values()
        ]
        feeds = checked_feeds(given, expected, self._constants)
        signature = []
        for name, array in feeds.items():
            is_stacked = not _is_held(given, self._declared[name])
            is_setting = not array.ndim and array.dtype.kind in "biu"
            value = int(array) if is_setting else None
            signature.append(_Feed(name, array.shape[is_stacked:], is_stacked, value))
        if not any(feed.is_stacked for feed in signature):
            raise FeedError(
                "No feed has an axis of steps.\n  "
                f"Stack steps on a new axis 0, even a single one: {self.inputs[0]}."
            )
        for feed, before in zip(signature, self._signature, strict=False):
            if feed.name == before.name and feed.shape != before.shape:
                raise FeedError(
                    f'A step of "{feed.name}" has the shape {list(feed.shape)}, and had '
                    f"{list(before.shape)} in the first push.\n"
                    "  Shapes stay fixed until `flush` or `reset`."
                )
        return feeds, tuple(signature)

    def flush(self) -> dict[str, Array]:
        self.reset()
        return {name: array[:0].copy() for name, array in self._latest.items()}

    def reset(self) -> None:
        self._state, self._signature, self._code = {}, (), None

    def fork(self) -> Self:
        return copy.copy(self)  # A push replaces the state's arrays, and never writes to them.


def _stacked(declared: Input) -> Input:
    return declared._replace(shape=None if declared.shape is None else ("steps", *declared.shape))


def _is_held(feeds: object, declared: Input) -> bool:
    """Whether a feed comes without an axis of steps, and so holds for all of them."""
    if not isinstance(feeds, Mapping) or declared.name not in feeds or declared.shape is None:
        return False
    feed = feeds[declared.name]
    return getattr(feed, "ndim", None if isinstance(feed, list | tuple) else 0) == len(
        declared.shape
    )


def _is_like(array: object, feed: _Feed) -> bool:
    if type(array) is not np.ndarray or array.ndim != len(feed.shape) + feed.is_stacked:
        return False
    is_same_value = feed.value is None or bool(array == feed.value)
    return is_same_value and array.shape[feed.is_stacked :] == feed.shape


def _compile(
    step: Graph, pairs: Mapping[str, str], feeds: tuple[_Feed, ...], options: Options
) -> _Compiled:
    """Exporters rarely say which of a state's open sizes is the batch, so each is tried."""
    shapes = {feed.name: feed.shape for feed in feeds}
    sizes: dict[Symbol, int] = {
        dim: size
        for value in step.inputs
        for dim, size in zip(value.shape or (), shapes.get(value.name, ()), strict=False)
        if isinstance(dim, Symbol)
    }
    errors = []
    for guess in dict.fromkeys([*sizes.values(), 1]):
        graph = pipeline.without_defaults(step, [*shapes, *pairs])
        fix_constants(graph, {feed.name: feed.value for feed in feeds if feed.value is not None})
        for value in graph.inputs:
            closed = (
                sizes.get(n, guess) if isinstance(n, Symbol) else n for n in value.shape or ()
            )
            value.shape = shapes.get(value.name, tuple(closed))
        held = [feed.name for feed in feeds if not feed.is_stacked]
        try:
            return _Compiled(
                scan_over_steps(graph, pairs, held, exposes_state=True), pairs, options
            )
        except LoopwiseError as error:
            errors.append(error)
    raise errors[0]
