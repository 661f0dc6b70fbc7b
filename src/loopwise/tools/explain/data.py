"""An explanation as plain data."""

from dataclasses import dataclass

from loopwise.tools.explain.page import render
from loopwise.tools.explain.records import (
    FeedSummary,
    KernelTiming,
    Machine,
    Pass,
    Stage,
    Streaming,
)


@dataclass(frozen=True, slots=True)
class Explanation:
    """What `explain` found. `dataclasses.asdict` makes it fit for JSON."""

    model: str
    feeds: tuple[FeedSummary, ...]
    is_stream: bool  # Whether a run is one steady push, and not the whole model.
    seconds: float  # Of a run without probes, called from Python.
    machine: Machine
    passes: tuple[Pass, ...]  # Those that come before all stages.
    stages: tuple[Stage, ...]
    reference_stages: tuple[str, ...]  # The nodes of each stage that runs in Python.
    kernels: tuple[KernelTiming, ...]  # Those that ran, by time lost.
    streaming: Streaming | None
    why_no_stream: str | None

    @property
    def kernel_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def limit_seconds(self) -> float:
        return sum(kernel.limit_seconds for kernel in self.kernels)

    def html(self) -> str:
        """One page that needs no other file."""
        return render(self)
