"""Lets loops and branches write their results straight into the outputs.

for t: stack[t] = h;  y[i] = stack[i]    =>    for t: y[t] = h
"""

from collections import Counter
from collections.abc import Callable

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.program import Branch, Command, Kernel, flatten, kernels
from loopwise.kernel.tensors import Buffer, Load, Position, Role, Tensor, extent

Placement = Callable[[Position], Dim]  # From a position in scratch to an address in the output.


def write_through(commands: list[Command]) -> None:
    readers = Counter[Tensor](c.condition for c in flatten(commands) if isinstance(c, Branch))
    for kernel in kernels(commands):
        readers.update(load.tensor for load in kernel.reads)
        readers.update(target.tensor for target in kernel.targets if target.args)
    homes: dict[Tensor, tuple[Tensor, Placement]] = {}
    copies: set[Command] = set()
    for command in commands:
        match command:
            case Kernel(targets=[target], values=[Load(args=()) as value]):
                if readers[value.tensor] == 1 and (place := _placement(command, target, value)):
                    homes[value.tensor] = target.tensor, place
                    copies.add(command)

    def moved(load: Load) -> Load:
        if load.tensor not in homes:
            return load
        output, place = homes[load.tensor]
        # Outputs are row-major, so the last index may stand for the whole address.
        return Load(output, (*[0] * output.rank, place(load.position))[1:])

    commands[:] = [command for command in commands if command not in copies]
    for kernel in kernels(commands) if homes else ():
        kernel.change_loads(moved)


def _has_role(tensor: Tensor, role: Role) -> bool:
    return isinstance(tensor, Buffer) and tensor.role is role


def _placement(copy: Kernel, target: Load, source: Load) -> Placement | None:
    """The place in an output to which `copy` moves all of a scratch buffer, in whole rows."""
    scratch, loops = source.tensor, frozenset(copy.loops)
    if not (_has_role(scratch, Role.SCRATCH) and _has_role(target.tensor, Role.OUTPUT)):
        return None
    if dims.product(map(extent, loops)) != dims.product(scratch.shape):
        return None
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
