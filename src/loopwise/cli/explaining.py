"""The compiler's side of `loopwise explain`, apart so that other commands start without Jinja."""

from collections.abc import Sequence
from pathlib import Path

from loopwise import pipeline
from loopwise.cli.arrays import read_feeds
from loopwise.cli.options import Keywords, console, error_console
from loopwise.graph.inputs import declared_inputs
from loopwise.options import Options
from loopwise.tools.explain.data import Explanation
from loopwise.tools.explain.entry import explain
from loopwise.tools.explain.terminal import summary


def show_explanation(
    model: Path,
    files: Sequence[str],
    top: int,
    seconds: float,
    streaming: Keywords,
    keywords: Keywords,
    *,
    shows_tiles: bool,
) -> Explanation:
    inputs = declared_inputs(pipeline.load(model, Options.of(**keywords))) if files else ()
    states = streaming["state"] or ()
    given = read_feeds(files, [each for each in inputs if each.name not in states])
    with error_console.status("Compiling and timing"):
        found = explain(model, given, seconds=seconds, **streaming, **keywords)
    console.print(summary(found, top, shows_tiles=shows_tiles))
    return found
