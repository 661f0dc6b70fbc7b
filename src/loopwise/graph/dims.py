"""Symbolic integers, for dimensions and for the index arithmetic of kernels.

A `Dim` is an `int` or a polynomial over atoms: symbols, floor quotients, minima and maxima. The
form is canonical, so `(T - 16) // 8 + 1 == T // 8 - 1`. A remainder is spelled `a - b * (a // b)`,
which makes a split index recombine by plain addition. `==` means "provably the same".
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeAlias

Monomial: TypeAlias = "tuple[Atom, ...]"

_PROOF_DEPTH = 6
_serials = itertools.count()
_AGE = attrgetter("serial")
_SYMBOLS = attrgetter("_symbols")  # An atom always has them at hand.


class Expr:
    """A sum of integer multiples of products of atoms, plus a constant."""

    __slots__ = ("_bounds", "_hash", "_symbols", "constant", "terms")

    def __init__(self, terms: dict[Monomial, int], constant: int) -> None:
        self.terms = terms
        self.constant = constant
        self._hash: int | None = None
        self._bounds: tuple[float, float] | None = None
        self._symbols: frozenset[Symbol] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Expr and self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            return _polynomial(self.terms, self.constant + int(other)) if other else self
        terms = self.terms.copy()
        _accumulate(terms, other.terms, 1)
        return _polynomial(terms, self.constant + other.constant)

    def __sub__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            return _polynomial(self.terms, self.constant - int(other)) if other else self
        terms = self.terms.copy()
        _accumulate(terms, other.terms, -1)
        return _polynomial(terms, self.constant - other.constant)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            if other in (0, 1):
                return self if other else 0
            scale = int(other)
            scaled = {monomial: factor * scale for monomial, factor in self.terms.items()}
            return _polynomial(scaled, self.constant * scale)
        terms: dict[Monomial, int] = {}
        for left, left_factor in self.terms.items():
            row = {tuple(sorted(left + right, key=_AGE)): n for right, n in other.terms.items()}
            _accumulate(terms, row, left_factor)
        cross = self * other.constant + other * self.constant
        return _polynomial(terms, -self.constant * other.constant) + cross

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __rsub__(self, other: int) -> Dim:
        return self * -1 + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other) if isinstance(other, Expr) else _divide_by_int(self, int(other))

    def __rfloordiv__(self, other: int) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Dim:
        return other - self * (other // self)

    def __repr__(self) -> str:
        parts = [
            {1: "", -1: "-"}.get(factor, f"{factor}*") + "*".join(map(repr, monomial))
            for monomial, factor in self.terms.items()
        ]
        if self.constant:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


class Atom(Expr):
    """A factor that polynomial arithmetic cannot open. Equal atoms are one object."""

    __slots__ = ("serial",)
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(self, low: float, high: float) -> None:
        super().__init__({(self,): 1}, 0)
        self.serial = next(_serials)
        self._bounds = (low, high)


class Symbol(Atom):
    """An unknown integer with `0 <= value < limit`. Two symbols are never equal.

    One with a `limit` counts a loop. A size has none, but may be known to be at `most` so large.
    """

    __slots__ = ("binaries", "limit", "name")

    def __init__(self, name: str = "?", limit: Dim | None = None, most: float = math.inf) -> None:
        super().__init__(0, most if limit is None else max(bounds(limit)[1] - 1, 0))
        self.name = name
        self.limit = limit
        self._symbols = frozenset((self,))
        self.binaries: dict[tuple[str, Dim, Dim], Binary] = {}  # Those with no newer symbol.

    def __repr__(self) -> str:
        return self.name


class Binary(Atom):
    """`left // right`, `min(left, right)` or `max(left, right)`."""

    __slots__ = ("depth", "kind", "left", "right")

    def __init__(self, kind: str, left: Dim, right: Dim) -> None:
        (low, high), (other_low, other_high) = bounds(left), bounds(right)
        if kind != "//":
            pick = min if kind == "min" else max
            low, high = pick(low, other_low), pick(high, other_high)
        elif isinstance(right, int):
            low, high = (end if math.isinf(end) else end // right for end in (low, high))
        else:
            low, high = min(low, 0), max(high, 0)
        super().__init__(low, high)
        self.kind, self.left, self.right = kind, left, right
        self.depth: int = 1 + max(nesting(left), nesting(right))
        self._symbols = symbols(left) | symbols(right)

    def __repr__(self) -> str:
        if self.kind != "//":
            return f"{self.kind}({self.left}, {self.right})"
        left, right = (f"({d})" if type(d) is Expr else f"{d}" for d in (self.left, self.right))
        return f"({left} // {right})"


def _binary(kind: str, left: Dim, right: Dim) -> Binary:
    """Its newest symbol keeps it. A weak table would let the collector's timing decide its age."""
    table = max(symbols(left) | symbols(right), key=_AGE).binaries
    known = table.get((kind, left, right))
    if known is None and kind != "//":
        known = table.get((kind, right, left))
    return known or table.setdefault((kind, left, right), Binary(kind, left, right))


