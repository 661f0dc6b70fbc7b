"""Lets loops, branches and scatters write their results straight into the outputs.

for t: stack[t] = h;  y[i] = stack[i]    =>    for t: y[t] = h
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.program import Branch, Command, Kernel, flatten, kernels
from loopwise.kernel.scalar import Scalar, as_scalar
from loopwise.kernel.tensors import Buffer, Load, Position, Role, Tensor, extent

Placement = Callable[[Position], Dim]  # From a position in scratch to an address in the output.
Move = Callable[[Load], Load]  # From an access to scratch to one to the output.


def write_through(commands: list[Command]) -> None:
    readers = Counter[Tensor](c.condition for c in flatten(commands) if isinstance(c, Branch))
    scattered: set[Tensor] = set()
    for kernel in kernels(commands):
        readers.update(load.tensor for load in kernel.reads)
        scattered.update(target.tensor for target in kernel.targets if target.args)
    homes: dict[Tensor, Move] = {}

    def is_dropped(command: Command, movable: Container[Tensor]) -> bool:
        match command:
            case Kernel(targets=[target], values=[Load(args=(), tensor=scratch) as value]) if (
                scratch in movable and readers[scratch] == 1 and _is_whole(command, target, value)
            ):
                find = _axis_by_axis if scratch in scattered else _by_address
                if move := find(command, target, value):
                    homes[scratch] = move
                    return True
        return False

    def drop_copies(block: list[Command], movable: Container[Tensor]) -> None:
        block[:] = [command for command in block if not is_dropped(command, movable)]
        for branch in (command for command in block if isinstance(command, Branch)):
            for side in (branch.if_true, branch.if_false):
                # All that is written to a scatter's result is written in the scatter's block.
                own = {k.targets[0].tensor for k in side if isinstance(k, Kernel) and k.ordered}
                drop_copies(side, scattered & own)

    drop_copies(commands, readers)
    for kernel in kernels(commands) if homes else ():
        kernel.change_loads(lambda load: homes[load.tensor](load) if load.tensor in homes else load)


def shareable_ports(commands: list[Command]) -> dict[str, str]:
    """By output, the input that it may lie in: one that is only ever read to start it as a copy."""
    users: defaultdict[Tensor, list[Command]] = defaultdict(list)
    for kernel in kernels(commands):
        for tensor in {access.tensor for access in kernel.accesses}:
            users[tensor].append(kernel)
    found = {}
    for command in commands:
        match command:
            case Kernel(targets=[Load(args=()) as target], values=[Load(args=()) as value]) if (
                _has_role(target.tensor, Role.OUTPUT)
                and _has_role(value.tensor, Role.INPUT)
                and users[value.tensor] == users[target.tensor][:1] == [command]
                and target.index == value.index
                and dims.product(map(extent, command.loops)) == dims.product(value.tensor.shape)
                and set(value.position) - {0} == set(command.loops)
            ):
                found[target.tensor.origin] = value.tensor.origin
    return found


def _has_role(tensor: Tensor, role: Role) -> bool:
    return isinstance(tensor, Buffer) and tensor.role is role


def _is_whole(copy: Kernel, target: Load, source: Load) -> bool:
    """Whether `copy` moves all of a scratch buffer to an output."""
    scratch = source.tensor
    if not (_has_role(scratch, Role.SCRATCH) and _has_role(target.tensor, Role.OUTPUT)):
        return False
    return not target.args and dims.product(map(extent, copy.loops)) == dims.product(scratch.shape)


def _axis_by_axis(copy: Kernel, target: Load, source: Load) -> Move | None:
    """The move to a box of the output. Unlike an address, that also suits indexes from data."""
    axes = {at: axis for axis, at in enumerate(source.position) if at != 0}
    if axes.keys() != set(copy.loops) or len(axes) != sum(n != 1 for n in source.tensor.shape):
        return None
    corner = [dims.invariant_part(at, frozenset(copy.loops)) for at in target.position]
    followed = [at - first for at, first in zip(target.position, corner, strict=True)]
    if Counter(at for at in followed if at != 0) != Counter(copy.loops):
        return None

    def shifted(at: Dim | Scalar, first: Dim) -> Dim | Scalar:
        if isinstance(at, Scalar):
            return at if first == 0 else at + as_scalar(first)
        return at + first

    def move(load: Load) -> Load:
        index = (0 if at == 0 else load.index[axes[at]] for at in followed)
        return Load(target.tensor, tuple(map(shifted, index, corner)))

    return move


def _by_address(copy: Kernel, target: Load, source: Load) -> Move | None:
    output, place = target.tensor, _placement(copy, target, source)
    if place is None:
        return None
    # Outputs are row-major, so the last index may stand for the whole address.
    return lambda load: Load(output, (*[0] * output.rank, place(load.position))[1:])


def _placement(copy: Kernel, target: Load, source: Load) -> Placement | None:
    """The place in an output to which `copy` moves a scratch buffer, in whole rows."""
    scratch, loops = source.tensor, frozenset(copy.loops)
    address = dims.flat_index(target.position, target.tensor.shape)
    shift = address - dims.flat_index(source.position, scratch.shape)
    if loops.isdisjoint(dims.symbols(shift)):
        return lambda position: dims.flat_index(position, scratch.shape) + shift
    inverse: dict[Symbol, tuple[int, int, Dim]] = {}  # For each loop: its axis, sign and start.
    for axis, at in enumerate(source.position):
        moving = list(dims.symbols(at) & loops)
        sign = dims.stride(at, moving[0]) if len(moving) == 1 else None
        if isinstance(sign, int) and abs(sign) == 1:
            inverse[moving[0]] = axis, sign, dims.invariant_part(at, loops)
        elif moving:
            return None
    if len(inverse) != len(loops):
        return None
    if dims.stride(address, max(inverse, key=lambda i: inverse[i][0])) != 1:
        return None
    return lambda position: dims.substitute(
        address, {i: (position[axis] - start) * sign for i, (axis, sign, start) in inverse.items()}
    )
