"""Expressions for one element. They form a DAG: a node that is used twice is computed once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias, TypeVar

import numpy as np

from loopwise.graph.dims import Dim, Symbol
from loopwise.graph.types import BOOL, FLOAT32, INT64, DType
from loopwise.kernel.casts import cast
from loopwise.kernel.printable import Printable
from loopwise.targets.target import Product

COMPARISONS = frozenset({"lt", "le", "eq"})
# The terms that one step of a contraction adds.
TERMS: dict[Product, int] = {"fma": 1, "u8*i8": 4, "i8*i8": 4, "i16*i16": 2, "bf16*bf16": 2}


class Scalar(Printable):
    """An expression. Python's operators build more; `/` and `%` truncate integers, as C does."""

    __slots__ = ("_below", "_reductions", "args", "dtype")

    def __init__(self, dtype: DType, args: tuple[Scalar, ...] = ()) -> None:
        self.dtype = dtype
        self.args = args

    def rebuilt(self, args: tuple[Scalar, ...]) -> Scalar:
        """The same node over other arguments."""
        return self

    @property
    def below(self) -> list[Scalar]:
        """The nodes that this one is made from. Passes ask often, and a node never changes."""
        if not hasattr(self, "_below"):
            self._below = _in_order(self.args, into_reductions=True)
        return self._below

    @property
    def reductions(self) -> tuple[Reduce, ...]:
        """Those in this expression."""
        if not hasattr(self, "_reductions"):
            self._reductions = tuple([node for node in self.below if type(node) is Reduce])
        return self._reductions

    def to(self, dtype: DType) -> Scalar:
        if dtype == self.dtype:
            return self
        if isinstance(self, Const):
            return Const(cast(np.array(self.value, self.dtype), dtype).item(), dtype)
        return Apply("cast", dtype, (self,))

    def bits_as(self, dtype: DType) -> Scalar:
        return Apply("bitcast", dtype, (self,))

    def equals(self, other: Operand) -> Scalar:
        return apply("eq", self, other)

    def is_nan(self) -> Scalar:
        return ~self.equals(self)

    def __add__(self, other: Operand) -> Scalar:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Scalar:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Scalar:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return apply("div", other, self)

    def __mod__(self, other: Operand) -> Scalar:
        return apply("rem", self, other)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Scalar:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Scalar:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Scalar:
        return apply("xor", self, other)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __lshift__(self, other: Operand) -> Scalar:
        return apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Scalar:
        return apply("shr", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand: TypeAlias = Scalar | float
Kind = TypeVar("Kind", bound=Scalar)


class Const(Scalar):
    __slots__ = ("value",)

    def __init__(self, value: float | np.generic, dtype: DType) -> None:
        super().__init__(dtype)
        # Equal keys must mean equal bits, which they do not for a float's zeros and NaNs.
        is_plain = type(value) is int or (type(value) is float and abs(value) > 0)
        self.value = _recently_rounded(value, dtype) if is_plain else _rounded(value, dtype)


def _rounded(value: float | np.generic, dtype: DType) -> float:
    with np.errstate(all="ignore"):
        result: float = np.asarray(value).astype(dtype).item()
    return result


_recently_rounded = lru_cache(1024, typed=True)(_rounded)


class Index(Scalar):
    """A position or an extent, as a number."""

    __slots__ = ("dim",)

    def __init__(self, dim: Dim) -> None:
        super().__init__(INT64)
        self.dim = dim


class Apply(Scalar):
    """A primitive operation. `kernel.interpret` defines what each one means."""

    __slots__ = ("op",)

    def __init__(self, op: str, dtype: DType, args: tuple[Scalar, ...]) -> None:
        self.op, self.dtype, self.args = op, dtype, args

    def rebuilt(self, args: tuple[Scalar, ...]) -> Scalar:
        return Apply(self.op, self.dtype, args)


class Reduce(Scalar):
    """A reduction: its argument folded with `op` over every position of `axes`. None nests.

    A contraction has two arguments, and sums their products by the primitive `product`. A running
    reduction is the prefix form: its one axis is a loop of the kernel itself, and it gives the
    result so far.
    """

    __slots__ = ("axes", "op", "product", "running")

    def __init__(
        self,
        op: str,
        axes: tuple[Symbol, ...],
        args: tuple[Scalar, ...],
        running: bool = False,
        product: Product = "fma",
    ) -> None:
        super().__init__(sum_type(product, args[-1].dtype), args)
        self.op = op
        self.axes = axes
        self.running = running
        self.product = product

    def rebuilt(self, args: tuple[Scalar, ...]) -> Scalar:
        return Reduce(self.op, self.axes, args, self.running, self.product)

    def over(self, axes: tuple[Symbol, ...]) -> Scalar:
        """The same reduction along other loops."""
        return Reduce(self.op, axes, self.args, self.running, self.product)

    @property
    def reductions(self) -> tuple[Reduce, ...]:
        return (self,)

    @property
    def is_contraction(self) -> bool:
        return len(self.args) == 2


def sum_type(product: Product, factor: DType) -> DType:
    return FLOAT32 if product == "bf16*bf16" else factor


def multiply_add(left: Scalar, right: Scalar, total: Scalar, product: Product = "fma") -> Scalar:
    """One step of a contraction."""
    return Apply(product, total.dtype, (left, right, total))


def split_scale(operand: Scalar) -> tuple[Scalar, Scalar | None]:
    """An operand of a contraction without the factor that its whole block shares, and that."""
    if isinstance(operand, Apply) and operand.op == "scale":
        return operand.args[0], operand.args[1]
    return operand, None


def identity(op: str, dtype: DType) -> Const:
    """What a reduction gives over no elements."""
    if op in ("add", "mul"):
        return Const(op == "mul", dtype)
    if dtype.kind == "f":
        return Const(-np.inf if op == "max" else np.inf, dtype)
    if dtype == BOOL:
        return Const(op == "min", dtype)
    limits = np.iinfo(dtype)
    return Const(limits.min if op == "max" else limits.max, dtype)


def as_scalar(dim: Dim, dtype: DType = INT64) -> Scalar:
    return Const(dim, dtype) if isinstance(dim, int) else Index(dim).to(dtype)


def _typed(operands: Sequence[Operand]) -> tuple[Scalar, ...]:
    types = {operand.dtype for operand in operands if isinstance(operand, Scalar)}
    assert len(types) == 1, "operands must be cast to one type"
    (dtype,) = types
    return tuple([item if isinstance(item, Scalar) else Const(item, dtype) for item in operands])


def apply(op: str, *operands: Operand) -> Scalar:
    args = _typed(operands)
    return Apply(op, BOOL if op in COMPARISONS else args[0].dtype, args)


def with_tail(op: str, x: Scalar, *, is_kept: bool) -> Scalar:
    """The primitive "sigmoid" or "decay". Its denormal results may be zero unless they are kept."""
    return apply(op, x, 1) if is_kept else apply(op, x)


def select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    """A choice by `condition`. Both sides are always computed."""
    args = _typed((if_true, if_false))
    return Apply("select", args[0].dtype, (condition, *args))


def maximum(left: Operand, right: Operand) -> Scalar:
    """The larger side, or NaN if either is."""
    return apply("max", left, right)


def minimum(left: Operand, right: Operand) -> Scalar:
    """The smaller side, or NaN if either is."""
    return apply("min", left, right)


def walk(roots: Iterable[Scalar], into_reductions: bool = True) -> Iterator[Scalar]:
    """Each node once, after its arguments."""
    roots = list(roots)
    if not into_reductions and any(root.reductions for root in roots):
        return iter(_in_order(roots, into_reductions))
    order: list[Scalar] = []
    for root in roots:
        if root.args:
            order += root.below
        order.append(root)
    return iter(order if len(roots) == 1 else dict.fromkeys(order))


def _in_order(roots: Iterable[Scalar], into_reductions: bool) -> list[Scalar]:
    order: list[Scalar] = []
    seen: set[Scalar] = set()
    path: list[tuple[Scalar, Iterator[Scalar]]] = []
    rest = iter(roots)
    while True:
        for node in rest:
            if node not in seen:
                seen.add(node)
                if node.args and (into_reductions or type(node) is not Reduce):
                    path.append((node, rest))
                    rest = iter(node.args)
                    break
                order.append(node)
        else:
            if not path:
                return order
            node, rest = path.pop()
            order.append(node)


def transform(
    roots: Sequence[Scalar], kind: type[Kind], change: Callable[[Kind], Scalar]
) -> list[Scalar]:
    """Apply `change` to each node of `kind`, from the leaves up. Shared nodes stay shared."""
    done: dict[Scalar, Scalar] = {}
    for node in walk(roots):
        new = node
        if node.args and (args := tuple(map(done.__getitem__, node.args))) != node.args:
            new = node.rebuilt(args)
        done[node] = change(new) if isinstance(new, kind) else new
    return [done[root] for root in roots]
