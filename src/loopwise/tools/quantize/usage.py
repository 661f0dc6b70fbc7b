"""How the user runs the model: whole, step by step with state, or in chunks along time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from loopwise.errors import LoopwiseError
from loopwise.graph import Graph
from loopwise.jit.model import compile
from loopwise.jit.streaming import stream
from loopwise.options import Options
from loopwise.runtime.feeds import Feeds, frames_of
from loopwise.streaming import ChunkModel, Request, to_chunks

_BURST = 64  # Pushes that are timed together, so that the weights lie where a stream has them.


def chunks_of(graph: Graph, time: Mapping[str, int], chunk: int | None = None) -> ChunkModel | None:
    """None if the model does not stream along these axes."""
    try:
        return to_chunks(graph.clone(), Request(time, chunk, open_size=1), Options())
    except LoopwiseError:
        return None


@dataclass(frozen=True, slots=True)
class WayOfUse:
    time: Mapping[str, int]
    state: Mapping[str, str]
    ranks: Mapping[str, int | None]  # Of the inputs, as they are declared.
    chunks: ChunkModel | None  # With `time`, if the model streams.
    options: Options

    def axes(self, sample: Feeds) -> Mapping[str, int]:
        """The time axis of each feed that has one."""
        if not self.state:
            return {name: axis for name, axis in self.time.items() if name in sample}
        return {name: 0 for name, x in sample.items() if x.ndim != self.ranks[name]}

    def length(self, sample: Feeds) -> int:
        return next((int(sample[name].shape[axis]) for name, axis in self.axes(sample).items()), 1)

    @property
    def frames_in_call(self) -> int | None:
        """None if a call takes a whole sample."""
        return 1 if self.state else self.chunks.chunk if self.chunks else None

    def calls_in(self, sample: Feeds) -> float:
        return self.length(sample) / self.frames_in_call if self.frames_in_call else 1

    @property
    def _keywords(self) -> dict[str, Any]:
        return {"skip": self.options.skip, "threads": self.options.threads, "cache": False}

    def runner(self, graph: Graph, samples: Sequence[Feeds]) -> Callable[[Feeds], Feeds]:
        """A function from a whole sample, such as these, to the outputs that are not state."""
        if not self.state:
            model = compile(graph, **self._keywords)
            if len({tuple(x.shape for x in sample.values()) for sample in samples}) > 1:
                model.warm(samples[0])
            return model.run
        steps = stream(graph, state=self.state, **self._keywords)

        def run(sample: Feeds) -> Feeds:
            steps.reset()
            return steps.push(sample)

        return run

    def workload(
        self, graph: Graph, sample: Feeds, run: Callable[[Feeds], Feeds]
    ) -> tuple[Callable[[], object], int]:
        """Typical work to time, and how many calls it makes. `run` is the graph's runner."""
        if (size := self.frames_in_call) is None:
            return partial(run, sample), 1
        way: dict[str, Any] = {"state": self.state} if self.state else {"time": self.time}
        live = stream(graph, chunk=None if self.state else size, **way, **self._keywords)
        axes, starts = self.axes(sample), range(0, max(self.length(sample) - size, 0) + 1, size)
        parts = (frames_of(sample, axes, start, start + size) for start in starts[:_BURST])
        pushes = [{name: np.array(x, order="C") for name, x in part.items()} for part in parts]
        # Such a model looks up positions in a table, and so cannot go on for ever.
        must_restart = self.chunks is not None and self.chunks.lengths.maximum is not None

        def burst() -> None:
            if must_restart:
                live.reset()
            for feeds in pushes:
                live.push(feeds)

        return burst, len(pushes)
