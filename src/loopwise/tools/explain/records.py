"""The parts of an explanation. Times are in seconds, and amounts are those of one run."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Pass:
    name: str
    nodes_before: int
    nodes_after: int
    operators: dict[str, int]  # How many of each were gained, or lost if negative.
    rules: dict[str, int]  # How often each applied.


@dataclass(frozen=True, slots=True)
class LoopWork:
    name: str
    steps: int | None  # None if it ends on a condition.
    invariant: tuple[str, ...]  # Hoisted: computed once.
    batched: tuple[str, ...]  # Hoisted: computed for many steps at once.
    sequential: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class NestAxis:
    extent: int
    is_reduced: bool
    lanes: int  # More than 1 on the vector axis.
    tile: int  # Vectors along the vector axis, else elements.


@dataclass(frozen=True, slots=True)
class KernelTiming:
    """One timed call: a kernel, or a short loop that runs several in one function."""

    nodes: tuple[str, ...]
    stage: int
    position: int  # In the order in which its stage runs them.
    nests: tuple[tuple[NestAxis, ...], ...]  # The loops of each kernel, from the outermost in.
    is_scalar: bool  # Whether some nest of more than one element uses no vectors.
    trips: float
    seconds: float
    multiply_adds: float
    bytes: float
    limit_seconds: float
    bound: Literal["compute", "memory"]

    @property
    def lost_seconds(self) -> float:
        return max(self.seconds - self.limit_seconds, 0)


@dataclass(frozen=True, slots=True)
class Allocation:
    name: str
    offset: int
    bytes: int
    first: int  # The positions of the kernels between which it is live, both included.
    last: int


@dataclass(frozen=True, slots=True)
class Stage:
    """One piece of native code, with an arena of its own."""

    passes: tuple[Pass, ...]
    loops: tuple[LoopWork, ...]
    kernels: int
    inplace: int
    arena_bytes: int
    weight_bytes: int
    state_bytes: int
    allocations: tuple[Allocation, ...]
    live_bytes: tuple[int, ...]  # At each position.


@dataclass(frozen=True, slots=True)
class OutputTiming:
    """`context`, `lookahead` and `latency` count input frames."""

    name: str
    axis: int
    frames: int  # In each chunk.
    context: int | None  # None if a recurrence makes it unbounded.
    lookahead: int
    latency: int


@dataclass(frozen=True, slots=True)
class Streaming:
    chunk: int
    time_axes: dict[str, int]
    outputs: tuple[OutputTiming, ...]


@dataclass(frozen=True, slots=True)
class Machine:
    target: str
    processor: str
    multiply_adds_per_second: float  # Of float32, on one core.
    working_set_bytes: int
    bytes_per_second: float  # When reading that working set.
    probe_seconds: float  # What was subtracted from each timed call.


@dataclass(frozen=True, slots=True)
class FeedSummary:
    name: str
    type: str
    is_made_up: bool
