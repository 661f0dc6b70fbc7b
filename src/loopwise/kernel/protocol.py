"""How the chunks of a stream's program join into the whole result."""

from typing import NamedTuple

from loopwise.graph import Dim, Symbol
from loopwise.runtime.state import StatePlace


class Output(NamedTuple):
    """Chunk `k` gives `frames` frames along `axis`, from number `k * frames - delay` on.

    With a backlog, chunks before `first` give nothing, and that one gives all frames up to its own.
    """

    axis: int
    frames: int
    delay: int
    length: Dim  # In all. Its one symbol is the length of the input.
    backlog: int = 0

    @property
    def first(self) -> int:
        return (self.backlog + self.delay) // self.frames if self.backlog else 0


class RunLengths(NamedTuple):
    """How many chunks one run of a stream's program takes."""

    usual: int = 1  # The steady path takes exactly so many,
    most: int = 1  # and the general path any number up to this,
    settled: int = 0  # but only one before this chunk.


class Controls(NamedTuple):
    """What the driver tells each run of a stream's program."""

    chunks: Symbol  # Those that have run.
    is_steady: Symbol
    frames: Symbol  # How many are real.
    more: Symbol  # The further chunks in this run. Its inputs and outputs are that much longer.
    is_stale: Symbol  # An input without time has changed since the last run.


class StreamProtocol(NamedTuple):
    chunk: int
    lead: int  # Frames of chunk 0 that come before the input.
    latency: int
    warmup: int  # From this chunk on, a full one may take the steady path.
    input_axes: dict[str, int]  # Of time, in each input that has it.
    outputs: tuple[Output, ...]
    states: tuple[StatePlace, ...]
    length: Symbol  # Of the input.
    conditions: tuple[Dim, ...]  # None of these is negative at a length that is exact.
    longest: int | None
    lengths: str  # The exact lengths, in words.
    controls: Controls
    capacity: int | None
    most_chunks: int  # That ever run, if scratch memory grows with them.
    runs: RunLengths
    prelude_bytes: int  # Of what is derived from the inputs without time.
