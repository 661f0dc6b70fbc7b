"""A stream over an offline or a fixed-window model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from loopwise.api import pickles
from loopwise.api.chunk_facts import ChunkFacts, cut, frames_of, no_frames
from loopwise.api.feeds import Input, checked_feeds, declared_inputs, run_failure
from loopwise.api.recipe import Recipe
from loopwise.api.stream import Stream
from loopwise.errors import FeedError, ModelError
from loopwise.limits import run_in_memory
from loopwise.runtime.executable import Executable
from loopwise.runtime.fingerprint import source_digest
from loopwise.runtime.memory import Array, aligned_bytes
from loopwise.runtime.state import (
    CHUNKS,
    IS_STEADY,
    REAL_FRAMES,
    control_words,
    read_state,
    write_state,
)

if TYPE_CHECKING:
    from loopwise.api.lockstep import Lockstep
    from loopwise.graph import Graph
    from loopwise.streaming import ChunkModel

Feeds = dict[str, Array]
# For each input that is fed: its name, and its shape with None for time.
Signature = tuple[tuple[str, tuple[int | None, ...]], ...]

_MOST_PROBED_CHUNKS = 32
_PROBE_TOLERANCE = 1e-2  # Above what quantization makes of last bits; below any misread state.


class _Compiled(NamedTuple):
    model: ChunkFacts
    executable: Executable


class _Outline(NamedTuple):
    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]
    axes: dict[str, int]


class ChunkSource:
    """The compiler's side of a stream and its forks. A warm start reads none of it."""

    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        """`request` holds the keywords of a `Request`."""
        self.recipe, self.request = recipe, request
        self.options = replace(recipe.options, shapes={}, constants={})

    @cached_property
    def graph(self) -> Graph:
        """The options' shapes and constants have been applied to it."""
        from loopwise.streaming.preparation import freeze_structure

        graph = self.recipe.prepared(for_stream=True)
        freeze_structure(graph)
        return graph

    def recall(self, label: object, make: Callable[[], Any]) -> Any:
        return self.recipe.recall(("chunks", self.request, label), make)

    def outline(self) -> _Outline:
        from loopwise.streaming.request import Request, time_axes

        request = Request(**self.request)
        axes = time_axes(self.graph, request.time)
        inputs = (each.with_time(axes.get(each.name)) for each in declared_inputs(self.graph))
        return _Outline(tuple(inputs), tuple(port.name for port in self.graph.ports), axes)

    def chunks(self, signature: Signature) -> ChunkModel:
        from loopwise import pipeline
        from loopwise.streaming import Request, to_chunks

        graph = pipeline.without_defaults(self.graph, dict(signature))
        options = replace(self.options, shapes=dict(signature))
        return to_chunks(graph, Request(**self.request), options)

    def compiled(self, signature: Signature) -> _Compiled:
        compiled: _Compiled = self.recall(signature, partial(self._compile, signature))
        return compiled

    def _compile(self, signature: Signature) -> _Compiled:
        from loopwise import pipeline

        model = self.chunks(signature)
        executable = pipeline.compile_stream(model, self.options)
        return _Compiled(ChunkFacts.of(model), executable)

    def batched(self, signature: Signature) -> Executable | None:
        return self.recall(("batch", signature), partial(self._batch, signature)) or None

    def _batch(self, signature: Signature) -> Executable | Literal[False]:
        from loopwise import pipeline
        from loopwise.api.lockstep import BLOCK
        from loopwise.rewrite.specialize import fix_constants

        model = self.chunks(signature)
        graph = model.steady
        fix_constants(graph, {"stream.frames": model.chunk})
        shapes = {value.name: value.shape or () for value in graph.inputs}
        pairs = {f"stream.state.{i}": f"stream.next.{i}" for i in range(len(model.states))}
        # These round differently, and a stream of its own has neither.
        options = replace(self.options, skip=self.options.skip | {"winograd", "integer_products"})
        return pipeline.compile_batch(graph, options, shapes, pairs, model.outputs, BLOCK) or False

    def analyse_open(self) -> Feeds:
        """Refuses what cannot stream, with 1 for each open size, unless that size does not fit."""
        from loopwise.streaming import Request, StreamError, to_chunks

        graph, request = self.graph, Request(**self.request, open_size=1)
        try:
            return no_frames(to_chunks(graph.clone(), request, self.options))
        except (ModelError, StreamError) as error:
            if isinstance(error, StreamError) and not isinstance(error.__cause__, ModelError):
                raise
        values = zip(graph.ports, graph.outputs, strict=True)
        return {port.name: np.empty(0, value.dtype) for port, value in values}


