"""A stream over an offline or a fixed-window model."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from loopwise import pipeline
from loopwise.api.feeds import Input, checked_feeds, declared_inputs, run_failure
from loopwise.api.stream import Stream
from loopwise.errors import FeedError, ModelError
from loopwise.graph import Graph, dims
from loopwise.options import Options
from loopwise.runtime.executable import Executable
from loopwise.runtime.memory import Array, aligned_bytes
from loopwise.streaming import ChunkModel, Request, StreamError, to_chunks
from loopwise.streaming.preparation import freeze_structure
from loopwise.streaming.request import time_axes

Feeds = dict[str, Array]
# For each input that is fed: its name, and its shape with None for time.
Signature = tuple[tuple[str, tuple[int | None, ...]], ...]

_CHUNKS, _IS_STEADY, _REAL_FRAMES = range(3)  # The control words at the front of the state.


class _Compiled(NamedTuple):
    model: ChunkModel
    executable: Executable


def _decline(_: object) -> None:
    return None


def _cut(array: Array, axis: int, start: int, stop: int | None = None) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]


class ChunkStream(Stream):
    def __init__(self, graph: Graph, request: Request, options: Options) -> None:
        """The options' shapes and constants have been applied to `graph`."""
        freeze_structure(graph)
        self._constants = options.constants
        self._axes = axes = time_axes(graph, request.time)
        self.inputs = tuple(
            _with_time(each, axes.get(each.name)) for each in declared_inputs(graph)
        )
        self.output_names = tuple(port.name for port in graph.ports)
        options = replace(options, shapes={}, constants={})

        def compiled(signature: Signature) -> _Compiled:
            fed = replace(options, shapes=dict(signature))
            model = to_chunks(pipeline.without_defaults(graph, dict(signature)), request, fed)
            return _Compiled(model, pipeline.compile_stream(model, options))

        self._compiled = lru_cache(8)(compiled)  # Forks share it.
        self._running: _Running | None = None
        self._steady: Callable[[object], Any] = _decline
        required = [each for each in self.inputs if not each.is_optional]
        if all(dims.static(_sizes(each, axes.get(each.name))) is not None for each in required):
            signature = self._signature({each.name: each.shape or () for each in required})
            self._blank = _no_frames(self._compiled(signature).model)
        else:
            self._blank = _analyse_open(graph, request, options)

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        results: Feeds = self._steady(feeds)
        return results if type(results) is dict else self._push_checked(feeds)

    def _signature(self, shapes: Mapping[str, tuple[Any, ...]]) -> Signature:
        return tuple(
            (name, tuple(None if at == self._axes.get(name) else n for at, n in enumerate(shape)))
            for name, shape in shapes.items()
        )

    def _push_checked(self, given: Mapping[str, Any]) -> Feeds:
        feeds = checked_feeds(given, self.inputs, self._constants)
        counts = {name: feeds[name].shape[axis] for name, axis in self._axes.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f'{count} for "{name}"' for name, count in counts.items())
            raise FeedError(f"A push needs equally many frames of each input, but has {listed}.")
        signature = self._signature({name: array.shape for name, array in feeds.items()})
        running = self._running or _Running(self._compiled(signature), signature)
        for name, shape in set(signature).symmetric_difference(running.signature):
            sizes = ", ".join(
                "time" if n is None else str(n) for n in dict(running.signature).get(name, shape)
            )
            raise FeedError(
                f'The feed for "{name}" is not like that of the first push ([{sizes}]).\n'
                "  Shapes stay fixed until `flush` or `reset`."
            )
        with running.all_or_nothing():
            results = running.accept(feeds, max(counts.values()))
        self._adopt(running)
        return results

    def _adopt(self, running: "_Running | None") -> None:
        self._running = running
        self._steady = running.steady_call() if running else _decline

    def flush(self) -> dict[str, Array]:
        if self._running is None:
            return {name: array.copy() for name, array in self._blank.items()}
        with self._running.all_or_nothing():
            results = self._running.drain()
        self.reset()
        return results

    def reset(self) -> None:
        self._adopt(None)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._adopt(self._running and self._running.fork())
        return twin


def _with_time(declared: Input, axis: int | None) -> Input:
    shape = enumerate(declared.shape or ())
    return declared._replace(shape=tuple("time" if at == axis else size for at, size in shape))


def _sizes(declared: Input, axis: int | None) -> Iterator[Any]:
    return (size for at, size in enumerate(declared.shape or ()) if at != axis)


def _no_frames(model: ChunkModel) -> Feeds:
    values = zip(model.general.ports, model.general.outputs, strict=True)
    blocks = {port.name: np.empty(dims.static(v.shape) or (), v.dtype) for port, v in values}
    return {name: _cut(blocks[name], y.axis, 0, 0).copy() for name, y in model.outputs.items()}


def _analyse_open(graph: Graph, request: Request, options: Options) -> Feeds:
    """Refuses what cannot stream, with 1 for each open size, unless that size does not fit."""
    try:
        return _no_frames(to_chunks(graph.clone(), replace(request, open_size=1), options))
    except (ModelError, StreamError) as error:
        if isinstance(error, StreamError) and not isinstance(error.__cause__, ModelError):
            raise
    values = zip(graph.ports, graph.outputs, strict=True)
    return {port.name: np.empty(0, value.dtype) for port, value in values}


