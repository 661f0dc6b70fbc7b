"""The summary for a terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from loopwise.errors import printable
from loopwise.tools.explain import wording
from loopwise.tools.explain.data import Explanation
from loopwise.tools.explain.records import Pass
from loopwise.tools.explain.wording import counted, duration, listed, size

_MOST_LOOPS = 8


def summary(found: Explanation, top: int, *, shows_tiles: bool = False) -> Group:
    """The report for a terminal, with the `top` kernels that lose the most time."""
    parts: list[RenderableType] = [_text(found.model, "bold"), _overview(found)]
    for title, section in (
        ("Passes", _passes(found)),
        ("Loops", _loops(found)),
        ("Streaming", _streaming(found)),
        ("Kernels, by time lost", _kernels(found, top, shows_tiles)),
    ):
        parts += [Text(f"\n{title}", "bold"), *section]
    return Group(*parts)


def _text(text: str, style: str = "") -> Text:
    """Unlike a string, a `Text` is never read as markup."""
    return Text(printable(text), style)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], numbers: range) -> Table:
    columns = (
        Column(each, justify="right", no_wrap=True)
        if at in numbers
        else Column(each, overflow="fold")
        for at, each in enumerate(headings)
    )
    table = Table(*columns, box=None, show_header=any(headings), header_style="dim")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _overview(found: Explanation) -> Table:
    times = (
        f"{duration(found.seconds)}; kernels {duration(found.kernel_seconds)}, "
        f"their limit {duration(found.limit_seconds)}"
    )
    rows = [
        ("feeds", ", ".join(wording.feeds(found.feeds)) or "none"),
        ("steady push" if found.is_stream else "run", times),
        ("machine", wording.machine(found.machine)),
    ]
    for number, stage in enumerate(found.stages, 1):
        facts = (
            f"{counted(stage.kernels, 'kernel')}, {stage.inplace} in place; "
            f"arena {size(stage.arena_bytes)}, {size(max(stage.live_bytes, default=0))} live at "
            f"most; weights {size(stage.weight_bytes)}"
        )
        state = f"; state {size(stage.state_bytes)}" if stage.state_bytes else ""
        rows.append((f"stage {number}" if len(found.stages) > 1 else "program", facts + state))
    rows += [("in Python", f"slowly, not in kernels: {s}") for s in found.reference_stages]
    return _table(("", ""), rows, range(0))


def _passes(found: Explanation) -> Iterator[RenderableType]:
    def row(each: Pass, prefix: str = "") -> tuple[str, ...]:
        what = wording.firings(each.rules) or wording.changes(each.operators)
        counts = f"{each.nodes_before:,}", f"{each.nodes_after:,}"
        return prefix + each.name, *counts, listed(what, 3)

    rows = list(map(row, found.passes))
    for number, stage in enumerate(found.stages, 1):
        rows += [row(each, f"{number}: " * (len(found.stages) > 1)) for each in stage.passes]
    yield _table(("pass", "nodes", "after", "rules, or operators"), rows, range(1, 3))


def _loops(found: Explanation) -> Iterator[RenderableType]:
    rows = [
        (
            loop.name,
            "varies" if loop.steps is None else f"{loop.steps:,}",
            listed([*loop.invariant, *loop.batched], 2) or "nothing",
            listed(loop.sequential, 2) or "nothing",
        )
        for stage in found.stages
        for loop in stage.loops
    ]
    if not rows:
        yield Text(" None.")
        return
    yield _table(("loop", "steps", "hoisted", "left in it"), rows[:_MOST_LOOPS], range(1, 2))
    if len(rows) > _MOST_LOOPS:
        yield Text(f" And {len(rows) - _MOST_LOOPS} more.")


def _streaming(found: Explanation) -> Iterator[RenderableType]:
    if found.streaming is None:
        yield from (_text(f" {line}") for line in (found.why_no_stream or "").split("\n"))
        return
    yield Text(f" In input frames, with chunks of {found.streaming.chunk:,}:")
    rows = [
        (f'"{y.name}"', wording.context(y), f"{y.lookahead:,}", f"{y.latency:,}")
        for y in found.streaming.outputs
    ]
    yield _table(("output", "context", "lookahead", "latency"), rows, range(1, 4))


def _kernels(found: Explanation, top: int, shows_tiles: bool) -> Iterator[RenderableType]:
    say = wording.nest if shows_tiles else wording.loops
    rows = [
        (
            *map(duration, (k.lost_seconds, k.seconds, k.limit_seconds)),
            listed(list(map(say, k.nests)), 2, "; ") + " (scalar)" * k.is_scalar,
            listed(k.nodes, 2),
        )
        for k in found.kernels[:top]
    ]
    yield _table(("lost", "time", "limit", "loops", "nodes"), rows, range(3))
    if rest := found.kernels[top:]:
        yield Text(f" And {len(rest):,} more, which take {duration(sum(k.seconds for k in rest))}.")