def _decline(_: object) -> None:
    return None


class ChunkStream(Stream):
    def __init__(self, recipe: Recipe, request: Mapping[str, Any]) -> None:
        self._recipe, self._constants = recipe, recipe.options.constants
        self._source = source = ChunkSource(recipe, request)
        self.inputs, self.output_names, self._axes = source.recall("outline", source.outline)
        self._compiled = lru_cache(8)(source.compiled)  # Forks share it.
        self._batched = lru_cache(8)(source.batched)
        self._running: _Running | None = None
        self._steady: Callable[[object], Any] = _decline
        required = {each.name: each.shape or () for each in self.inputs if not each.is_optional}
        signature = self._signature(required)
        if any(isinstance(size, str) for _, shape in signature for size in shape):
            self._blank: Feeds = source.recall("open", source.analyse_open)
        else:
            self._blank = self._compiled(signature).model.blank()

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        results: Feeds = self._steady(feeds)
        return results if type(results) is dict else self._push_checked(feeds)

    def _signature(self, shapes: Mapping[str, tuple[Any, ...]]) -> Signature:
        return tuple(
            (name, tuple(None if at == self._axes.get(name) else n for at, n in enumerate(shape)))
            for name, shape in shapes.items()
        )

    @run_in_memory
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

    def _adopt(self, running: _Running | None) -> None:
        self._running = running
        self._steady = running.steady_call() if running else _decline

    @run_in_memory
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
        twin = self._twin()
        twin._adopt(self._running and self._running.fork())
        return twin

    def _started(self) -> _Running:
        assert self._running is not None
        return self._running

    def _progress(self) -> tuple[Signature, int]:
        return self._started().signature, self._started().length

    def _lockstep(self) -> Lockstep:
        from loopwise.api.lockstep import Lockstep

        running = self._started()
        model, own = running.compiled
        states = [(place.dtype, place.shape) for place in own.states]
        return Lockstep(
            self._batched(running.signature) if Lockstep.may_pay(states, own) else None,
            [Input(*slot) for slot in own.inputs],
            model.inputs,
            {name: output.axis for name, output in model.outputs.items()},
            model.blank(),
            states,
            may_fail=bool(own.messages),
            chunk=model.chunk,
            warmup=model.warmup,
            longest=model.longest,
            keeps_feeds=bool(running.timeless),
        )

    def _lend(self) -> tuple[list[Array], Feeds | None]:
        running = self._started()
        states = read_state(running.compiled.executable.states, running.state)
        if not (running.waiting or running.timeless):
            return states, None
        waiting = {name: array.copy() for name, array in running.staged.items()}
        return states, frames_of(waiting, self._axes, 0, running.waiting)

    def _take_back(self, states: Sequence[Array]) -> None:
        running = self._started()
        write_state(running.compiled.executable.states, running.state, states)
        running.waiting = 0
        self._adopt(running)

    def __reduce__(self) -> pickles.Reduced:
        running = self._running and self._running.portable()
        request = self._source.request
        return pickles.reduced("chunk stream", self._recipe, request=request, running=running)

    @staticmethod
    def _restored(
        recipe: Recipe, request: Mapping[str, Any], running: pickles.Record | None
    ) -> ChunkStream:
        stream = ChunkStream(recipe, request)
        if running:
            signature = running["signature"]
            resumed = _Running(stream._compiled(signature), signature)
            resumed.resume(running)
            stream._adopt(resumed)
        return stream


