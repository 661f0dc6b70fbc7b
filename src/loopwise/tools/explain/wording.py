"""How numbers and names are put, the same in the terminal and on the page."""

from collections.abc import Mapping, Sequence

from rich.filesize import decimal

from loopwise.tools.explain.records import FeedSummary, Machine, NestAxis, OutputTiming


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def size(count: float) -> str:
    return decimal(round(count))


def amount(count: float) -> str:
    for prefix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= 999.5e-3 * scale:
            return f"{count / scale:.3g} {prefix}"
    return f"{count:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[str], most: int, between: str = ", ") -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return between.join(items[:most]) + more


def changes(counts: Mapping[str, int]) -> list[str]:
    return [f"{name} {count:+}" for name, count in counts.items()]


def firings(counts: Mapping[str, int]) -> list[str]:
    return [f"{name} ({count})" for name, count in counts.items()]


def loops(axes: Sequence[NestAxis]) -> str:
    """Such as `64 by 128 results, reduced over 256`."""
    kept = [axis.extent for axis in axes if not axis.is_reduced and axis.extent != 1]
    sizes = " by ".join(f"{extent:,}" for extent in kept)
    results = f"{sizes} results" if kept else "1 result"
    reduced = " and ".join(f"{axis.extent:,}" for axis in axes if axis.is_reduced)
    return f"{results}, reduced over {reduced}" if reduced else results


def nest(axes: Sequence[NestAxis]) -> str:
    """With vectors and tiles, such as `64t6 128v16t4 sum 256`."""
    kept, summed = (
        " ".join(_axis(axis) for axis in axes if axis.is_reduced == flag) for flag in (False, True)
    )
    return (kept or "1") + (f" sum {summed}" if summed else "")


def _axis(axis: NestAxis) -> str:
    return (
        f"{axis.extent}" + f"v{axis.lanes}" * (axis.lanes > 1) + f"t{axis.tile}" * (axis.tile > 1)
    )


def context(output: OutputTiming) -> str:
    return "unbounded" if output.context is None else f"{output.context:,}"


def feeds(given: Sequence[FeedSummary]) -> list[str]:
    return [f'"{f.name}" {f.type}{" (made up)" * f.is_made_up}' for f in given]


def machine(m: Machine) -> str:
    return (
        f"one core of {m.processor} ({m.target}): {amount(m.multiply_adds_per_second)} "
        f"multiply-adds/s, and {size(m.bytes_per_second)}/s over a working set of "
        f"{size(m.working_set_bytes)}"
    )
