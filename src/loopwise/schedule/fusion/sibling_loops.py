"""Runs independent recurrences of equal length in one loop.

A small cell spends its time waiting for its own last step. Beside another, the waits overlap.
"""

from loopwise.graph import dims
from loopwise.kernel.program import Branch, Command, Fail, Kernel, Loop, blocks, flatten, kernels
from loopwise.kernel.tensors import Tensor, extent, substitute
from loopwise.schedule.loop_nest import all_axes

_SMALL_STEP = 8192  # Elements visited in one step of all the cells together.
_MOST_KERNELS = 6
_REACH = 24  # How many commands apart two loops may be.


def merge_sibling_loops(commands: list[Command]) -> None:
    index = 0
    while index < len(commands):
        command = commands[index]
        if isinstance(command, Loop) and _is_small(command.body) and _join_next(commands, index):
            continue
        for block in blocks(command):
            merge_sibling_loops(block)
        index += 1


def _is_small(body: list[Command]) -> bool:
    cells = [command for command in body if isinstance(command, Kernel)]
    if len(cells) != len(body) or len(cells) > _MOST_KERNELS:
        return False
    work = dims.total(dims.product(map(extent, all_axes(kernel))) for kernel in cells)
    return dims.at_most(work, _SMALL_STEP)


def _effects(command: Command) -> tuple[set[Tensor], set[Tensor]]:
    """The tensors that `command` reads, and those that it writes."""
    inner = kernels([command])
    reads = {load.tensor for kernel in inner for load in kernel.reads}
    return reads, {target.tensor for kernel in inner for target in kernel.targets}


def _join_next(commands: list[Command], index: int) -> bool:
    """Put off the loop at `index`, and all that waits for it, until a loop that can join it."""
    first = commands[index]
    assert isinstance(first, Loop)
    reads, writes = _effects(first)
    earlier: list[Command] = []
    later: list[Command] = []
    for position, command in enumerate(commands[index + 1 : index + _REACH], index + 1):
        if any(isinstance(each, Branch | Fail) for each in flatten([command])):
            return False
        own_reads, own_writes = _effects(command)
        if own_reads & writes or own_writes & (reads | writes):
            reads, writes = reads | own_reads, writes | own_writes
            later.append(command)
        elif (
            isinstance(command, Loop)
            and extent(command.counter) == extent(first.counter)
            and _is_small(first.body + command.body)
        ):
            for kernel in kernels(command.body):
                kernel.set_roots(substitute(kernel.roots, {command.counter: first.counter}))
            first.body += command.body
            commands[index : position + 1] = [*earlier, first, *later]
            return True
        else:
            earlier.append(command)
    return False
