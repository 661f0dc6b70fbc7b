"""What a graph shares with its subgraphs: operator versions, and what is known of dimensions."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from loopwise.graph.dims import Dim, Symbol, at_most, evaluate, symbols
from loopwise.graph.types import DType

_MOST_BROADCAST = 16  # Sizes that one broadcast is remembered by. More would take quadratic time.


@dataclass(frozen=True, slots=True)
class Schema:
    """What the standard says of one operator at one opset."""

    version: int
    defaults: Mapping[str, Any]
    type_objection: Callable[[tuple[DType | None, ...]], str | None]  # Given operands' types.
    origin: Any = None


class Assumptions:
    """Conditions on symbols that a compile relies on, and that each run must therefore check.

    A condition is only ever assumed if it holds for `example`, the sizes at hand.
    """

    def __init__(self, example: Mapping[Symbol, int], slices_fit: bool = False) -> None:
        self.example = example
        self.slices_fit = slices_fit  # Assume too that run-time bounds of slices need no clamping.
        self.nonnegative: dict[Dim, None] = {}

    def add(self, *dims: Dim) -> bool:
        """Assume that none of `dims` is negative, if the example allows it."""
        if not all(symbols(dim) <= self.example.keys() for dim in dims):
            return False
        if any(evaluate(dim, self.example) < 0 for dim in dims):
            return False
        self.nonnegative.update(dict.fromkeys(dim for dim in dims if not at_most(0, dim)))
        return True

    def window(self, size: Dim, start: Dim, end: Dim) -> tuple[Dim, Dim] | None:
        """The first element and the end of a slice, if it is to be taken without clamping."""
        return None


class Proofs(Assumptions):
    """For sizes that are given at run time, where no run checks a condition."""

    def __init__(self, sizes: Iterable[Symbol]) -> None:
        super().__init__(dict.fromkeys(sizes, 0))

    def add(self, *dims: Dim) -> bool:
        return all(at_most(0, dim) for dim in dims)


class Broadcasts:
    """One symbol for each set of sizes that are broadcast together, in any order and however often.

    Broadcasting `a` with `b` does not prove them equal, as either may be 1. But the result stays
    the same when it meets `a` or `b` again, as a mask does in each layer of a network.
    """

    def __init__(self) -> None:
        self._parts: dict[Dim, frozenset[Dim]] = {}
        self._results: dict[frozenset[Dim], Symbol] = {}

    def of(self, left: Dim, right: Dim) -> Symbol:
        parts = frozenset[Dim]().union(*(self._parts.get(dim, (dim,)) for dim in (left, right)))
        if len(parts) > _MOST_BROADCAST:
            return Symbol()
        result = self._results.setdefault(parts, Symbol())
        self._parts[result] = parts
        return result


@dataclass(slots=True)
class Context:
    opsets: dict[str, int]
    find_schema: Callable[[str, int], Schema | None]
    origin: Any = None  # The model's record, for the fields that graphs do not model.
    assumptions: Assumptions | None = None  # None: only what can be proved may be used.
    preserve: frozenset[str] = frozenset()
    as_of: int | None = None  # As in `Options`.
    is_cut: bool = False  # The options' `inputs` and `outputs` have been applied.
    sizes: set[Dim] = field(default_factory=set)  # Not negative, as some tensor has that extent.
    broadcasts: Broadcasts = field(default_factory=Broadcasts)

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    def schema(self, op_type: str, domain: str = "") -> Schema | None:
        return None if domain else self.find_schema(op_type, self.opset)

    def at_most(self, left: Dim, right: Dim) -> bool:
        """Whether `left <= right` is proved, or is from now on assumed."""
        if at_most(left, right) or (self.assumptions is None and right - left in self.sizes):
            return True
        return self.assumptions is not None and self.assumptions.add(right - left)

    def equal(self, left: Dim, right: Dim) -> bool:
        """Whether `left == right` is proved, or is from now on assumed."""
        if left == right:
            return True
        return self.assumptions is not None and self.assumptions.add(left - right, right - left)
