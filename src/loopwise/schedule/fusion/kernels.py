"""Builds kernels from fusion's decisions.

A kernel that reads another's results in place is merged into it, and gives a kernel with several
stores. Then stores that nothing reads are dropped.
"""

from collections.abc import Sequence

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.builder import Item, Write
from loopwise.kernel.program import Branch, Command, Fail, Kernel, Loop, blocks, flatten, kernels
from loopwise.kernel.scalar import Scalar, transform, walk
from loopwise.kernel.tensors import (
    Assembly,
    Buffer,
    Computed,
    Load,
    Position,
    Tensor,
    View,
    choices,
    extent,
    loads,
    loop_symbols,
    move,
    reductions,
    substitute,
)
from loopwise.schedule.fusion.inlining import MOST_REDUCTIONS, Fusion
from loopwise.schedule.fusion.outputs import write_through
from loopwise.schedule.fusion.sibling_loops import merge_sibling_loops

_MOST_STORES = 6


def build_kernels(items: Sequence[Item], fusion: Fusion) -> list[Command]:
    commands = _KernelBuilder(fusion).build(items)
    for kernel in kernels(commands):
        kernel.change_loads(lambda load: _at_home(load, fusion))
    while _drop_unread(commands, _read_buffers(commands)):
        pass
    if fusion.enabled:
        write_through(commands)
        merge_sibling_loops(commands)
    return commands


class _KernelBuilder:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.commands: list[Command] = []
        self.ready: dict[Tensor, int] = {}  # The last command of this block to write a tensor.
        self.barrier = -1

    def build(self, items: Sequence[Item]) -> list[Command]:
        for item in items:
            if isinstance(item, Write):
                self._write(item)
            elif isinstance(item, Assembly):
                for write in self.fusion.writes.get(item, ()):
                    self._write(write)
                self.ready[item] = len(self.commands) - 1
            elif isinstance(item, Computed):
                if item in self.fusion.regions:
                    axes, position = self.fusion.regions[item]
                    self._add(
                        Write(axes, Load(item, position), item.body_at(position), item.origin)
                    )
            else:
                self._nest(item)
        return self.commands

    def _nest(self, item: Loop[Item] | Branch[Item] | Fail) -> None:
        inner = [_KernelBuilder(self.fusion).build(block) for block in blocks(item)]
        if isinstance(item, Loop):
            self.commands.append(Loop(item.counter, inner[0]))
        else:
            self.commands.append(item if isinstance(item, Fail) else Branch(item.condition, *inner))
        # Nothing moves up past a check, which may be what makes its loads safe.
        self.barrier = len(self.commands) - 1

    def _write(self, write: Write) -> None:
        if write in self.fusion.live:
            self._add(write)

    def _add(self, write: Write) -> None:
        loops = loop_symbols(write.axes)
        if any(extent(axis) == 0 for axis in loops):
            return
        origins = [write.origin]
        expand = _Inliner(self.fusion, origins).expand
        target = write.target.rebuilt(tuple(map(expand, write.target.args)))
        assert isinstance(target, Load)
        kernel = Kernel(loops, [target], [expand(write.value)], origins, write.ordered)
        ready = {load.tensor: self.ready.get(load.tensor, -1) for load in kernel.reads}
        latest = max(ready.values(), default=-1)
        producer = self.commands[latest] if latest > self.barrier else None
        awaited = {tensor for tensor, place in ready.items() if place == latest}
        may_move = self.fusion.enabled and write.final
        if not (may_move and isinstance(producer, Kernel) and _merge(kernel, producer, awaited)):
            latest = len(self.commands)
            self.commands.append(kernel)
        home = self.fusion.homes.get(target.tensor)
        written = [target.tensor]
        if isinstance(home, View) and isinstance(home.body, Load):
            written.append(home.body.tensor)
        for tensor in written:
            self.ready[tensor] = max(latest, self.ready.get(tensor, -1))


