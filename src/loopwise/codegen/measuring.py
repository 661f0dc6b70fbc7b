"""The entry that checks run-time sizes, and gives the sizes of the arena and of the outputs."""

from collections.abc import Sequence
from functools import reduce
from operator import mul

from loopwise.graph import Dim, dims
from loopwise.graph.types import FLOAT64, INT64
from loopwise.kernel.loops import Function, If, Memory, Return, Statement, Store
from loopwise.kernel.program import Program
from loopwise.kernel.scalar import as_scalar
from loopwise.kernel.tensors import Buffer, Role

_LARGEST_TERM = 2.0**52  # A thousand of these still add up within a word.
_TOO_MANY_BYTES = 1 << 62


def measure_function(program: Program, conditions: Sequence[Dim]) -> Function:
    """Gives 1 if one of `conditions` is negative."""
    results = [program.arena_bytes, *(size for y in program.outputs for size in y.shape)]
    table = Buffer(INT64, (len(results),), Role.OUTPUT)
    # A fed integer can ask for any size. A product that wrapped around would pass for a small one.
    refusal: list[Statement] = [Store(Memory(table, 0), as_scalar(_TOO_MANY_BYTES)), Return(0)]
    body: list[Statement] = []
    for atoms, factor in _products([*results, *conditions]).items():
        product = reduce(mul, (as_scalar(atom, FLOAT64) for atom in atoms))
        body.append(If(abs(product) > _LARGEST_TERM / factor, refusal, []))
    body += [If(as_scalar(dim) < 0, [Return(1)], []) for dim in conditions]
    body += [Store(Memory(table, row), as_scalar(size)) for row, size in enumerate(results)]
    return Function([table], program.sizes, body)


def _products(sizes: list[Dim]) -> dict[dims.Monomial, int]:
    """Each product in `sizes`, however deep, with its largest factor."""
    found: dict[dims.Monomial, int] = {}
    seen: set[Dim] = set()
    while sizes:
        if (dim := sizes.pop()) in seen or not isinstance(dim, dims.Expr):
            continue
        seen.add(dim)
        sizes += [dim.left, dim.right] if isinstance(dim, dims.Binary) else dims.atoms(dim)
        for atoms, factor in dim.terms.items():
            if len(atoms) > 1 or abs(factor) > 1:
                found[atoms] = max(found.get(atoms, 0), abs(factor))
    return found
