"""`loopwise optimize IN OUT`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.table import Table

from loopwise.cli import options
from loopwise.cli.options import console, error_console
from loopwise.frontends.overwriting import require_inputs_kept
from loopwise.options import Options


@options.with_flags(keywords=options.model_keywords)
def optimize(
    source: Annotated[Path, typer.Argument(metavar="IN", help="The model to read.")],
    target: Annotated[
        Path, typer.Argument(metavar="OUT", help="The file to write. May be IN, if that is ONNX.")
    ],
    *,
    keywords: options.Keywords,
    transform: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also run an installed transform.")
    ] = None,
    check: Annotated[bool, typer.Option(help="Compare both models on random feeds.")] = True,
    external_data: Annotated[
        bool, typer.Option("--external-data", help="Put weights beside OUT, even under 2 GB.")
    ] = False,
) -> None:
    """Write a smaller ONNX model with the same inputs, outputs and results."""
    from loopwise.frontends.onnx.saving import INLINE_LIMIT, save_graph, stored_bytes
    from loopwise.tools.optimize import operator_counts, optimize_graph, prepared_graph

    require_inputs_kept(target, source, may_replace_onnx=True)
    chosen = Options.of(**keywords)
    with error_console.status("Reading") as status:
        graph = prepared_graph(source, chosen)
        counts, size = operator_counts(graph), stored_bytes(graph)
        # A copy would keep the old weights alive beside the new ones.
        original = graph.clone() if check and size <= INLINE_LIMIT else None
        optimize_graph(graph, chosen, transform or (), status.update)
        verdict = "Not checked: running both models would take several times their size."
        if original is not None:
            from loopwise.tools.check.rewrite_check import check_rewrite

            status.update("Checking")
            verdict = check_rewrite(source, chosen.constants, original, graph)
        status.update("Writing")
        files = save_graph(graph, target, external=external_data)
    console.print(_table(counts, operator_counts(graph), size, stored_bytes(graph)))
    if check:
        console.print(verdict, soft_wrap=True)
    for file in files:
        console.print(f"Wrote {file} ({decimal(file.stat().st_size)}).", soft_wrap=True)


def _table(before: Counter[str], after: Counter[str], old_size: int, new_size: int) -> Table:
    table = Table(box=None)
    table.add_column("operator")
    for heading in ("before", "after"):
        table.add_column(heading, justify="right")
    for name in sorted(before | after):
        style = "dim" if before[name] == after[name] else None
        table.add_row(name, f"{before[name]:,}", f"{after[name]:,}", style=style)
    table.add_row("all nodes", f"{before.total():,}", f"{after.total():,}", style="bold")
    table.add_row("weights", decimal(old_size), decimal(new_size), style="bold")
    return table
