"""The explanation as one page of HTML."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from loopwise.errors import printable
from loopwise.tools.explain import wording
from loopwise.tools.explain.records import Stage


def render(found: object) -> str:
    """The page of an `Explanation`."""
    environment = Environment(
        loader=PackageLoader("loopwise.tools.explain", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("page.html")
    return template.render(found=found, say=wording, outline=_outline)


def _shown(value: object) -> object:
    """What a macro gives is a subclass, and has been through here already."""
    return printable(value) if type(value) is str else value


def _outline(stage: Stage) -> str:
    """The live bytes as an SVG path of steps, in a box that is 1000 high."""
    heights = [1000 * (1 - live / stage.arena_bytes) for live in stage.live_bytes]
    return f"M0 {heights[0]:.1f}" + "".join(f"V{height:.1f}h1" for height in heights)