class _Running:
    """A stream between its first push and its end."""

    def __init__(self, compiled: _Compiled, signature: Signature) -> None:
        self.compiled, self.signature = compiled, signature
        self.model, executable = compiled
        self.state = aligned_bytes(executable.state_bytes)
        self.controls = self.state[:24].view(np.int64)
        # The chunk being filled, and the latest value of each input that has no time.
        self.staged = {slot.name: np.zeros(slot.shape, slot.dtype) for slot in executable.inputs}
        self.timeless = [name for name in self.staged if name not in self.model.inputs]
        self.waiting = 0
        self.blank = _no_frames(self.model)
        binding = executable.bind(self.staged, self.state)
        assert binding is not None
        self.binding = binding

    def fork(self) -> "_Running":
        twin = _Running(self.compiled, self.signature)
        twin.restore(self.snapshot())
        return twin

    def snapshot(self) -> tuple[Array, Feeds, int]:
        return (
            self.state.copy(),
            {n: array.copy() for n, array in self.staged.items()},
            self.waiting,
        )

    def restore(self, snapshot: tuple[Array, Feeds, int]) -> None:
        self.state[:], staged, self.waiting = snapshot
        for name, array in staged.items():
            self.staged[name][...] = array

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Only a model that checks its data can fail between the chunks of one call."""
        before = self.snapshot() if self.binding.messages else None
        try:
            yield
        except FeedError:
            if before:
                self.restore(before)
            raise

    def steady_call(self) -> Callable[[object], Any]:
        """The native call itself, if a push of one whole chunk needs nothing more."""
        model = self.model
        has_limit = model.lengths.maximum is not None
        if self.waiting or self.controls[_CHUNKS] < model.warmup or has_limit:
            return _decline
        self.controls[_IS_STEADY:] = 1, model.chunk
        return self._call_and_keep if self.timeless else self.binding.call

    def _call_and_keep(self, feeds: Any) -> Any:
        results = self.binding.call(feeds)
        if type(results) is dict:
            self._keep_timeless(feeds)
        return results

    def _keep_timeless(self, feeds: Feeds) -> None:
        for name in self.timeless:
            self.staged[name][...] = feeds[name]

    @property
    def length(self) -> int:
        return int(self.controls[_CHUNKS]) * self.model.chunk + self.waiting

    def accept(self, feeds: Feeds, count: int) -> Feeds:
        model, parts = self.model, []
        if model.lengths.maximum is not None and self.length + count > model.lengths.maximum:
            raise FeedError(
                f"This push would make the input {self.length + count} frames long, and the model "
                f"takes at most {model.lengths.maximum}.\n  Call `flush` before that."
            )
        self._keep_timeless(feeds)
        done = 0
        while done < count:
            taken = min(model.chunk - self.waiting, count - done)
            for name, axis in model.inputs.items():
                place = _cut(self.staged[name], axis, self.waiting, self.waiting + taken)
                place[...] = _cut(feeds[name], axis, done, done + taken)
            done, self.waiting = done + taken, (self.waiting + taken) % model.chunk
            if not self.waiting:
                parts.append(self._run(model.chunk))
        return self._joined(parts)

    def drain(self) -> Feeds:
        model, length, parts = self.model, self.length, []
        if length and not model.lengths.accepts(length):
            raise FeedError(
                f"Cannot end the stream after {length} frames: it is exact for {model.lengths}.\n"
                "  Push more frames, or call `reset` to drop the input."
            )
        totals = {name: model.output_length(name, length) * bool(length) for name in model.outputs}
        real = self.waiting
        for name, axis in model.inputs.items():
            _cut(self.staged[name], axis, real)[...] = 0
        while any(self._first(name) < total for name, total in totals.items() if total):
            parts.append(self._run(real, totals))
            real = 0
        return self._joined(parts)

    def _first(self, name: str) -> int:
        """The number of the first frame of an output that the next chunk gives."""
        output = self.model.outputs[name]
        return int(self.controls[_CHUNKS]) * output.frames - output.delay

    def _run(self, real: int, totals: Mapping[str, int] | None = None) -> Feeds:
        model = self.model
        is_steady = totals is None and self.controls[_CHUNKS] >= model.warmup
        firsts = {} if is_steady else {name: self._first(name) for name in model.outputs}
        self.controls[_IS_STEADY], self.controls[_REAL_FRAMES] = is_steady, real
        results = self.binding.call(self.staged)
        if not isinstance(results, dict):
            raise run_failure(self.binding.messages, results)
        for name, first in firsts.items():
            stop = None if totals is None else max(totals[name] - first, 0)
            results[name] = _cut(
                results[name], model.outputs[name].axis, max(-first, 0), stop
            ).copy()
        return results

    def _joined(self, parts: list[Feeds]) -> Feeds:
        if len(parts) <= 1:
            return parts[0] if parts else {n: a.copy() for n, a in self.blank.items()}
        outputs = self.model.outputs.items()
        return {name: np.concatenate([part[name] for part in parts], y.axis) for name, y in outputs}
