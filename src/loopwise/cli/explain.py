"""`loopwise explain`."""

from pathlib import Path
from typing import Annotated

import typer

import loopwise
from loopwise.cli import options
from loopwise.cli.arrays import feed_paths, read_feeds
from loopwise.cli.options import console, error_console
from loopwise.errors import OptionError
from loopwise.frontends.overwriting import require_inputs_kept
from loopwise.options import Options
from loopwise.runtime.drafts import drafted


@options.with_flags(keywords=options.model_keywords, streaming=options.stream_keywords)
def explain(
    model: options.ModelPath,
    feeds: options.ArrayFiles = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it all as one page.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many kernels the summary lists.")] = 10,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time it.")] = 1.0,
    *,
    streaming: options.Keywords,
    keywords: options.Keywords,
) -> None:
    """Show what the compiler did, and where the time goes. Missing feeds are made up."""
    from loopwise import pipeline
    from loopwise.graph.inputs import declared_inputs
    from loopwise.tools.explain.terminal import summary

    if html is not None:
        _require_page_name(html)
        require_inputs_kept(html, model, feed_paths(feeds))
    inputs = declared_inputs(pipeline.load(model, Options.of(**keywords))) if feeds else ()
    states = streaming["state"] or ()
    given = read_feeds(feeds or (), [each for each in inputs if each.name not in states])
    with error_console.status("Compiling and timing"):
        found = loopwise.explain(model, given, seconds=seconds, **streaming, **keywords)
    console.print(summary(found, top))
    if html is not None:
        with drafted(html) as draft:
            draft.write_text(found.html(), encoding="utf-8")
        console.print(f'\nWrote "{html}".')


def _require_page_name(path: Path) -> None:
    """Keeps `--html feeds.npz`, with the page's name forgotten, from overwriting the feeds."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise OptionError(f'Cannot write "{path}": its name must end in .html.')
