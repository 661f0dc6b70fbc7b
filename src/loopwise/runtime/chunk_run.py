"""The state of a stream in mid-flow, and the cutting of pushes into chunks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from loopwise.api import pickles
from loopwise.errors import FeedError
from loopwise.jit.chunk_source import Compiled, Feeds, Signature
from loopwise.runtime.chunk_facts import cut
from loopwise.runtime.feeds import run_failure
from loopwise.runtime.fingerprint import source_digest
from loopwise.runtime.journal import Journal
from loopwise.runtime.memory import Array, aligned_bytes
from loopwise.runtime.state import (
    CHUNKS,
    IS_STEADY,
    REAL_FRAMES,
    control_words,
    read_state,
    write_state,
)
from loopwise.runtime.stream import decline

_MOST_PROBED_CHUNKS = 32
_PROBE_TOLERANCE = 1e-2  # Above what quantization makes of last bits; below any misread state.


class Saved(NamedTuple):
    """What a push is about to overwrite, beyond the reach of the journal."""

    waiting: int
    staged: Feeds
    state: Array | None


class Running:
    """A stream between its first push and its end."""

    def __init__(self, compiled: Compiled, signature: Signature) -> None:
        self.compiled, self.signature = compiled, signature
        self.model, executable = compiled
        self.state = aligned_bytes(executable.state_bytes)
        self.controls = control_words(self.state)
        self.chunks = self.controls[CHUNKS : CHUNKS + 1].data  # Quicker to read than an array.
        # The chunk being filled, and the latest value of each input that has no time.
        self.staged = {slot.name: np.zeros(slot.shape, slot.dtype) for slot in executable.inputs}
        self.timeless = [name for name in self.staged if name not in self.model.inputs]
        self.waiting = 0
        self.staged_at = 0  # The count of chunks when those latest values were last written here.
        # For each input with time: its chunk, and the index of the axes before that of time.
        self.timed = [
            (name, self.staged[name], (slice(None),) * axis)
            for name, axis in self.model.inputs.items()
        ]
        self.journal = Journal(self.state, self.staged, executable.work, self.timeless)
        binding = executable.bind(self.staged, self.state, self.journal)
        assert binding is not None
        self.binding = binding

    def fork(self) -> Running:
        twin = Running(self.compiled, self.signature)
        twin.restore(Saved(self.waiting, self.held(), self.state))
        return twin

    def held(self) -> Feeds:
        """A copy of the chunk being filled, and of the latest inputs without time."""
        self._catch_up()
        return {name: array.copy() for name, array in self.staged.items()}

    def _catch_up(self) -> None:
        """A steady call leaves its inputs without time only in the journal."""
        chunks = self.chunks[0]
        if self.timeless and chunks != self.staged_at:
            latest = self.journal.feeds(chunks - 1)
            for name in self.timeless:
                self.staged[name][...] = latest[name]
        self.staged_at = chunks

    def save(self, frames: int | None) -> Saved:
        """What it takes to undo a push of so many frames, or with None the end of the input."""
        if frames is None:
            return Saved(self.waiting, self.held(), self.state.copy())
        count = (self.waiting + frames) // self.model.chunk
        is_in_reach = self.journal.outlasts(self.chunks[0], count)
        staged = self.held() if self.timeless or (count and self.waiting) else {}
        return Saved(self.waiting, staged, None if is_in_reach else self.state.copy())

    def restore(self, saved: Saved) -> None:
        if saved.state is not None:
            self.state[:] = saved.state
            self.journal.restart()
        for name, array in saved.staged.items():
            self.staged[name][...] = array
        self.waiting, self.staged_at = saved.waiting, self.chunks[0]

    def rewind(self, chunks: int, saved: Saved | None) -> None:
        """Go back to after so many chunks. If this is cut short, another call goes on with it."""
        if saved is None or saved.state is None:
            if self.chunks[0] > chunks:
                self.state[:] = self.journal.checkpoint
            for chunk in range(self.chunks[0], chunks):
                self._run(self.journal.feeds(chunk), self.model.chunk)
        if saved:
            self.restore(saved)

    def portable(self) -> pickles.Record:
        return {
            "signature": self.signature,
            "states": read_state(self.compiled.executable.states, self.state),
            "staged": self.held(),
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
        self.restore(Saved(record["waiting"], record["staged"], self.state))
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
        twin, feeds = self.fork(), self.held()
        parts = []
        for name in self.model.inputs:
            like = feeds[name]
            ramp = (np.arange(like.size) % 7 + 1) / 8  # Zeros, as integers.
            feeds[name] = (ramp * (like.dtype.kind == "f")).astype(like.dtype).reshape(like.shape)
        with suppress(FeedError):  # The model may take no more frames, or not these.
            for _ in range(chunks):
                parts.append(twin.accept(feeds, self.model.chunk))
        return self._joined(parts)

    def steady_call(self) -> Callable[[object], Any]:
        """The native call itself, if a push of one whole chunk needs nothing more."""
        model = self.model
        has_limit = model.longest is not None
        if self.waiting or self.chunks[0] < model.warmup or has_limit:
            return decline
        self.controls[IS_STEADY], self.controls[REAL_FRAMES] = 1, model.chunk
        return self.binding.call

    @property
    def length(self) -> int:
        return self.chunks[0] * self.model.chunk + self.waiting

    def frames_in(self, feeds: object) -> int | None:
        """None unless `feeds` are plain arrays that need no further check."""
        if type(feeds) is not dict or len(feeds) != len(self.staged):
            return None
        count, axes = None, self.model.inputs
        for name, like in self.staged.items():
            array = feeds.get(name)
            if (
                type(array) is not np.ndarray
                or array.dtype != like.dtype
                or array.ndim != like.ndim
            ):
                return None
            wanted = list(like.shape)
            if name in axes:
                wanted[axes[name]] = count = array.shape[axes[name]] if count is None else count
            if array.shape != tuple(wanted):
                return None
        return count

    def accept(self, feeds: Mapping[str, Array], count: int) -> Feeds:
        model, parts = self.model, []
        if model.longest is not None and self.length + count > model.longest:
            raise FeedError(
                f"This push would make the input {self.length + count} frames long, and the model "
                f"takes at most {model.longest}.\n  Call `flush` before that."
            )
        for name in self.timeless:
            self.staged[name][...] = feeds[name]
        done, chunk = 0, model.chunk
        while done < count:
            taken = min(chunk - self.waiting, count - done)
            place, part = slice(self.waiting, self.waiting + taken), slice(done, done + taken)
            for name, staged, before in self.timed:
                staged[*before, place] = feeds[name][*before, part]
            done, self.waiting = done + taken, (self.waiting + taken) % chunk
            if not self.waiting:
                parts.append(self._run(self.staged, chunk))
        self.staged_at = self.chunks[0]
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
            parts.append(self._run(self.staged, real, totals))
            real = 0
        return self._joined(parts)

    def _first(self, name: str) -> int:
        """The number of the first frame of an output that the next chunk gives."""
        output = self.model.outputs[name]
        return self.chunks[0] * output.frames - output.delay

    def _run(self, feeds: Feeds, real: int, totals: Mapping[str, int] | None = None) -> Feeds:
        model = self.model
        is_steady = totals is None and self.chunks[0] >= model.warmup
        firsts = {} if is_steady else {name: self._first(name) for name in model.outputs}
        self.controls[IS_STEADY], self.controls[REAL_FRAMES] = int(is_steady), real
        results = self.binding.call(feeds)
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
