"""Plans the memory of a run: what is overwritten, in which order kernels run, and the offsets."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from loopwise.graph import Dim, Graph
from loopwise.kernel.program import Branch, Command, Kernel, Loop, kernels
from loopwise.kernel.tensors import Access, Buffer, Load, Role
from loopwise.options import Options
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.memory.arena import Spans, most_live_bytes, pack_arena, padded_bytes
from loopwise.schedule.memory.claims import rearrange, redirect, resolved
from loopwise.schedule.memory.effects import CommandBlock, Survey, dependences
from loopwise.schedule.memory.inplace import Choice, choose_in_place
from loopwise.schedule.memory.ordering import frugal_order, stable_order
from loopwise.targets.target import PARTS_PER_THREAD


@dataclass(slots=True)
class MemoryPlan:
    offsets: dict[Buffer, Dim]
    arena_bytes: Dim
    live_bytes: int
    scratch_in_outputs: dict[Load, Buffer]
    own: set[Buffer]
    own_bytes: Dim


def preserved_buffers(graphs: Iterable[Graph], commands: list[Command]) -> set[Buffer]:
    """The buffers that hold a preserved value or, if it is not stored, what it is made from."""
    pending = [
        node
        for top in graphs
        if (names := top.context.preserve)
        for graph in top.walk()
        for node in graph.members
        if node.name in names or any(value.name in names for value in node.outputs)
    ]
    if not pending:
        return set()
    written = {target.buffer for kernel in kernels(commands) for target in kernel.targets}
    stored, nodes = {buffer.origin for buffer in written}, set(pending)
    for node in pending:
        if str(node) not in stored:
            pending += (new := set(node.predecessors()) - nodes)
            nodes |= new
    origins = set(map(str, nodes))
    return {buffer for buffer in written if buffer.origin in origins}


def plan_memory(
    commands: list[Command], kept: Collection[Buffer], estimate: Estimate, options: Options
) -> MemoryPlan:
    """Reorders and edits `commands` to suit. No buffer of `kept` is overwritten."""
    survey, reorders = Survey(commands), options.runs("order")
    apart = {block: Choice([], list(dependences(block.effects))) for block in survey.blocks}
    best = plain = _Arrangement(survey, apart, estimate, reorders)
    if options.runs("inplace"):
        mode = options.cycle_detection
        choices = {b: choose_in_place(survey, b, kept, estimate, mode) for b in survey.blocks}
        if any(choice.granted for choice in choices.values()):
            best = _Arrangement(survey, choices, estimate, reorders)
            # Waiting for other readers can cost more memory than overwriting saves.
            if best.size > plain.live_bytes and best.size > plain.size:
                modest = {
                    block: _within(block, plain.orders[block], choices[block]) for block in apart
                }
                best = _Arrangement(survey, modest, estimate, reorders=False)
                best = best if best.size <= plain.size else plain
    return best.apply()


def _within(block: CommandBlock, order: list[int], choice: Choice) -> Choice:
    """The claims that `order` allows as it is."""
    last = {buffer: at for at in order for buffer in block.effects[at].buffers}
    earlier: list[list[int]] = [[] for _ in order]
    for before, at in pairwise(order):
        earlier[at].append(before)
    allowed = {c.source: c for c in choice.granted if last[c.source] == c.writer}
    return Choice(list(allowed.values()), earlier)


class _Arrangement:
    """An order for each block, and the buffers that share memory. Only `apply` changes anything."""

    def __init__(
        self,
        survey: Survey,
        choices: Mapping[CommandBlock, Choice],
        estimate: Estimate,
        reorders: bool,
    ) -> None:
        self.survey, self.estimate = survey, estimate
        self.claims = [claim for choice in choices.values() for claim in choice.granted]
        self.hosts = resolved(self._links())
        self.orders = {
            block: self._frugal(block, earlier) if reorders else stable_order(earlier)
            for block, (_, earlier) in choices.items()
        }
        self.spans = self._lifetimes()
        self.live_bytes = most_live_bytes(self.spans, estimate)

    def _links(self) -> dict[Buffer, Buffer]:
        """A result lies in its source, except that a chain that ends in an output lies there."""
        links = {c.result: c.source for c in self.claims if c.result.role is not Role.OUTPUT}
        # Outputs are unaligned and have no slack, which would slow the loads of a reduction.
        folded = {load.tensor for load in self.survey.folded}
        for claim in self.claims:
            output = claim.result
            source: Buffer | None = claim.source if output.role is Role.OUTPUT else None
            while source and source not in folded and source.dtype == output.dtype:
                links[source], source = output, links.get(source)
        return links

    def _scratch(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        hosts = dict.fromkeys(self.hosts.get(buffer, buffer) for buffer in buffers)
        return [host for host in hosts if host.role is Role.SCRATCH]

    def _frugal(self, block: CommandBlock, earlier: list[list[int]]) -> list[int]:
        touched = [self._scratch(b for b in e.buffers if b in block.local) for e in block.effects]
        return frugal_order(earlier, touched, lambda buffer: self.estimate(padded_bytes(buffer)))

    def _lifetimes(self) -> Spans:
        """The first and last step at which each piece of scratch holds something of use."""
        spans: Spans = {}
        loops: list[tuple[int, int, list[Buffer]]] = []

        def visit(block: CommandBlock, step: int) -> int:
            for at in self.orders[block]:
                command, buffers = block.commands[at], self._scratch(block.effects[at].buffers)
                start = step = step + 1
                own = [command.condition] if isinstance(command, Branch) else []
                for buffer in buffers if isinstance(command, Kernel) else own:
                    spans[buffer] = (spans.get(buffer, (step,))[0], step)
                for nested in block.nested[at]:
                    step = visit(nested, step)
                if isinstance(command, Loop):
                    loops.append((start, step, buffers))
            return step

        visit(self.survey.top, 0)
        for start, end, buffers in loops:
            for buffer in buffers:
                first, last = spans[buffer]
                if first < start or last > end:  # It outlives one trip, so it needs all of them.
                    spans[buffer] = (min(first, start), max(last, end))
        return spans

    @cached_property
    def packed(self) -> tuple[dict[Buffer, Dim], Dim, Dim]:
        """The offsets, the size of the arena, and that of each part's own scratch at its end."""
        own = self.survey.own
        common = {buffer: span for buffer, span in self.spans.items() if buffer not in own}
        mine = {buffer: span for buffer, span in self.spans.items() if buffer in own}
        offsets, size = pack_arena(common, self.estimate)
        places, own_bytes = pack_arena(mine, self.estimate)
        offsets |= {buffer: size + place for buffer, place in places.items()}
        return offsets, size + own_bytes * PARTS_PER_THREAD * self.survey.threads, own_bytes

    @property
    def size(self) -> int:
        return self.estimate(self.packed[1])

    def apply(self) -> MemoryPlan:
        hosts, (offsets, arena_bytes, own_bytes) = self.hosts, self.packed
        # A copy onto itself is dropped, and its two buffers become one.
        copies = [
            (c.source, c.result)
            for c in self.claims
            if c.is_copy and hosts.get(c.source, c.source) is hosts.get(c.result, c.result)
        ]
        names = resolved({result: source for source, result in copies if result in hosts})
        lasts = {names.get(source, source): out for source, out in copies if out not in hosts}
        names = resolved(names | lasts)
        scratch_in_outputs: dict[Load, Buffer] = {}

        def rename(load: Load) -> Load:
            name = names.get(load.buffer)
            return load if name is None else Access(name, load.index)

        def lodge(load: Load) -> Load:
            host = hosts.get(load.buffer)
            if host and host.role is Role.OUTPUT:
                scratch_in_outputs[moved := Access(host, load.index)] = load.buffer
                return moved
            return load

        for block, order in self.orders.items():
            for kernel, effects in zip(block.commands, block.effects, strict=True):
                shared = [b for b in effects.buffers if b in hosts or b in names]
                if isinstance(kernel, Kernel) and shared:
                    if len(kernel.targets) > 1 or any(b in names for b in effects.buffers):
                        redirect(kernel, rename)
                        kernel.inherited = {names.get(each, each) for each in kernel.inherited}
                    if any(hosts.get(buffer, buffer).role is Role.OUTPUT for buffer in shared):
                        kernel.change_loads(lodge)
            rearrange(block, order)
        offsets |= {buffer: offsets[host] for buffer, host in hosts.items() if host in offsets}
        return MemoryPlan(
            offsets, arena_bytes, self.live_bytes, scratch_in_outputs, self.survey.own, own_bytes
        )