def _accumulate(terms: dict[Monomial, int], more: dict[Monomial, int], scale: int) -> None:
    for monomial, factor in more.items():
        if total := terms.get(monomial, 0) + factor * scale:
            terms[monomial] = total
        else:
            del terms[monomial]


def _polynomial(terms: dict[Monomial, int], constant: int) -> Dim:
    if not terms:
        return constant
    if not constant and len(terms) == 1:
        ((monomial, factor),) = terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return Expr(terms, constant)


def _split_multiples(dim: Expr, divisor: int) -> tuple[Dim, Dim]:
    """`whole` and `rest` such that `dim == whole * divisor + rest`."""
    whole = {m: factor // divisor for m, factor in dim.terms.items() if factor % divisor == 0}
    rest = {m: factor for m, factor in dim.terms.items() if factor % divisor}
    return _polynomial(whole, dim.constant // divisor), _polynomial(rest, dim.constant % divisor)


def _divide_by_int(dim: Expr, divisor: int) -> Dim:
    if divisor < 0:
        return -dim // -divisor
    whole, rest = _split_multiples(dim, divisor)
    if isinstance(rest, int):
        return whole
    low, high = bounds(rest)
    if high - low < divisor and low // divisor == high // divisor:
        return whole + int(low // divisor)
    for common in sorted({math.gcd(f, divisor) for f in rest.terms.values()} - {1}, reverse=True):
        coarse, fine = _split_multiples(rest, common)
        if bounds(fine)[0] >= 0 and bounds(fine)[1] < common:
            return whole + coarse // (divisor // common)
    if len(rest.terms) == 1:
        inner = rest - rest.constant
        if isinstance(inner, Binary) and inner.kind == "//" and isinstance(inner.right, int):
            return whole + (inner.left + rest.constant * inner.right) // (inner.right * divisor)
    return whole + _binary("//", rest, divisor)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _divide(dim: Dim, divisor: Expr) -> Dim:
    """Long division by a size. Where the size is zero the result has no meaning."""
    lead = max(divisor.terms, key=lambda monomial: (len(monomial), monomial[-1].serial))
    whole: Dim = 0
    rest = dim
    # Each round takes the terms of one degree, which may change those of lower ones.
    for degree in range(max(map(len, dim.terms)) if isinstance(dim, Expr) else 0, 0, -1):
        for monomial, factor in rest.terms.items() if isinstance(rest, Expr) else ():
            cofactor = _without(monomial, lead) if len(monomial) == degree else None
            if cofactor is not None and factor % divisor.terms[lead] == 0:
                whole += product(cofactor) * (factor // divisor.terms[lead])
        rest = dim - whole * divisor
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, divisor)):
        return whole
    if whole != 0 and at_most(rest, -1) and at_most(0, rest + divisor):
        return whole - 1
    return _binary("//", dim, divisor)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def total(dims: Iterable[Dim]) -> Dim:
    return sum(dims)


def ceil_div(dim: Dim, divisor: int) -> Dim:
    return (dim + divisor - 1) // divisor


def minimum(left: Dim, right: Dim) -> Dim:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else _binary("min", left, right)


def maximum(left: Dim, right: Dim) -> Dim:
    if at_most(left, right):
        return right
    return left if at_most(right, left) else _binary("max", left, right)


def is_less(left: Dim, right: Dim) -> Dim:
    """1 if `left < right`, else 0."""
    return minimum(maximum(right - left, 0), 1)


def is_equal(left: Dim, right: Dim) -> Dim:
    return minimum(is_less(left, right + 1), is_less(right, left + 1))


def bit_flags(dim: Dim, bits: int) -> list[Dim]:
    """For each bit: 1 if `dim`, which is not negative, reaches its power of two, else 0."""
    return [minimum(dim // (1 << bit), 1) for bit in range(bits)]


def bounds(dim: Dim) -> tuple[float, float]:
    """An interval that holds every value of `dim`."""
    if not isinstance(dim, Expr):
        return dim, dim
    if dim._bounds is None:
        low: float = dim.constant
        high: float = dim.constant
        for monomial, factor in dim.terms.items():
            least, most = bounds(monomial[0])
            for atom in monomial[1:]:
                ends = [a * b if a and b else 0 for a in (least, most) for b in bounds(atom)]
                least, most = min(ends), max(ends)
            if factor < 0:
                least, most = most, least
            low, high = low + least * factor, high + most * factor
        dim._bounds = (low, high)
    return dim._bounds


def at_most(left: Dim, right: Dim) -> bool:
    """Whether `left <= right` can be proved. False means "not known"."""
    if type(left) is int and type(right) is int:
        return left <= right
    return _nonnegative(right - left, _PROOF_DEPTH)


def _nonnegative(dim: Dim, depth: int) -> bool:
    """Replace the newest atom by its worst case until intervals settle the question."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0 or not isinstance(dim, Expr):
        return low >= 0
    for atom in sorted(atoms(dim), key=_AGE, reverse=True):
        slope, rest = split_linear(dim, atom)
        if atom in atoms(slope):
            continue
        falling = _nonnegative(-slope, depth - 1)
        if isinstance(atom, Symbol):
            if falling and atom.limit is not None and atom not in symbols(rest):
                return _nonnegative(rest + slope * (atom.limit - 1), depth - 1)
        elif isinstance(atom, Binary) and (falling or _nonnegative(slope, depth - 1)):
            if atom.kind != "//":
                enough = any if falling == (atom.kind == "min") else all
                sides = (atom.left, atom.right)
                return enough(_nonnegative(rest + slope * side, depth - 1) for side in sides)
            if isinstance(atom.right, int):
                worst = atom.left if falling else atom.left - (atom.right - 1)
                return _nonnegative(rest * atom.right + slope * worst + atom.right - 1, depth - 1)
    return False


def atoms(dim: Dim) -> list[Atom]:
    """The factors of the polynomial itself, without those nested in them."""
    if not isinstance(dim, Expr):
        return []
    return list(dict.fromkeys(itertools.chain.from_iterable(dim.terms)))


_NO_SYMBOLS = frozenset[Symbol]()


def symbols(dim: Dim) -> frozenset[Symbol]:
    if not isinstance(dim, Expr):
        return _NO_SYMBOLS
    if dim._symbols is None:
        dim._symbols = _NO_SYMBOLS.union(*map(_SYMBOLS, itertools.chain.from_iterable(dim.terms)))
    return dim._symbols


def all_symbols(dims: Iterable[Dim]) -> frozenset[Symbol]:
    return _NO_SYMBOLS.union(*map(symbols, dims))


def oldest_first(found: Iterable[Symbol]) -> list[Symbol]:
    """The symbols in an order that is the same in every process, which that of a set is not."""
    return sorted(found, key=_AGE)


def nesting(dim: Dim) -> int:
    return max((atom.depth for atom in atoms(dim) if isinstance(atom, Binary)), default=0)


def split_linear(dim: Dim, atom: Atom) -> tuple[Dim, Dim]:
    """`slope` and `rest` such that `dim == slope * atom + rest`."""
    if not isinstance(dim, Expr):
        return 0, dim
    slope: Dim = 0
    rest = {}
    for monomial, factor in dim.terms.items():
        if atom in monomial:
            slope += product(_without(monomial, (atom,)) or ()) * factor
        else:
            rest[monomial] = factor
    return slope, _polynomial(rest, dim.constant)


def stride(dim: Dim, symbol: Symbol) -> Dim | None:
    """How far `dim` moves when `symbol` grows by one, or None if that varies with `symbol`."""
    if symbol not in symbols(dim):
        return 0
    assert isinstance(dim, Expr)
    slope: Dim = 0
    for monomial, factor in dim.terms.items():
        for atom in monomial:
            if atom is symbol and len(monomial) == 1:
                slope += factor
            elif atom is symbol and monomial.count(symbol) == 1:
                slope += product(each for each in monomial if each is not symbol) * factor
            elif symbol in _SYMBOLS(atom):
                return None
    return slope


def invariant_part(dim: Dim, varying: frozenset[Symbol]) -> Dim:
    """The terms of `dim` that mention none of `varying`."""
    if not isinstance(dim, Expr):
        return dim
    kept = {m: f for m, f in dim.terms.items() if all(map(varying.isdisjoint, map(_SYMBOLS, m)))}
    return _polynomial(kept, dim.constant)


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if isinstance(dim, Symbol):
        return values.get(dim, dim)
    if not isinstance(dim, Expr) or symbols(dim).isdisjoint(values):
        return dim
    if isinstance(dim, Binary):
        left, right = substitute(dim.left, values), substitute(dim.right, values)
        if dim.kind == "//":
            return left // right if right != 0 else 0
        return minimum(left, right) if dim.kind == "min" else maximum(left, right)
    terms: dict[Monomial, int] = {}
    constant = dim.constant
    for monomial, factor in reversed(dim.terms.items()):
        term = substitute(monomial[0], values)
        for atom in monomial[1:]:
            term = substitute(atom, values) * term
        if isinstance(term, Expr):
            _accumulate(terms, term.terms, factor)
            constant += term.constant * factor
        else:
            constant += int(term) * factor
    return _polynomial(terms, constant)


def evaluate(dim: Dim, values: Mapping[Symbol, Any]) -> Any:
    """The value of `dim`, given an integer or an integer array for each of its symbols."""
    if not isinstance(dim, Expr):
        return dim
    if isinstance(dim, Symbol):
        return values[dim]
    if isinstance(dim, Binary):
        left, right = evaluate(dim.left, values), evaluate(dim.right, values)
        if dim.kind == "//":
            return left // (right + (right == 0))
        return right + (left - right) * (left < right if dim.kind == "min" else left > right)
    result: Any = dim.constant
    for monomial, factor in dim.terms.items():
        term: Any = factor
        for atom in monomial:
            term = evaluate(atom, values) * term
        result = term + result
    return result


def row_major(shape: Shape) -> Shape:
    """The strides of a dense array, in elements."""
    strides: list[Dim] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def flat_index(position: Iterable[Dim], shape: Shape) -> Dim:
    """The offset of an element in a dense array."""
    return total(at * stride for at, stride in zip(position, row_major(shape), strict=True))


def static(shape: Iterable[Dim] | None) -> tuple[int, ...] | None:
    """The shape as plain integers, or None if any of it is unknown."""
    if shape is None:
        return None
    dims = tuple(shape)
    sizes = tuple(dim for dim in dims if isinstance(dim, int))
    return sizes if len(sizes) == len(dims) else None
