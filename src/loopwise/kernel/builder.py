"""Collects what operators lower to: tensors, writes to buffers, loops and branches."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from loopwise.graph import dims
from loopwise.graph.core import Node, Value
from loopwise.graph.dims import Dim, Shape, Symbol
from loopwise.graph.types import BOOL, Array, DType
from loopwise.kernel.interpret import is_constant, tabulate
from loopwise.kernel.printable import Printable
from loopwise.kernel.program import Branch, Fail, Loop
from loopwise.kernel.reductions import fold
from loopwise.kernel.scalar import Const, Scalar, apply, select
from loopwise.kernel.small_weights import FEWEST_KEPT, narrow_load, table_of
from loopwise.kernel.tensors import (
    PARTS_LIMIT,
    Assembly,
    Buffer,
    Computed,
    Load,
    Part,
    Position,
    Role,
    Tensor,
    View,
    fresh_axes,
    loads,
    loop_symbols,
)
from loopwise.targets.target import Target

_TABLE_LIMIT = 1 << 14  # The most elements by which folding may outgrow what it reads.


@dataclass(eq=False, slots=True)
class Write(Printable):
    """Stores `value` at `target`, for each position of `axes`."""

    axes: Position
    target: Load
    value: Scalar
    origin: str
    final: bool = True  # Nothing overwrites it while it is needed, so it may be made earlier.
    ordered: bool = False


Item: TypeAlias = "Computed | Assembly | Write | Loop[Item] | Branch[Item] | Fail"
Formula: TypeAlias = Callable[[Position], Scalar]
Place: TypeAlias = Callable[[Position], tuple[Dim | Scalar, ...]]
Body: TypeAlias = Callable[[Dim, Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


def view(shape: Shape, formula: Formula) -> Tensor:
    axes = fresh_axes(shape)
    return View(shape, axes, formula(axes))


def filled(shape: Shape, value: float, dtype: DType) -> Tensor:
    return view(shape, lambda _: Const(value, dtype))


def constant(data: Array) -> Tensor:
    """A literal if all elements have the same bits, else a buffer."""
    if data.size and data.flat[0].tobytes() == data.flat[-1].tobytes():
        bits = data.view(f"u{data.itemsize}")
        if (bits == bits.flat[0]).all():
            return filled(data.shape, data.flat[0], data.dtype)
    return Buffer.constant(data)


def copies(
    source: Tensor, target: Callable[[Position], Load], origin: str, final: bool = True
) -> list[Write]:
    """The writes that put each element of `source` at `target(position)`."""
    parts = source.parts if isinstance(source, Assembly) else [Part((0,) * source.rank, source)]
    writes = []
    for start, tensor in parts:
        axes = fresh_axes(tensor.shape)
        position = tuple(axis + first for axis, first in zip(axes, start, strict=True))
        writes.append(Write(axes, target(position), tensor[axes], origin, final))
    return writes


class AxisTile(NamedTuple):
    """How Winograd's method transforms one axis of a convolution."""

    outputs: int
    taps: int  # In one group.

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1


Tiles: TypeAlias = dict[int, AxisTile]  # By spatial axis.


@dataclass(slots=True)
class Methods:
    """The fast methods that operators may use, and the machine that they are for."""

    target: Target
    allows_fft: bool
    tiles: Mapping[Node, Tiles]  # Of the convolutions that use Winograd's method.
    allows_bfloat16: bool = False  # For the operands of products.
    allows_integers: bool = True  # In the place of real products, where the model permits it.


