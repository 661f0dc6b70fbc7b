"""An explanation: plain data, which can show itself as a page of HTML."""

from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from loopwise.errors import printable
from loopwise.tools.explain import wording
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
        environment = Environment(
            loader=PackageLoader("loopwise.tools.explain", "."),
            autoescape=True,
            undefined=StrictUndefined,
            finalize=_shown,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        template = environment.get_template("page.html")
        return template.render(found=self, say=wording, outline=_outline)


def _shown(value: object) -> object:
    """What a macro gives is a subclass, and has been through here already."""
    return printable(value) if type(value) is str else value


def _outline(stage: Stage) -> str:
    """The live bytes as an SVG path of steps, in a box that is 1000 high."""
    heights = [1000 * (1 - live / stage.arena_bytes) for live in stage.live_bytes]
    return f"M0 {heights[0]:.1f}" + "".join(f"V{height:.1f}h1" for height in heights)