class _Inliner:
    def __init__(self, fusion: Fusion, origins: list[str]) -> None:
        self.fusion, self.origins = fusion, origins
        self.elements: dict[tuple[Tensor, Position], Scalar] = {}

    def expand(self, root: Scalar) -> Scalar:
        return transform([root], Load, self._element)[0]

    def _element(self, load: Load) -> Scalar:
        if load.args:
            return load
        tensor, key = load.tensor, (load.tensor, load.position)
        if key not in self.elements:
            self.elements[key] = load
            if isinstance(tensor, Computed) and tensor in self.fusion.inlined:
                self.elements[key] = self.expand(tensor.body_at(load.position))
                if tensor.origin not in self.origins:
                    self.origins.insert(-1, tensor.origin)
        return self.elements[key]


def _merge(consumer: Kernel, producer: Kernel, awaited: set[Tensor]) -> bool:
    """Move `consumer` into `producer`, if it reads only the elements that were just made."""
    folds = reductions(producer.values) + reductions(consumer.values)
    if (
        producer.ordered
        or len(producer.loops) != len(consumer.loops)
        or len(producer.targets) >= _MOST_STORES
    ):
        return False
    if len(folds) > MOST_REDUCTIONS or any(fold.running for fold in folds):
        return False
    if folds and choices([*producer.values, *consumer.values]):
        return False
    made = {target.tensor: (target.position, value) for target, value in producer.stores}
    shared = [(load, fold) for load, fold in loads(consumer.values) if load.tensor in made]
    if not awaited <= made.keys() or any(
        fold or load.args or isinstance(load.tensor, Buffer) for load, fold in shared
    ):
        return False
    renaming: dict[Symbol, Dim] = {}
    for theirs, ours in zip(made[shared[0][0].tensor][0], shared[0][0].position, strict=True):
        mine, yours = (
            dims.symbols(ours) & set(consumer.loops),
            dims.symbols(theirs) & set(producer.loops),
        )
        if len(mine) == len(yours) == 1 and extent(*mine) == extent(*yours):
            renaming.update(zip(mine, yours, strict=True))
    if set(renaming.values()) != set(producer.loops):
        return False
    if any(move(load.position, renaming) != made[load.tensor][0] for load, _ in shared):
        return False

    def forward(load: Load) -> Scalar:
        return made[load.tensor][1] if load.tensor in made else load

    consumer.set_roots(substitute(consumer.roots, renaming))
    producer.targets += consumer.targets
    producer.values += transform(consumer.values, Load, forward)
    producer.origins += [origin for origin in consumer.origins if origin not in producer.origins]
    return True


def _at_home(load: Load, fusion: Fusion) -> Scalar:
    if home := fusion.homes.get(load.tensor):
        return Load(home, load.index) if isinstance(home, Buffer) else home[load.position]
    return load


def _read_buffers(commands: Sequence[Command]) -> set[Tensor]:
    read: set[Tensor] = set()
    for command in flatten(commands):
        if isinstance(command, Kernel):
            read.update(node.tensor for node in walk(command.sources) if isinstance(node, Load))
        elif isinstance(command, Branch):
            read.add(command.condition)
    return read


def _drop_unread(commands: list[Command], read: set[Tensor]) -> bool:
    """Whether anything was dropped."""

    def is_needed(target: Load, _: Scalar) -> bool:
        tensor = target.tensor
        return tensor in read or (isinstance(tensor, Buffer) and tensor.role.outlives_run)

    changed = False
    for command in commands:
        if isinstance(command, Kernel):
            count = len(command.targets)
            command.keep_stores(is_needed)
            changed |= len(command.targets) < count
        for block in blocks(command):
            changed |= _drop_unread(block, read)
    count = len(commands)
    commands[:] = filter(_has_work, commands)
    return changed or len(commands) < count


def _has_work(command: Command) -> bool:
    if isinstance(command, Kernel):
        return bool(command.targets)
    return isinstance(command, Fail) or any(blocks(command))
