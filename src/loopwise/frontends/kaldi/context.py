"""Works out at which times each layer exists, and at which of them the output needs it.

A range of times is a pair: `first` counts from time 0, and `last` from the last output's time.
So one plan serves every length of input.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from loopwise.errors import ModelError, UnsupportedError, quoted
from loopwise.frontends.kaldi.descriptors import Compound, Descriptor, Read, deciding_reads, reads
from loopwise.frontends.kaldi.network import Layer
from loopwise.graph.components import is_cycle, strong_components


class Extent(NamedTuple):
    """The times at which something can be computed."""

    first: float = -math.inf
    last: float = math.inf


class Times(NamedTuple):
    """Every `stride`th time from `first` to `last`, which are equal modulo `stride`."""

    first: int
    last: int
    stride: int

    def shifted(self, offset: int) -> "Times":
        return Times(self.first + offset, self.last + offset, self.stride)

    def outside(self, extent: Extent) -> tuple[int, int]:
        """How many of these times come before `extent`, and how many after it."""
        gaps = max(extent.first - self.first, 0), max(self.last - extent.last, 0)
        return math.ceil(gaps[0] / self.stride), math.ceil(gaps[1] / self.stride)

    def at_least(self, first: int, last: int) -> "Times":
        before, after = Times(first, last, self.stride).outside(Extent(self.first, self.last))
        return Times(
            self.first - before * self.stride, self.last + after * self.stride, self.stride
        )


class TimePlan:
    def __init__(self, layers: Mapping[str, Layer], subsampling: int, timed: Iterable[str]) -> None:
        """`timed` names the inputs that have a row for each frame."""
        self.layers = layers
        self._reads = {name: list(reads(layer.source)) for name, layer in layers.items()}
        # Loops, and layers on no loop. Each group follows those that it reads.
        self.groups = [
            self._in_order(group, lambda read: not read.offset, "that has no delay")
            for group in strong_components(layers, self._sources(lambda _: True))
        ]
        self._require_free_pins()
        self._timed = self._readers_of(timed)
        self.extents = self._find_extents()
        # The sequences to compute of each layer: one for each phase. None if it is timeless.
        self.times: dict[str, list[Times]] = {name: [] for name in layers}
        self.end_matters = False  # Whether a result depends on where exactly the input stops.
        self._find_times(subsampling)

    def _sources(self, follows: Callable[[Read], bool]) -> Callable[[str], list[str]]:
        return lambda name: [read.node for read in self._reads[name] if follows(read)]

    def _in_order(self, names: list[str], follows: Callable[[Read], bool], fault: str) -> list[str]:
        inside = set(names)
        return _sorted(names, self._sources(lambda r: r.node in inside and follows(r)), fault)

    def _readers_of(self, inputs: Iterable[str]) -> set[str]:
        found = set(inputs)
        for group in self.groups:
            if any(read.node in found for name in group for read in self._reads[name]):
                found.update(group)
        return found

    def _require_free_pins(self) -> None:
        moving = self._readers_of(["input"])
        for name, own in self._reads.items():
            for read in own:
                if read.is_pinned and read.node in moving:
                    raise UnsupportedError(
                        f'the node "{name}" applies ReplaceIndex or Round to "{read.node}", '
                        "which changes with time.\n  They are translated only for i-vectors."
                    )

    def _find_extents(self) -> dict[str, Extent]:
        def deciders(name: str) -> list[str]:
            return [read.node for read in deciding_reads(self.layers[name].source)]

        order = _sorted(list(self.layers), deciders, "that no IfDefined breaks")

        def given(first: float, last: float) -> dict[str, Extent]:
            extents = {"input": Extent(first, last)}
            for name in order:
                extents.setdefault(name, extent_of(self.layers[name].source, extents))
            return extents

        # Kaldi supplies just the context without which the output could not be computed.
        output = given(0, 0)["output"]
        if output == Extent():
            raise UnsupportedError(
                'its output does not need "input".\n  Read that outside IfDefined somewhere.'
            )
        return given(min(-output.first, 0), max(-output.last, 0))

    def _find_times(self, subsampling: int) -> None:
        wanted: dict[str, list[Times]] = defaultdict(list, output=[Times(0, 0, subsampling)])
        for group in reversed(self.groups):
            inside = set(group)
            own = [read for name in group for read in self._reads[name]]
            delays = [read for read in own if read.node in inside and read.offset]
            if delays:
                self._in_order(group, self._always_exists, "that has no first frame")
            requests = [times for name in group for times in wanted[name]]
            if group[0] not in self._timed or not requests:
                continue
            is_input = self.layers[group[0]].component is None
            phases = _phases(requests, 1 if is_input else math.gcd(*(r.offset for r in delays)))
            if delays:
                phases = [self._whole_loop(group, delays, times) for times in phases]
            else:
                phases = [self._existing(group[0], times) for times in phases]
            if is_input:
                phases = [phases[0].at_least(0, 0)]
            self.times.update(dict.fromkeys(group, phases))
            for read in own:
                if read.node not in inside:
                    wanted[read.node] += (times.shifted(read.offset) for times in phases)

    def _always_exists(self, read: Read) -> bool:
        return self.extents[read.node] == Extent()

    def _existing(self, name: str, times: Times) -> Times:
        """The part of `times` that can be computed, but never fewer frames than the output has."""
        extent, stride = self.extents[name], times.stride
        self.end_matters |= times.last > extent.last
        if extent == Extent():
            return times
        first = int(extent.first) + (times.first - int(extent.first)) % stride
        last = int(extent.last) - (int(extent.last) - times.first) % stride
        if first > last:
            raise UnsupportedError(
                f'the node "{name}" needs more context than the output does.\n  '
                "Make the output depend on it outside IfDefined."
            )
        return Times(min(max(times.first, first), last), min(max(times.last, first), last), stride)

    def _whole_loop(self, group: Sequence[str], delays: Sequence[Read], times: Times) -> Times:
        """A recurrence starts as soon as it can, however late its results are needed."""
        if len({read.offset < 0 for read in delays}) > 1:
            raise UnsupportedError(
                f"the loop through {quoted(group)} reads both past and future.\n  "
                "Give its offsets one sign."
            )
        extents = [self.extents[name] for name in group if self.extents[name] != Extent()]
        # A layer that exists at all times is not zero before the loop starts.
        margin = sum(abs(read.offset) for read in delays if self._always_exists(read))
        stride, latest = times.stride, max(extent.last for extent in extents)
        if len(extents) == len(group) and times.last > latest:
            self.end_matters = True
            times = times._replace(last=times.last - times.outside(Extent(last=latest))[1] * stride)
        if delays[0].offset < 0:
            start = int(min(extent.first for extent in extents)) - margin
            start += (times.first - start) % stride
            first = start if len(extents) == len(group) else min(start, times.first)
            return Times(first, max(first, times.last), stride)
        self.end_matters = True
        end = int(latest) + margin
        end -= (end - times.first) % stride
        last = end if len(extents) == len(group) else max(end, times.last)
        return Times(min(last, times.first), last, stride)


def extent_of(term: Descriptor, extents: Mapping[str, Extent]) -> Extent:
    if isinstance(term, Read):
        first, last = extents[term.node]
        return Extent(first - term.offset, last - term.offset)
    if not isinstance(term, Compound) or not deciding_reads(term):
        return Extent()
    firsts, lasts = zip(*(extent_of(operand, extents) for operand in term.operands), strict=True)
    if term.kind == "Failover":
        return Extent(min(firsts), max(lasts))
    return Extent(max(firsts), min(lasts))


def _sorted(names: list[str], sources: Callable[[str], list[str]], fault: str) -> list[str]:
    order = strong_components(names, sources)
    for group in order:
        if is_cycle(group, sources):
            raise ModelError(
                f"it has a cycle {fault}, through {quoted(group[:12])}.\n  "
                "A recurrence reads its input, and its own past as IfDefined(Offset(node, -1))."
            )
    return [group[0] for group in order]


def _phases(requests: Sequence[Times], delay: int) -> list[Times]:
    """The fewest sequences that hold `requests` and no other phase. Strides divide `delay`."""
    period = math.gcd(delay, *(times.stride for times in requests))
    residues = {times.first % period for times in requests}
    stride = next(
        step
        for step in range(1, period + 1)
        if {(residue + step) % period for residue in residues} == residues
    )
    phases: dict[int, Times] = {}
    for first, last, _ in requests:
        known = phases.get(first % stride, Times(first, last, stride))
        phases[first % stride] = known.at_least(first, last)
    return list(phases.values())
