"""Makes updates of caches and of state in place. It runs before layouts, which they then share.

    t = copy(s[now]); t[i] = x; s[next] = copy(t)    =>    s[i] = x

A store has to wait only for the readers of the box that it covers.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from loopwise.graph import Dim, dims
from loopwise.kernel.program import Command, Kernel, kernels
from loopwise.kernel.scalar import Const, Scalar
from loopwise.kernel.tensors import Buffer, Load, Role
from loopwise.options import CycleDetection
from loopwise.schedule.memory.claims import Claim, DataFlow, grant, rearrange, redirect, resolved
from loopwise.schedule.memory.effects import CommandBlock, Effects, Survey, positions, stored_value
from loopwise.schedule.memory.ordering import stable_order

Box: TypeAlias = list[tuple[float, float]]  # The least and greatest index along each axis.
Pair: TypeAlias = tuple[Buffer, Buffer]  # A source, and the result that would take its memory.

_MOST_COMPARISONS = 1 << 14  # Of boxes, for one pair. It keeps the time linear.


@dataclass(eq=False, slots=True)
class _SwappedState:
    """A buffer whose two slots swap roles, seen as two buffers in the blocks that advance it."""

    slots: Buffer
    now: Dim
    old: Buffer
    new: Buffer
    blocks: list["_Updates"] = field(default_factory=list)


def _index(load: Load, buffer: Buffer) -> tuple[Dim | Scalar, ...]:
    """The index of `load`, without the slot if `buffer` stands for one."""
    return load.index[len(load.index) - buffer.rank :]


def _box(load: Load, buffer: Buffer) -> Box:
    if load.args:
        return [(0, math.inf)] * buffer.rank
    return [dims.bounds(at) for at in load.position[len(load.index) - buffer.rank :]]


def _meet(first: Box, second: Box) -> bool:
    return all(a[0] <= b[1] and b[0] <= a[1] for a, b in zip(first, second, strict=True))


def _stores(block: CommandBlock) -> Iterator[tuple[int, Kernel, Buffer, Load]]:
    for at, (command, effects) in enumerate(zip(block.commands, block.effects, strict=True)):
        if isinstance(command, Kernel):
            for buffer, targets in effects.writes.items():
                yield from ((at, command, buffer, target) for target in targets)


def _advanced_states(block: CommandBlock) -> Iterator[tuple[Buffer, Dim]]:
    """Each buffer of which a trip reads one slot and writes the other, with the slot it reads."""
    found: dict[Buffer, Dim] = {}
    for _, kernel, buffer, target in _stores(block):
        if buffer.role.is_private and buffer.shape[:1] == (2,) and buffer not in block.local:
            now = 1 - target.position[0]
            if dims.symbols(now) and dims.symbols(now).isdisjoint(kernel.loops) and now % 2 == now:
                found[buffer] = now
    read, written = (defaultdict[Buffer, set[Dim | Scalar]](set) for _ in range(2))
    for effects in block.effects if found else ():
        for slots, accesses in ((read, effects.reads), (written, effects.writes)):
            for buffer in accesses.keys() & found.keys():
                slots[buffer].update(load.index[0] for load in accesses[buffer])
    for buffer, now in found.items():
        if written[buffer] == {1 - now} and read[buffer] - {1 - now} == {now}:
            yield buffer, now


class _Updates:
    """The updates that one block could make in place."""

    def __init__(
        self,
        survey: Survey,
        block: CommandBlock,
        states: dict[Buffer, _SwappedState],
        kept: Collection[Buffer],
    ) -> None:
        self.survey = survey
        self.block = block = replace(block, effects=[_split(e, states) for e in block.effects])
        self.readers, self.writers = block.users()
        self.checks = [at for at, effects in enumerate(block.effects) if effects.may_fail]
        self.stores: defaultdict[Buffer, list[tuple[int, Kernel, Load]]] = defaultdict(list)
        self.copied: dict[Buffer, Buffer] = {}  # What each buffer keeps a part of, where it was.
        for at, kernel, result, target in _stores(block):
            self.stores[result].append((at, kernel, target))
            value = stored_value(kernel, target)
            for source, reads in block.effects[at].reads.items():
                is_alike = source.shape == result.shape and source is not result
                if is_alike and value in reads and not value.args and source not in kept:
                    assert isinstance(value, Load)
                    if _index(value, source) == _index(target, result):
                        self.copied.setdefault(result, source)
        self.claims: dict[Pair, list[Claim]] = {}
        self.flow: DataFlow

    def ways(self, state: _SwappedState) -> list[list[Pair]]:
        """The routes from the old state to the new: through its copies, and directly."""
        chain: dict[Buffer, Buffer] = {}
        result = state.new
        while result not in chain and result in self.copied:
            source = chain[result] = self.copied[result]
            if source not in self.block.local:
                break
            result = source
        direct = [(state.old, state.new)]
        through = [(source, result) for result, source in chain.items()]
        return [through if through and through[-1][0] is state.old else direct, direct]

    def local_pairs(self) -> list[Pair]:
        local = self.block.local
        return [(a, b) for b, a in self.copied.items() if a in local and b in local]

    def prepare(self, pairs: list[Pair], mode: CycleDetection) -> None:
        for pair in dict.fromkeys(pairs):
            if claims := self._claims(*pair):
                self.claims[pair] = claims
        if self.claims:
            every = [claim for claims in self.claims.values() for claim in claims]
            self.flow = DataFlow(self.block, every, mode)

    def _claims(self, source: Buffer, result: Buffer) -> list[Claim]:
        stores, effects = self.stores[result], self.block.effects
        covered = dims.total(positions(kernel) for _, kernel, _ in stores if not kernel.ordered)
        reads = [(at, load) for at in self.readers[source] for load in effects[at].reads[source]]
        if (
            covered != dims.product(result.shape)
            or {at for at, _, _ in stores} != set(self.writers[result])
            or len(reads) * len(stores) > _MOST_COMPARISONS
        ):
            return []
        boxes, claims = [_box(load, source) for _, load in reads], []
        for writer, kernel, target in stores:
            box = _box(target, result)
            met = [read for read, other in zip(reads, boxes, strict=True) if _meet(box, other)]
            own = [load for at, load in met if at == writer]
            if own and not (
                all(_index(load, source) == _index(target, result) for load in own)
                and self.survey.may_overwrite(kernel, target, own)
            ):
                return []
            # A run that fails must leave a stream's state as it was.
            waits_for = [at for at, _ in met] + (self.checks if source.role is Role.STATE else [])
            claims.append(Claim(writer, source, result, list(dict.fromkeys(waits_for))))
        return claims


def _split(effects: Effects, states: dict[Buffer, _SwappedState]) -> Effects:
    def by_slot(accesses: dict[Buffer, list[Load]]) -> dict[Buffer, list[Load]]:
        found: dict[Buffer, list[Load]] = {}
        for buffer, each in accesses.items():
            for load in each:
                state = states.get(buffer)
                slot = state and (state.old if load.index[0] == state.now else state.new)
                found.setdefault(slot or buffer, []).append(load)
        return found

    if not states:
        return effects
    return Effects(by_slot(effects.reads), by_slot(effects.writes), effects.may_fail)


def update_in_place(
    commands: list[Command], kept: Collection[Buffer], mode: CycleDetection
) -> None:
    """Make each update in the memory of its source, if safe. No buffer of `kept` is overwritten."""
    survey = Survey(commands)
    states: dict[Buffer, _SwappedState] = {}
    every: list[_Updates] = []
    for block in survey.blocks:
        advanced = {}
        for slots, now in _advanced_states(block):
            old, new = (
                Buffer(slots.dtype, slots.shape[1:], slots.role, slots.origin) for _ in "01"
            )
            advanced[slots] = states.setdefault(slots, _SwappedState(slots, now, old, new))
        every.append(updates := _Updates(survey, block, advanced, kept))
        pairs = updates.local_pairs()
        for state in advanced.values():
            state.blocks.append(updates)
            pairs += [pair for way in updates.ways(state) for pair in way]
        updates.prepare(pairs, mode)

    hosts: dict[Buffer, Buffer] = {}
    taken: set[Buffer] = set()

    def attempt(wishes: dict[_Updates, list[Pair]]) -> bool:
        pairs = [pair for way in wishes.values() for pair in way]
        if any(source in taken or result in hosts for source, result in pairs) or any(
            pair not in updates.claims for updates, way in wishes.items() for pair in way
        ):
            return False
        if not grant({u.flow: [c for p in way for c in u.claims[p]] for u, way in wishes.items()}):
            return False
        hosts.update((result, source) for source, result in pairs)
        taken.update(source for source, _ in pairs)
        return True

    writes = survey.everything().writes if states else {}
    for state in states.values():
        # Once its two slots are one, the buffer is too small to share memory with another.
        is_free = not any(state.slots in buffers for buffers in (kept, taken, hosts))
        if is_free and _is_advanced_everywhere(state, writes[state.slots]):
            for ways in zip(*(updates.ways(state) for updates in state.blocks), strict=True):
                if attempt(dict(zip(state.blocks, ways, strict=True))):
                    hosts[state.slots] = state.old
                    taken.add(state.slots)
                    break
    for updates in every:
        for pair in reversed(updates.local_pairs()):
            attempt({updates: [pair]})
    _apply(every, states, resolved(hosts))


def _is_advanced_everywhere(state: _SwappedState, targets: list[Load]) -> bool:
    """Whether no other block swaps the slots, as the other path of a stream might."""
    advancing = sum(len(updates.stores[state.new]) for updates in state.blocks)
    return advancing == sum(target.index[0] != 0 for target in targets)


def _apply(
    every: list[_Updates], states: dict[Buffer, _SwappedState], hosts: dict[Buffer, Buffer]
) -> None:
    def change(load: Load) -> Load:
        host = hosts.get(load.buffer)
        return load if host is None else Load(host, _index(load, host))

    olds = {state.old: hosts.get(slots, slots) for slots, state in states.items()}
    news = {state.new: hosts.get(slots, slots) for slots, state in states.items()}
    for updates in every:
        block = updates.block
        for command, effects in zip(block.commands, block.effects, strict=True):
            if isinstance(command, Kernel):
                fresh = {news.get(b) or hosts.get(b) for b in effects.reads if b not in olds}
                command.inherited = {olds[b] for b in effects.reads if b in olds} - fresh
                if any(b in hosts or olds.get(b) is b for b in effects.buffers):
                    redirect(command, change)
        as_given = range(len(block.commands))
        rearrange(block, stable_order(updates.flow.dependences()) if updates.claims else as_given)


def drop_unread_fills(commands: list[Command]) -> None:
    """Drop the padding, and other constant boxes of scratch buffers, that no load reaches."""
    fills = [k for k in kernels(commands) if any(isinstance(value, Const) for value in k.values)]
    if not fills:
        return
    survey = Survey(commands)
    everything = survey.everything()
    hulls: dict[Buffer, Box] = {}

    def is_needed(target: Load, value: Scalar) -> bool:
        buffer = target.buffer
        reads = everything.reads.get(buffer)
        if not reads or buffer.role is not Role.SCRATCH or not isinstance(value, Const):
            return True
        if buffer not in hulls:
            axes = zip(*(_box(load, buffer) for load in reads), strict=True)
            hulls[buffer] = [(min(a for a, _ in ends), max(b for _, b in ends)) for ends in axes]
        return _meet(_box(target, buffer), hulls[buffer])

    for kernel in fills:
        kernel.keep_stores(is_needed)
    for block in survey.blocks:
        rearrange(block, range(len(block.commands)))
