"""Makes the kernels of one run serve many independent runs, the members of a batch.

    for n: y[n] = sum(x[k] * w[k, n])    =>    for m, n: y[m, n] = sum(x[m, k] * w[k, n])

It knows nothing of operators, so it suits any model, whatever that model's own batch is. Layout
and tiling come after it, and find matrix products where there were matrix-vector products.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from loopwise.graph import Symbol
from loopwise.graph.types import BOOL
from loopwise.kernel.program import Branch, Command, Kernel, Loop, blocks, flatten, kernels
from loopwise.kernel.tensors import Buffer, Load, Role, Tensor


def add_member_axis(commands: list[Command], ports: Iterable[Buffer], members: int) -> None:
    """The inputs and outputs, `ports`, get a new first axis of size `members`."""
    own = _own_tensors(commands, ports)
    for tensor in own:
        tensor.shape = (members, *tensor.shape)
    commands[:] = _MemberLoops(own, members).block(commands, None)


def _own_tensors(commands: Sequence[Command], ports: Iterable[Buffer]) -> set[Tensor]:
    """The tensors that each member needs a copy of. What comes from constants is shared."""
    affected: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for command in flatten(commands):
        if isinstance(command, Kernel):
            written = [target.tensor for target in command.targets]
            for load in command.accesses:
                affected[load.tensor] += written
        elif isinstance(command, Branch):
            inside = kernels([command])
            affected[command.condition] += [t.tensor for kernel in inside for t in kernel.targets]
    own: set[Tensor] = set()
    pending: list[Tensor] = list(ports)
    while pending:
        if (tensor := pending.pop()) not in own:
            own.add(tensor)
            pending += affected[tensor]
    return own


class _MemberLoops:
    """Rewrites commands to run for one `member` where that is given, and else for all."""

    def __init__(self, own: set[Tensor], members: int) -> None:
        self.own, self.members = own, members

    def block(self, commands: Sequence[Command], member: Symbol | None) -> list[Command]:
        result: list[Command] = []
        for command in commands:
            if isinstance(command, Branch) and command.condition in self.own:
                result += self.branch(command, member)
                continue
            if isinstance(command, Kernel):
                self.kernel(command, member)
            for block in blocks(command):
                block[:] = self.block(block, member)
            result.append(command)
        return result

    def kernel(self, kernel: Kernel, member: Symbol | None) -> None:
        if kernel.targets[0].tensor not in self.own:
            return
        if member is None:
            member = Symbol("i", self.members)
            kernel.loops = (member, *kernel.loops)

        def indexed(load: Load) -> Load:
            return Load(load.tensor, (member, *load.index)) if load.tensor in self.own else load

        kernel.change_loads(indexed)

    def branch(self, branch: Branch[Command], member: Symbol | None) -> list[Command]:
        """The commands for a branch. Members may go different ways, so they take turns."""
        if member is None:
            member = Symbol("member", self.members)
            return [Loop(member, self.branch(branch, member))]
        flags = branch.condition
        flag = Buffer(BOOL, (), Role.SCRATCH, flags.origin)
        mine = Load(flags, (member, *[0] * (flags.rank - 1)))
        sides = (self.block(side, member) for side in blocks(branch))
        return [Kernel((), [Load(flag, ())], [mine], [flags.origin]), Branch(flag, *sides)]
