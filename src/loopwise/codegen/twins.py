"""Finds kernels that can share one function, before any code is generated for them.

    a[i + 8] = b[i] * 2 for i < 4    and    c[j] = d[j + n] * 2 for j < 4

are twins: they differ only in names, and in fixed offsets that their callers add to the pointers.
"""

from collections.abc import Hashable, Sequence
from dataclasses import fields

from loopwise.codegen.instructions import literal
from loopwise.graph import Dim, Symbol, dims
from loopwise.graph.dims import Atom, Binary, Expr
from loopwise.kernel.program import Kernel, Tiling
from loopwise.kernel.scalar import Apply, Const, Index, Reduce, Scalar, walk
from loopwise.kernel.tensors import Access, Buffer

_TILING_FIELDS = [each.name for each in fields(Tiling)]


class CellKey:
    """All that `tile_function` reads, with a number in the place of each symbol, buffer and node.

    Cells with equal `facts` are one program under the renaming that pairs their `atoms` and their
    `origins` in order. Only names, shapes of buffers, and the count of threads are left out.
    """

    def __init__(
        self, cell: Sequence[Kernel], step: Symbol | None, origins: dict[Buffer, Dim]
    ) -> None:
        self.atoms: list[Atom] = []
        self.numbers: dict[Atom, int] = {}
        self._origins = origins
        self._buffers = {buffer: number for number, buffer in enumerate(origins)}
        self._nodes: dict[Scalar, int] = {}
        self._facts: list[Hashable] = [tuple((buffer.dtype, buffer.role) for buffer in origins)]
        self._facts.append(self._dim(step))
        for node in walk(root for kernel in cell for root in kernel.roots):
            args = tuple([self._nodes[arg] for arg in node.args])
            self._facts.append((type(node).__name__, node.dtype, args, self._node(node)))
            self._nodes[node] = len(self._nodes)
        self.facts = tuple(map(self._kernel, cell)), tuple(self._facts)

    def _kernel(self, kernel: Kernel) -> Hashable:
        return (
            tuple(map(self._dim, kernel.loops)),
            tuple((self._nodes[target], self._nodes[value]) for target, value in kernel.stores),
            kernel.ordered,
            kernel.sharing and self._dim(kernel.sharing.loop),
            *(self._choice(getattr(kernel.tiling, name)) for name in _TILING_FIELDS),
        )

    def _choice(self, choice: Dim | dict[Symbol, int] | None) -> Hashable:
        if isinstance(choice, dict):
            return frozenset((self._dim(axis), count) for axis, count in choice.items())
        return self._dim(choice)

    def _node(self, node: Scalar) -> Hashable:
        if isinstance(node, Apply):
            return node.op
        if isinstance(node, Access):
            return self._buffers[node.buffer], self._dim(node.address - self._origins[node.buffer])
        if isinstance(node, Const):
            return literal(node.value, node.dtype).text  # As numbers, 0.0 and -0.0 are equal.
        if isinstance(node, Index):
            return self._dim(node.dim)
        assert isinstance(node, Reduce)
        return node.op, tuple(map(self._dim, node.axes)), node.running, node.product

    def _dim(self, dim: Dim | None) -> Hashable:
        if not isinstance(dim, Expr):
            return dim
        terms = [(factor, *map(self._atom, monomial)) for monomial, factor in dim.terms.items()]
        return dim.constant, *terms

    def _atom(self, atom: Atom) -> int:
        if atom not in self.numbers:
            if isinstance(atom, Binary):
                self._facts.append((atom.kind, self._dim(atom.left), self._dim(atom.right)))
            else:
                assert isinstance(atom, Symbol)
                self._facts.append(("symbol", self._dim(atom.limit), dims.bounds(atom)))
            self.numbers[atom] = len(self.atoms)
            self.atoms.append(atom)
        return self.numbers[atom]
