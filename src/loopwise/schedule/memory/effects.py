"""What each command reads and writes, and the order between commands that follows from it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from loopwise.graph import Dim, dims
from loopwise.kernel.program import Branch, Command, Fail, Kernel, Loop, blocks
from loopwise.kernel.scalar import Scalar, walk
from loopwise.kernel.tensors import Buffer, Load, Role, extent, loads

_READ_ONLY = (Role.INPUT, Role.CONSTANT)


@dataclass(slots=True)
class Effects:
    """What a command, with all that is nested in it, does to buffers that can be written."""

    reads: dict[Buffer, list[Load]] = field(default_factory=dict)
    writes: dict[Buffer, list[Load]] = field(default_factory=dict)
    may_fail: bool = False

    @property
    def buffers(self) -> list[Buffer]:
        return list(self.reads | self.writes)

    def add(self, other: Effects) -> None:
        for ours, theirs in ((self.reads, other.reads), (self.writes, other.writes)):
            for buffer, accesses in theirs.items():
                ours.setdefault(buffer, []).extend(accesses)
        self.may_fail |= other.may_fail


@dataclass(eq=False, slots=True)
class CommandBlock:
    """A list of commands. The other lists run parallel to it."""

    commands: list[Command]
    effects: list[Effects] = field(default_factory=list)
    nested: list[list[CommandBlock]] = field(default_factory=list)
    local: set[Buffer] = field(default_factory=set)  # Scratch that nothing outside touches.

    def users(self) -> tuple[defaultdict[Buffer, list[int]], defaultdict[Buffer, list[int]]]:
        """The commands that read each buffer, and those that write it."""
        readers, writers = defaultdict(list), defaultdict(list)
        for at, effects in enumerate(self.effects):
            for buffer in effects.reads:
                readers[buffer].append(at)
            for buffer in effects.writes:
                writers[buffer].append(at)
        return readers, writers


class Survey:
    def __init__(self, commands: list[Command]) -> None:
        self.blocks: list[CommandBlock] = []
        self.folded: set[Load] = set()  # The loads that lie in a reduction.
        self.conditions: set[Buffer] = set()
        self.threads = 1
        self._shared: list[CommandBlock] = []
        self._touches: dict[CommandBlock, Counter[Buffer]] = {}
        self.top = self._visit(commands)
        everywhere = self._touches[self.top]
        for block, touches in self._touches.items():
            scratch = (buffer for buffer in touches if buffer.role is Role.SCRATCH)
            block.local = {b for b in scratch if touches[b] == everywhere[b]} - self.conditions
        self.own = {buffer for block in self._shared for buffer in block.local}

    def everything(self) -> Effects:
        total = Effects()
        for effects in self.top.effects:
            total.add(effects)
        return total

    def _visit(self, commands: list[Command]) -> CommandBlock:
        block, touches = CommandBlock(commands), Counter[Buffer]()
        for command in commands:
            effects = self._own_effects(command)
            touches.update(effects.buffers)
            nested = list(map(self._visit, blocks(command)))
            if isinstance(command, Loop) and command.threads:
                self._shared += nested
                self.threads = command.threads
            for inner in nested:
                touches.update(self._touches[inner])
                for each in inner.effects:
                    effects.add(each)
            block.effects.append(effects)
            block.nested.append(nested)
        self.blocks.append(block)
        self._touches[block] = touches
        return block

    def _own_effects(self, command: Command) -> Effects:
        effects = Effects(may_fail=isinstance(command, Fail))
        if isinstance(command, Branch):
            flag = command.condition
            self.conditions.add(flag)
            effects.reads[flag] = [Load(flag, (0,) * flag.rank)]
        elif isinstance(command, Kernel):
            for load, fold in loads(command.sources):
                if (buffer := load.buffer).role not in _READ_ONLY:
                    effects.reads.setdefault(buffer, []).append(load)
                    if fold:
                        self.folded.add(load)
            for target in command.targets:
                effects.writes.setdefault(target.buffer, []).append(target)
        return effects

    def may_overwrite(self, kernel: Kernel, target: Load, reads: Sequence[Load]) -> bool:
        """Whether `reads`, which are all at the place of `target`, come before it is stored.

        Code is generated store by store, and loads on first use. So with several stores, this
        one must itself use the load, which the others then share.
        """
        if kernel.ordered or any(read in self.folded or read.args for read in reads):
            return False
        if len(kernel.targets) == 1:
            return True
        return any(node in reads for node in walk([stored_value(kernel, target)], False))


def stored_value(kernel: Kernel, target: Load) -> Scalar:
    return kernel.values[kernel.targets.index(target)]


def positions(kernel: Kernel) -> Dim:
    return dims.product(map(extent, kernel.loops))


def dependences(effects: Sequence[Effects]) -> Iterator[list[int]]:
    """The earlier commands that each command must follow.

    Nothing moves up past a check: it may be what makes a load safe, and a stream's state must
    not slide until all checks have passed. Nor does a write to a cache move down past one, which
    would part it from its record.
    """
    writer: dict[Buffer, int] = {}
    readers: defaultdict[Buffer, list[int]] = defaultdict(list)
    check: list[int] = []
    cached: list[int] = []  # The writes to caches since then.
    for at, each in enumerate(effects):
        earlier = check + [writer[buffer] for buffer in each.buffers if buffer in writer]
        for buffer in each.writes:
            earlier += readers.pop(buffer, ())
            writer[buffer] = at
        for buffer in each.reads:
            readers[buffer].append(at)
        if each.may_fail:
            earlier, check, cached = earlier + cached, [at], []
        elif any(buffer.role is Role.CACHE for buffer in each.writes):
            cached.append(at)
        yield list(dict.fromkeys(earlier))
