"""`loopwise explain`."""

from pathlib import Path
from typing import Annotated

import typer

from loopwise.cli import options
from loopwise.cli.arrays import feed_paths
from loopwise.cli.options import console
from loopwise.errors import OptionError
from loopwise.frontends.overwriting import require_inputs_kept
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
    tiles: Annotated[
        bool, typer.Option("--tiles", help="Show vectors and tiles in loops.")
    ] = False,
    *,
    streaming: options.Keywords,
    keywords: options.Keywords,
    precision: options.PrecisionFlag = "float32",
) -> None:
    """Show what the compiler did, and where the time goes. Missing feeds are made up."""
    from loopwise.cli.explaining import show_explanation

    if html is not None:
        _require_page_name(html)
        require_inputs_kept(html, model, feed_paths(feeds))
    keywords.update(precision=precision)
    found = show_explanation(
        model, feeds or (), top, seconds, streaming, keywords, shows_tiles=tiles
    )
    if html is not None:
        with drafted(html) as draft:
            draft.write_text(found.html(), encoding="utf-8")
        console.print(f'\nWrote "{html}".')


def _require_page_name(path: Path) -> None:
    """Keeps `--html feeds.npz`, with the page's name forgotten, from overwriting the feeds."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise OptionError(f'Cannot write "{path}": its name must end in .html.')