class Builder:
    def __init__(self, methods: Methods) -> None:
        self.methods = methods
        self.items: list[Item] = []
        self.origin = ""
        # Values that go straight to an output, or to a view of one. Their readers find them there.
        self.homes: Mapping[Value, Tensor] = {}
        self._made: dict[Hashable, Tensor] = {}  # In this block.

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """The result of `make`, which is built once for each `key` in a block."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def compute(self, shape: Shape, formula: Formula) -> Tensor:
        axes = fresh_axes(shape)
        body = formula(axes)
        sizes = dims.static(shape)
        if sizes is not None and is_constant(body, loop_symbols(axes)):
            if self._stays_small(body, math.prod(sizes)):
                return View(shape, axes, body, self.origin)
            read = sum(load.data.size for load, _ in loads([body]) if load.data is not None)
            if 0 < np.prod(sizes, dtype=object) <= read + _TABLE_LIMIT:
                return constant(tabulate(body, loop_symbols(axes)).reshape(sizes))
        tensor = Computed(shape, axes, body, self.origin)
        self.items.append(tensor)
        return tensor

    def _stays_small(self, body: Scalar, count: int) -> bool:
        if count < FEWEST_KEPT or (load := narrow_load(body)) is None:
            return False
        return self.methods.target.converts_halves or np.float16 not in (load.dtype, body.dtype)

    def addressable(self, tensor: Tensor) -> Tensor:
        """The same elements in a tensor that a `Load` may index with data."""
        if not isinstance(tensor, View):
            return tensor
        if (table := table_of(tensor)) is not None:
            return Buffer.constant(table)
        stored = Computed(tensor.shape, tensor.axes, tensor.body, self.origin)
        self.items.append(stored)
        return stored

    def assemble(self, shape: Shape, parts: Sequence[Part]) -> Tensor:
        """A tensor from boxes that cover `shape` and do not overlap."""
        flat: list[Part] = []
        for start, tensor in parts:
            if 0 in tensor.shape:
                continue
            if isinstance(tensor, Assembly) and len(flat) + len(tensor.parts) <= PARTS_LIMIT:
                for inner, leaf in tensor.parts:
                    flat.append(Part(tuple(a + b for a, b in zip(start, inner, strict=True)), leaf))
            else:
                flat.append(Part(start, tensor))
        if not flat:
            return filled(shape, 0, parts[0].tensor.dtype)
        if len(flat) == 1 and flat[0].tensor.shape == shape:
            return flat[0].tensor
        assembly = Assembly(shape, flat, self.origin)
        self.items.append(assembly)
        return assembly

    def scratch(self, dtype: DType, shape: Shape) -> Buffer:
        return Buffer(dtype, shape, Role.SCRATCH, self.origin)

    def write(self, buffer: Buffer, source: Tensor, *leading: Dim, final: bool = True) -> None:
        """Copy `source` to `buffer[*leading]`."""
        self.items += copies(source, lambda at: Load(buffer, (*leading, *at)), self.origin, final)

    def store(self, home: Tensor, source: Tensor) -> None:
        """Copy to `home`, a buffer or a view of one, the parts of `source` that are not there."""

        def place(at: Position) -> Load:
            load = home[at]
            assert isinstance(load, Load)
            return load

        for write in copies(source, place, self.origin):
            target, value = write.target, write.value
            origin = (value.tensor, value.index) if isinstance(value, Load) else None
            if origin != (target.tensor, target.index):
                self.items.append(write)

    def scatter(self, shape: Shape, update: Callable[[Position], tuple[Load, Scalar]]) -> None:
        """Make one store for each position of `shape`, in order. It may read its own target."""
        axes = fresh_axes(shape)
        self.items.append(Write(axes, *update(axes), self.origin, final=False, ordered=True))

    def scattered(
        self, result: Value | None, base: Tensor, values: Tensor, place_of: Place, op: str
    ) -> Tensor:
        """`base` with each of `values` combined into its place. `result` is what that becomes."""
        buffer = self.scratch(base.dtype, base.shape)
        self.write(buffer, base, final=False)
        self.update(values, lambda at: Load(buffer, place_of(at)), op)
        return buffer

    def update(self, values: Tensor, target_of: Callable[[Position], Load], op: str) -> None:
        """Combine each of `values` into its target, or store it there if `op` is "none"."""

        def store(at: Position) -> tuple[Load, Scalar]:
            target = target_of(at)
            value = values[at].to(target.dtype)
            return target, value if op == "none" else apply(op, target, value)

        self.scatter(values.shape, store)

    def repair(self, buffer: Buffer, shape: Shape, is_wrong: Formula, formula: Formula) -> None:
        """Overwrite the few places in the first corner `shape` of `buffer` that are wrong.

        `formula` holds a reduction, which runs only for the tiles that have such a place.
        """
        axes = fresh_axes(shape)
        value = select(is_wrong(axes), formula(axes), Load(buffer, axes))
        self.items.append(Write(axes, Load(buffer, axes), value, self.origin, final=False))

    @contextmanager
    def inside(self, block: list[Item]) -> Iterator[None]:
        outer = self.items, self.origin, self._made
        self.items, self._made = block, {}
        try:
            yield
        finally:
            self.items, self.origin, self._made = outer

    @contextmanager
    def repeat(self, name: str, count: Dim) -> Iterator[Symbol]:
        """Put what is built meanwhile into a loop, and give its counter."""
        loop: Loop[Item] = Loop(Symbol(name, count), [])
        self.items.append(loop)
        with self.inside(loop.body):
            yield loop.counter

    def branch(self, condition: Tensor) -> Branch[Item]:
        """A branch on a tensor of one boolean. Fill its sides with `inside`."""
        flag = self.scratch(BOOL, condition.shape)
        self.write(flag, condition, final=False)
        branch: Branch[Item] = Branch(flag, [], [])
        self.items.append(branch)
        return branch

    def fail(self, message: str) -> None:
        self.items.append(Fail(message))

    def forbid(self, shape: Shape, is_wrong: Formula, message: str) -> None:
        """End the run with `message` if `is_wrong` holds anywhere in `shape`."""
        wrong = self.compute(shape, is_wrong)
        if isinstance(wrong, View) and isinstance(wrong.body, Const) and not wrong.body.value:
            return
        branch = self.branch(self.compute((), lambda _: fold("max", shape, wrong.__getitem__)))
        branch.if_true.append(Fail(message))

    def loop(
        self, count: Dim, initial: Sequence[Tensor], body: Body
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Run `body(step, states)`, which gives the next states and this step's results.

        Returns the last states, and each result stacked along a new first axis.
        """
        if count == 1:
            states, results = body(0, initial)
            return list(states), [_as_only_row(result) for result in results]
        slots = self.state_slots(initial)
        with self.repeat("step", count) as step:
            states, results = body(step, [_row(slot, step % 2) for slot in slots])
            self.advance(slots, states, step)
            stacks = [self.stacked(result, count, step) for result in results]
        return [_row(slot, count % 2) for slot in slots], stacks

    def state_slots(self, initial: Sequence[Tensor]) -> list[Buffer]:
        """Two slots for each state. They swap roles at each step, so advancing copies nothing."""
        slots = [self.scratch(state.dtype, (2, *state.shape)) for state in initial]
        for slot, state in zip(slots, initial, strict=True):
            self.write(slot, state, 0, final=False)
        return slots

    def advance(self, slots: Sequence[Buffer], states: Sequence[Tensor], step: Dim) -> None:
        for slot, state in zip(slots, states, strict=True):
            self.write(slot, state, 1 - step % 2)

    def stacked(self, result: Tensor, count: Dim, step: Dim) -> Tensor:
        """A buffer of `count` rows, in which `result` becomes the row `step`."""
        stack = self.scratch(result.dtype, (count, *result.shape))
        self.write(stack, result, step)
        return stack


def _row(tensor: Tensor, row: Dim) -> Tensor:
    return view(tensor.shape[1:], lambda at: tensor[row, *at])


def _as_only_row(tensor: Tensor) -> Tensor:
    return view((1, *tensor.shape), lambda at: tensor[at[1:]])
