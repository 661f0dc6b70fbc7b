"""Keeps the state of a small recurrence in registers.

    for t: s[1 - t % 2] = f(s[t % 2])    =>    r = s[0];  for t: r = s[1 - t % 2] = f(r)

The stores stay, for whatever else reads them. Only the wait for them goes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.loops import Assign, For, Local, Memory, Shuffle, Statement, Store
from loopwise.kernel.scalar import Scalar, transform, walk


def carry_in_registers(loop: For, most: int) -> list[Statement]:
    """Statements with the effect of `loop`, unless its state needs more than `most` registers."""
    step = loop.counter
    stores = [
        each for each in loop.body if isinstance(each, Store) and _alternates(each.target, step)
    ]
    registers: dict[int, Local] = {}  # By position among the stores.
    forwarded: dict[Scalar, Scalar] = {}
    roots = [statement.value for statement in _assignments(loop.body)]
    for node in walk(roots):
        if isinstance(node, Memory) and _is_dense(node):
            for index, store in enumerate(stores):
                lane = _lane_in(store.target, node, step)
                if lane is not None:
                    lanes = store.target.lanes
                    register = registers.setdefault(index, Local(node.dtype, lanes))
                    picks = tuple(min(lane + each, lanes - 1) for each in range(node.lanes))
                    forwarded[node] = Shuffle((register,), picks, lanes) if lanes > 1 else register
    if not registers or len(registers) > most:
        return [loop]
    values = iter(transform(roots, Memory, lambda node: forwarded.get(node, node)))
    body = _with_values(loop.body, values)
    kept = [each for each in body if isinstance(each, Store) and _alternates(each.target, step)]
    setup: list[Statement] = []
    for index, register in registers.items():
        target = kept[index].target
        before = dims.substitute(target.address, {step: -1})
        setup.append(
            Assign(register, Memory(target.buffer, before, None, target.lanes, 1, target.count))
        )
        body.append(Assign(register, kept[index].value))
    return [*setup, For(step, body)]


def _is_dense(memory: Memory) -> bool:
    is_run = memory.lanes == 1 or memory.stride == 1
    return is_run and not memory.args and isinstance(memory.count, int)


def _by_parity(address: Dim, step: Symbol, later: int = 0) -> tuple[Dim, Dim]:
    """The address at an even step and at an odd one, or `later` steps after those."""
    even = 2 * step + later
    return dims.substitute(address, {step: even}), dims.substitute(address, {step: even + 1})


def _alternates(target: Memory, step: Symbol) -> bool:
    """Whether `target` is one of two slots that swap roles at each step."""
    even, odd = _by_parity(target.address, step)
    return _is_dense(target) and step not in dims.symbols(even) | dims.symbols(odd) and even != odd


def _lane_in(target: Memory, load: Memory, step: Symbol) -> int | None:
    """The lane at which `load` starts in what `target` got one step before, if it lies within."""
    if load.buffer is not target.buffer:
        return None
    pairs = zip(_by_parity(load.address, step, 1), _by_parity(target.address, step), strict=True)
    lane, other = (read - written for read, written in pairs)
    fits = isinstance(lane, int) and lane == other and dims.at_most(lane + load.count, target.count)
    return lane if fits and isinstance(lane, int) and lane >= 0 else None


def _assignments(block: Sequence[Statement]) -> Iterator[Assign | Store]:
    for statement in block:
        if isinstance(statement, For):
            yield from _assignments(statement.body)
        elif isinstance(statement, Assign | Store):
            yield statement


def _with_values(block: Sequence[Statement], values: Iterator[Scalar]) -> list[Statement]:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For):
            statement = For(statement.counter, _with_values(statement.body, values))
        elif isinstance(statement, Assign | Store):
            statement = replace(statement, value=next(values))
        result.append(statement)
    return result
