"""Finds which axes of a step model's states grow, and the shapes that the states start with.

past: [batch, 2, P, width];  present = Concat(past, new)    =>    starts as [batch, 2, 0, 64]
"""

from collections.abc import Mapping

from loopwise.graph import Dim, Graph, Symbol, Value, dims
from loopwise.graph.context import Proofs
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.rewrite.folding import fold_constants
from loopwise.runtime.step_caches import Size, StateStart

_FOLDING_GROWTH = 1 << 16
_NO_REAL_LIMIT = 1 << 23  # A higher one only says that a size fits an int32 or a float32.


class _Equalities(Proofs):
    """Notes which sizes the operators want to be equal."""

    def __init__(self) -> None:
        super().__init__(())
        self.differences: dict[Dim, None] = {}

    def add(self, *conditions: Dim) -> bool:
        if len(conditions) == 2 and conditions[0] == -conditions[1]:
            self.differences[conditions[0]] = None
        limits = (n for n in conditions if isinstance(n, int) or n.constant < _NO_REAL_LIMIT)
        return super().add(*limits)


def state_starts(
    step: Graph, pairs: Mapping[str, str], ones: Mapping[str, tuple[bool, ...]], capacity: int
) -> dict[str, StateStart]:
    """`ones` says which sizes of each feed are 1. `step` is used up."""
    step.context.assumptions = equalities = _Equalities()
    inputs, sizes = {value.name: value for value in step.inputs}, dict[Dim, Size]()
    for name, flags in ones.items():
        declared = inputs[name].shape or tuple(Symbol() for _ in flags)
        for axis, size in enumerate(declared):
            sizes.setdefault(size, size if isinstance(size, int) else (name, axis))
        inputs[name].shape = tuple(1 if one else n for n, one in zip(declared, flags, strict=True))
    states = {inputs[name]: inputs[name].shape or () for name in pairs}
    for state, declared in states.items():
        state.shape = tuple(n if isinstance(n, int) else Symbol() for n in declared)
    fold_constants(step, _FOLDING_GROWTH)
    remove_dead_code(step)
    outputs = {port.name: value for port, value in zip(step.ports, step.outputs, strict=True)}
    for difference in equalities.differences:
        for symbol in dims.symbols(difference) - sizes.keys():
            for other in (symbol - difference, symbol + difference):
                if (wanted := _size(other, sizes)) is not None:
                    sizes.setdefault(symbol, wanted)
    batch: Size = next(((name, 0) for name, flags in ones.items() if flags), 1)
    return {
        state.name: _start(
            step, state, declared, outputs[pairs[state.name]], sizes, batch, capacity
        )
        for state, declared in states.items()
    }


def _size(dim: Dim | None, sizes: Mapping[Dim, Size]) -> Size | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim is None else sizes.get(dim)


def _start(
    step: Graph,
    state: Value,
    declared: dims.Shape,
    feeder: Value,
    sizes: Mapping[Dim, Size],
    batch: Size,
    capacity: int,
) -> StateStart:
    default = step.defaults[state].array if state in step.defaults else None
    is_updated = bool(state.uses) and feeder is not state and not feeder.weights
    nexts = feeder.shape if is_updated and feeder.rank == state.rank else None
    # No operator ties an open first axis to the feeds. If it is the only one, it is no batch.
    is_time_first = is_updated and dims.static(declared[1:]) is not None
    shape: list[Size] = []
    growing = []
    for axis, (name, now) in enumerate(zip(declared, state.shape or (), strict=True)):
        if isinstance(now, int):
            shape.append(now)
            continue
        after = nexts[axis] if nexts else None
        grows = after is not None and after != now and now in dims.symbols(after)
        told = (_size(each, sizes) for each in (name, now, after))
        size = 0 if grows else next((n for n in told if n is not None), None)
        if size is None and default is not None and default.ndim == state.rank:
            size = default.shape[axis]
        elif size is None and axis == 0 and not is_time_first:
            size = batch
        elif size is None:  # A cache that keeps its length gets the whole capacity.
            size = capacity if after == now else 0
        if size == 0:
            growing.append(axis)
            size = default.shape[axis] if default is not None and default.ndim > axis else 0
        shape.append(size)
    assert state.dtype is not None
    return StateStart(state.dtype, tuple(shape), default, tuple(growing), is_updated)