class _Running:
    """A stream between its first push and its end."""

    def __init__(self, compiled: _Compiled, signature: Signature) -> None:
        self.compiled, self.signature = compiled, signature
        self.model, executable = compiled
        self.state = aligned_bytes(executable.state_bytes)
        self.controls = control_words(self.state)
        # The chunk being filled, and the latest value of each input that has no time.
        self.staged = {slot.name: np.zeros(slot.shape, slot.dtype) for slot in executable.inputs}
        self.timeless = [name for name in self.staged if name not in self.model.inputs]
        self.waiting = 0
        binding = executable.bind(self.staged, self.state)
        assert binding is not None
        self.binding = binding

    def fork(self) -> _Running:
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

    def portable(self) -> pickles.Record:
        return {
            "signature": self.signature,
            "states": read_state(self.compiled.executable.states, self.state),
            "staged": {name: array.copy() for name, array in self.staged.items()},
            "waiting": self.waiting,
            "release": source_digest(),
            "probe": self._probe(chunks := min(self.model.warmup + 2, _MOST_PROBED_CHUNKS)),
            "probed_chunks": chunks,
        }

    def resume(self, record: pickles.Record) -> None:
        places, states = self.compiled.executable.states, record["states"]
        fresh = read_state(places, self.state)
        pickles.require_alike(dict(enumerate(states)), dict(enumerate(fresh)), "the state")
        pickles.require_alike(record["staged"], self.staged, "a chunk of")
        if not 0 <= record["waiting"] < self.model.chunk or states[0] < 0:
            raise pickles.misfit("its count of frames is impossible")
        write_state(places, self.state, states)
        self.restore((self.state, record["staged"], record["waiting"]))
        # Another release may keep something else in a state of the same shape.
        if record["release"] is None or record["release"] != source_digest():
            stored, now = record["probe"], self._probe(record["probed_chunks"])
            pickles.require_alike(stored, now, "what comes next of")
            for name, old in stored.items():
                scale = np.abs(old[np.isfinite(old)], dtype=float).max(initial=1)
                if not np.allclose(now[name], old, 0, _PROBE_TOLERANCE * scale, equal_nan=True):
                    raise pickles.misfit(f'"{name}" would go on differently')

    def _probe(self, chunks: int) -> Feeds:
        """What a fork gives for a fixed input. That input is part of the format of pickles."""
        twin, feeds = self.fork(), dict(self.staged)
        parts = []
        for name in self.model.inputs:
            like = feeds[name]
            ramp = (np.arange(like.size) % 7 + 1) / 8  # Zeros, as integers.
            feeds[name] = (ramp * (like.dtype.kind == "f")).astype(like.dtype).reshape(like.shape)
        with suppress(FeedError):  # The model may take no more frames, or not these.
            for _ in range(chunks):
                parts.append(twin.accept(feeds, self.model.chunk))
        return self._joined(parts)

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
        has_limit = model.longest is not None
        if self.waiting or self.controls[CHUNKS] < model.warmup or has_limit:
            return _decline
        self.controls[IS_STEADY:] = 1, model.chunk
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
        return int(self.controls[CHUNKS]) * self.model.chunk + self.waiting

    def accept(self, feeds: Feeds, count: int) -> Feeds:
        model, parts = self.model, []
        if model.longest is not None and self.length + count > model.longest:
            raise FeedError(
                f"This push would make the input {self.length + count} frames long, and the model "
                f"takes at most {model.longest}.\n  Call `flush` before that."
            )
        self._keep_timeless(feeds)
        done = 0
        while done < count:
            taken = min(model.chunk - self.waiting, count - done)
            for name, axis in model.inputs.items():
                place = cut(self.staged[name], axis, self.waiting, self.waiting + taken)
                place[...] = cut(feeds[name], axis, done, done + taken)
            done, self.waiting = done + taken, (self.waiting + taken) % model.chunk
            if not self.waiting:
                parts.append(self._run(model.chunk))
        return self._joined(parts)

    def drain(self) -> Feeds:
        model, length, parts = self.model, self.length, []
        if length and not model.accepts(length):
            raise FeedError(
                f"Cannot end the stream after {length} frames: it is exact for {model.lengths}.\n"
                "  Push more frames, or call `reset` to drop the input."
            )
        totals = {name: model.output_length(name, length) * bool(length) for name in model.outputs}
        real = self.waiting
        for name, axis in model.inputs.items():
            cut(self.staged[name], axis, real)[...] = 0
        while any(self._first(name) < total for name, total in totals.items() if total):
            parts.append(self._run(real, totals))
            real = 0
        return self._joined(parts)

    def _first(self, name: str) -> int:
        """The number of the first frame of an output that the next chunk gives."""
        output = self.model.outputs[name]
        return int(self.controls[CHUNKS]) * output.frames - output.delay

    def _run(self, real: int, totals: Mapping[str, int] | None = None) -> Feeds:
        model = self.model
        is_steady = totals is None and self.controls[CHUNKS] >= model.warmup
        firsts = {} if is_steady else {name: self._first(name) for name in model.outputs}
        self.controls[IS_STEADY], self.controls[REAL_FRAMES] = is_steady, real
        results = self.binding.call(self.staged)
        if not isinstance(results, dict):
            raise run_failure(self.binding.messages, results)
        for name, first in firsts.items():
            stop = None if totals is None else max(totals[name] - first, 0)
            results[name] = cut(
                results[name], model.outputs[name].axis, max(-first, 0), stop
            ).copy()
        return results

    def _joined(self, parts: list[Feeds]) -> Feeds:
        if len(parts) <= 1:
            return parts[0] if parts else self.model.blank()
        outputs = self.model.outputs.items()
        return {name: np.concatenate([part[name] for part in parts], y.axis) for name, y in outputs}
