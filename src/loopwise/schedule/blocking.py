"""Runs a chain of kernels block by block, so that what passes between them stays in cache.

    s = q @ k;  p = softmax(s);  y = p @ v    =>    for each head, for each block of rows: the same

For attention, that leaves no full matrix of scores in memory.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.program import Branch, Command, Kernel, Loop, blocks, kernels
from loopwise.kernel.scalar import Scalar, transform, walk
from loopwise.kernel.tensors import Buffer, Load, Role, Tensor, extent, loads, substitute
from loopwise.kernel.views import replaced
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.loop_nest import running_axis

_BLOCK_BYTES = 384 << 10
_LONGEST_CHAIN = 10
_LEAST_ROWS = 64  # Fewer would not repay reading the other operands again for each block.


@dataclass(slots=True)
class _Chain:
    loops: dict[Kernel, Symbol] = field(default_factory=dict)  # The one that is cut into blocks.
    axes: dict[Tensor, int] = field(default_factory=dict)  # Of each buffer that the chain writes.
    uses: Counter[Tensor] = field(default_factory=Counter)


def _accesses(kernel: Kernel) -> list[Load]:
    return [node for node in walk(kernel.roots) if isinstance(node, Load)]


def _has_weights(kernel: Kernel) -> bool:
    """Blocks would read those again and again, and leave its tiles too few rows."""
    return any(
        fold and fold.is_contraction and load.data is not None
        for load, fold in loads(kernel.values)
    )


def _axis_along(access: Load, loop: Symbol) -> int | None:
    """The axis that `loop` indexes, if that is all that it does."""
    touched = [axis for axis, at in enumerate(access.position) if loop in dims.symbols(at)]
    if access.args or len(touched) != 1 or access.position[touched[0]] is not loop:
        return None
    return touched[0] if access.tensor.shape[touched[0]] == extent(loop) else None


def run_in_blocks(commands: list[Command], estimate: Estimate) -> None:
    _Blocker(commands, estimate).visit(commands)


class _Blocker:
    def __init__(self, commands: Sequence[Command], estimate: Estimate) -> None:
        self.estimate = estimate
        self.uses = Counter(t for k in kernels(commands) for t in {a.tensor for a in _accesses(k)})

    def nbytes(self, tensor: Tensor) -> int:
        return self.estimate.volume(tensor.shape) * tensor.dtype.itemsize

    def is_large(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, Buffer) or tensor.role is not Role.SCRATCH:
            return False
        # One that grows with the square of a run-time size will be large sooner or later.
        is_square = (
            sum(
                isinstance(size, dims.Expr) and not dims.nesting(size) for size in tensor.shape[-2:]
            )
            == 2
        )
        return is_square or self.nbytes(tensor) > 2 * _BLOCK_BYTES

    def visit(self, commands: list[Command]) -> None:
        index = 0
        while index < len(commands):
            command = commands[index]
            if isinstance(command, Kernel) and self.is_large(command.targets[0].tensor):
                for loop in command.loops:
                    chain = self.follow(commands[index : index + _LONGEST_CHAIN], loop)
                    if chain and (blocked := self.cut(chain, command.targets[0].tensor)):
                        commands[index : index + len(chain.loops)] = [blocked]
                        break
            command = commands[index]
            for block in blocks(command) if isinstance(command, Loop | Branch) else ():
                self.visit(block)
            index += 1

    def follow(self, commands: Sequence[Command], first: Symbol) -> _Chain | None:
        """The shortest chain along `first` within which its large buffers are used up."""
        chain = _Chain()
        for kernel in commands:
            if not isinstance(kernel, Kernel) or kernel.ordered or _has_weights(kernel):
                return None
            accesses = _accesses(kernel)
            linked = [access for access in accesses if access.tensor in chain.axes]
            loop = linked[0].position[chain.axes[linked[0].tensor]] if linked else first
            if (
                not isinstance(loop, Symbol)
                or loop not in kernel.loops
                or loop is running_axis(kernel)
            ):
                return None
            for target in kernel.targets:
                axis = _axis_along(target, loop)
                if axis is None or (
                    target.tensor in chain.uses and target.tensor not in chain.axes
                ):
                    return None
                chain.axes.setdefault(target.tensor, axis)
            if any(
                _axis_along(a, loop) != chain.axes[a.tensor]
                for a in accesses
                if a.tensor in chain.axes
            ):
                return None
            chain.loops[kernel] = loop
            chain.uses.update({access.tensor for access in accesses})
            sizes = Counter(next(iter(chain.axes)).shape)
            large = [tensor for tensor in chain.axes if Counter(tensor.shape) == sizes]
            if all(chain.uses[tensor] == self.uses[tensor] for tensor in large):
                return chain if len(chain.loops) > 1 else None
        return None

    def cut(self, chain: _Chain, largest: Tensor) -> Loop[Command] | None:
        length = extent(next(iter(chain.loops.values())))
        rows = 1  # Of heads, or of the sequences of a batch.
        if chain.axes[largest] >= largest.rank - 2:
            fitting = _BLOCK_BYTES * self.estimate(length) // self.nbytes(largest)
            rows = min(max(fitting // _LEAST_ROWS, 1), 2) * _LEAST_ROWS
        if dims.at_most(length, rows):
            return None

        block = Symbol("block", dims.ceil_div(length, rows))
        size = rows if length % rows == 0 else dims.minimum(length - block * rows, rows)
        inner = [
            tensor
            for tensor in chain.axes
            if chain.uses[tensor] == self.uses[tensor]
            and isinstance(tensor, Buffer)
            and tensor.role is Role.SCRATCH
        ]
        for kernel, loop in chain.loops.items():
            _narrow(kernel, loop, block * rows, size, {t: chain.axes[t] for t in inner})
        for tensor in inner:
            tensor.shape = replaced(tensor.shape, chain.axes[tensor], rows)
        return Loop(block, list(chain.loops))


def _narrow(kernel: Kernel, loop: Symbol, start: Dim, size: Dim, inner: dict[Tensor, int]) -> None:
    """Make `loop` cover one block. The buffers in `inner` hold only that block."""
    row = 0 if size == 1 else Symbol("i", size)

    def rebased(node: Scalar) -> Scalar:
        if isinstance(node, Load) and node.tensor in inner:
            return Load(node.tensor, replaced(node.position, inner[node.tensor], row))
        return node

    kernel.set_roots(substitute(transform(kernel.roots, rebased), {loop: start + row}))
    loops = (row if axis is loop else axis for axis in kernel.loops)
    kernel.loops = tuple(axis for axis in loops if isinstance(axis, Symbol))
