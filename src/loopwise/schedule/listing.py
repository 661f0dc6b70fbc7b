"""A summary of a `Program` with one line for each kernel, and which of its kernels run in place."""

from collections.abc import Iterator, Sequence

from loopwise.kernel.program import Branch, Command, Kernel, Loop, Program
from loopwise.kernel.tensors import Buffer, Load, Role, extent


def _place(program: Program, load: Load) -> tuple[object, ...]:
    buffer = load.buffer
    memory = (buffer.role, program.offsets[buffer]) if buffer.role.is_private else buffer
    return memory, load.index


def is_in_place(program: Program, kernel: Kernel) -> bool:
    """Whether `kernel` stores over an operand. A scatter does: its buffer has contents."""
    read = {_place(program, load) for load in kernel.reads}
    return kernel.ordered or any(_place(program, target) in read for target in kernel.targets)


def format_program(program: Program) -> str:
    return "\n".join(_lines(program, program.commands, ""))


def _name(program: Program, buffer: Buffer) -> str:
    if buffer.role is Role.CONSTANT:
        return "weights"
    if not buffer.role.is_private:
        return f'"{buffer.origin}"'
    start, block = program.offsets[buffer], "arena" if buffer.role is Role.SCRATCH else "state"
    return f"{block}[{start}:{start + buffer.nbytes}]"


def _lines(program: Program, commands: Sequence[Command], indent: str) -> Iterator[str]:
    for command in commands:
        if isinstance(command, Kernel):
            targets, sources = (
                ", ".join(dict.fromkeys(_name(program, load.buffer) for load in accesses))
                for accesses in (command.targets, command.reads)
            )
            loops = " x ".join(str(extent(axis)) for axis in command.loops) or "1"
            note = " in place" if is_in_place(program, command) else ""
            origins = ", ".join(command.origins)
            yield f"{indent}{targets} = kernel[{loops}]({sources}){note}  # {origins}"
        elif isinstance(command, Loop):
            yield f"{indent}repeat {extent(command.counter)} times:"
            yield from _lines(program, command.body, indent + "  ")
        elif isinstance(command, Branch):
            yield f"{indent}if {_name(program, command.condition)}:"
            yield from _lines(program, command.if_true, indent + "  ")
            if command.if_false:
                yield f"{indent}else:"
                yield from _lines(program, command.if_false, indent + "  ")
        else:
            yield f"{indent}fail: {command.message.splitlines()[0]}"
