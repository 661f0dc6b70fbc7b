"""The one way to build nodes: operands become constants, and each opset gets its own spelling.

emit("Add", emit.unsqueeze(x, 0), 1)    =>    Add(Unsqueeze(x, [0]), 1)
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from loopwise.graph import Array, Dim, DType, Editor, Graph, Node, Symbol, Value, dims
from loopwise.graph.types import CODE_OF_DTYPE, INT64
from loopwise.ops.inference import evaluate_node, infer_node
from loopwise.ops.operands import rank_of, shape_of

Operand: TypeAlias = Value | Array | float | Sequence[int] | None  # None: it is left out.

END = np.iinfo(np.int64).max
_FOLDING_GROWTH = 1024  # In elements.
# From which opset each operator takes its list of axes as an operand.
_AXES_AS_OPERAND = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}


def integers(numbers: Iterable[int] | int) -> Value:
    return Value.constant(np.array(numbers, INT64))


def elements(value: Value) -> float:
    """How many elements a value has, taking unknown sizes to be 1."""
    if value.shape is None:
        return math.inf
    return math.prod(size for size in value.shape if isinstance(size, int))


class Emitter:
    """Adds nodes to a graph. Where no node is needed, a method gives its operand or a constant.

    A pass that names, checks or places its nodes in its own way overrides `insert`.
    """

    def __init__(self, graph: Graph, measurable: Iterable[Value | None] = ()) -> None:
        self.graph = graph
        self.context = graph.context
        self.editor = Editor(graph)
        self.added: list[Node] = []
        self._extents: dict[Dim, tuple[Value, int]] = {}
        self._rounded: dict[Dim, Value] = {}
        self.measure(measurable)

    def insert(self, node: Node) -> list[Value]:
        """Infer `node`, and put it right behind its operands unless it folds to small constants."""
        infer_node(node)
        given = [value for value in node.inputs if value]
        if all(value.weights for value in given) and not node.subgraphs:
            growth = sum(map(elements, node.outputs)) - sum(map(elements, given))
            if arrays := growth <= _FOLDING_GROWTH and evaluate_node(node):
                return [self.constant(array) for array in arrays]
        self.added.append(self.editor.insert(node))
        return list(node.outputs)

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        return Value.constant(np.asarray(data, dtype))

    def values(self, operands: Iterable[Operand]) -> list[Value | None]:
        return [x if x is None or isinstance(x, Value) else self.literal(x) for x in operands]

    def literal(self, data: Any) -> Value:
        """The constant for an operand that is no value. Python's numbers are sizes or indexes."""
        return self.constant(data, None if isinstance(data, np.ndarray) else INT64)

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        return self.add(op_type, operands, attributes)[0]

    def add(
        self,
        op_type: str,
        operands: Iterable[Operand],
        attributes: Mapping[str, Any],
        outputs: int = 1,
        name: str = "",
        captured: int = 0,
        domain: str = "",
    ) -> list[Value]:
        """The results of a new node. An attribute that is None is left out."""
        inputs, results = self.values(operands), [Value() for _ in range(outputs)]
        given = {key: item for key, item in attributes.items() if item is not None}
        return self.insert(
            Node(self.graph, op_type, inputs, results, given, name, domain, captured)
        )

    def like(self, node: Node, operands: Iterable[Operand], **changes: Any) -> list[Value]:
        """The operator of `node` on other operands."""
        attributes = {**node.attributes, **changes}
        return self.add(node.op_type, operands, attributes, len(node.outputs), node.name)

    def inline(self, body: Graph, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of `body`, given its inputs and then its captures."""
        nodes, outputs = self.editor.inline(body, arguments)
        for node in nodes:
            infer_node(node)
        self.added += nodes
        return outputs

    def sweep(self) -> None:
        """Remove the added nodes that nothing came to read."""
        for node in reversed(self.added):
            if node in self.graph.members and not any(value.uses for value in node.outputs):
                self.editor.remove(node)

    def with_axes(self, op_type: str, x: Value, axes: Sequence[int], **attributes: Any) -> Value:
        if self.context.opset >= _AXES_AS_OPERAND.get(op_type, 18):
            return self(op_type, x, axes, **attributes)
        return self(op_type, x, axes=tuple(axes), **attributes)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.with_axes("Unsqueeze", x, axes) if axes else x

    def squeeze(self, x: Value, *axes: int) -> Value:
        return self.with_axes("Squeeze", x, axes) if axes else x

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        return x if list(perm) == sorted(perm) else self("Transpose", x, perm=tuple(perm))

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        if source == target:
            return x
        perm = list(range(rank_of(x)))
        perm.insert(target % rank_of(x), perm.pop(source))
        return self.transpose(x, perm)

    def cast(self, x: Value, dtype: DType | None) -> Value:
        assert dtype is not None
        return x if x.dtype == dtype else self("Cast", x, to=CODE_OF_DTYPE[dtype])

    def concat(self, parts: Sequence[Value], axis: int = 0) -> Value:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=axis)

    def cut(self, x: Value, start: Dim, end: Dim, axis: int = 0, step: int = 1) -> Value:
        if x.shape is not None and (start, step) == (0, 1) and end in (END, x.shape[axis]):
            return x
        return self("Slice", x, self.sizes([start]), self.sizes([end]), [axis], [step])

    def flip(self, x: Value) -> Value:
        return self.cut(x, -1, -END, step=-1)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """As in ONNX, 0 keeps a size and -1 takes what is left."""
        return x if dims.static(x.shape) == tuple(shape) else self("Reshape", x, self.sizes(shape))

    def repeat(self, frame: Value, count: Dim) -> Value:
        """A sequence with the same frame at every step."""
        return self("Expand", frame, self.sizes((count, *[1] * rank_of(frame))))

    def affine(self, x: Value, scale: int = 1, offset: int = 0) -> Value:
        scaled = x if scale == 1 else self("Mul", x, scale)
        return self("Add", scaled, offset) if offset else scaled

    def polynomial(self, dim: dims.Expr, value_of: Callable[[Dim], Value]) -> Value:
        """The value of `dim`, given those of its atoms."""
        terms = [
            self.affine(reduce(partial(self, "Mul"), [*map(value_of, atoms)]), factor)
            for atoms, factor in dim.terms.items()
        ]
        return self.affine(reduce(partial(self, "Add"), terms), offset=dim.constant)

    def formula(self, dim: Dim, values: Mapping[Symbol, Value]) -> Value:
        """The value of `dim`, given those of its symbols."""
        if isinstance(dim, int):
            return self.constant(dim, INT64)
        if isinstance(dim, Symbol):
            return values[dim]
        if not isinstance(dim, dims.Binary):
            return self.polynomial(dim, partial(self.formula, values=values))
        left, right = self.formula(dim.left, values), self.formula(dim.right, values)
        if dim.kind != "//":
            return (self.smaller if dim.kind == "min" else self.larger)(left, right)
        if not isinstance(dim.right, int):  # It may be 0 where the result has no meaning.
            right = self("Where", self("Equal", right, 0), 1, right)
        if not dims.at_most(0, dim.left):  # Div rounds towards zero.
            left = self("Sub", left, self("Mod", left, right))
        return self("Div", left, right)

    def larger(self, left: Operand, right: Operand) -> Value:
        return self("Max", left, right)

    def smaller(self, left: Operand, right: Operand) -> Value:
        return self("Min", left, right)

    def measure(self, values: Iterable[Value | None]) -> None:
        """Let `sizes` take dimensions from the shapes of these values."""
        for value in filter(None, values):
            for axis, size in enumerate(value.shape or ()):
                self._extents.setdefault(size, (value, axis))

    def can_spell(self, shape: Iterable[Dim]) -> bool:
        return all(
            size in self._extents or all(map(self._can_spell_atom, dims.atoms(size)))
            for size in shape
        )

    def _can_spell_atom(self, atom: dims.Atom) -> bool:
        if isinstance(atom, dims.Binary) and atom.kind == "//" and atom not in self._extents:
            # Div truncates, which is the floor only where nothing is negative.
            return dims.at_most(0, atom.left) and self.can_spell([atom.left, atom.right])
        return atom in self._extents

    def sizes(self, shape: Sequence[Dim]) -> Value:
        """Dimensions that `can_spell` accepts, as a vector."""
        if dims.static(shape) is not None:
            return self.constant(shape, INT64)
        return self.concat([self._size(size) for size in shape])

    def whole_blocks(self, sequence: Value, size: int) -> Dim:
        """How many blocks of `size` frames fit in `sequence`.

        `sizes` can then spell that and its product with `size`, even where the length is a sum
        such as `T + 5` and nothing at hand has the size `T`.
        """
        count = shape_of(sequence)[0] // size
        if not isinstance(count, int):
            length = self("Gather", self("Shape", sequence), [0])
            self._rounded[count] = quotient = self("Div", length, [size])
            self._rounded[count * size] = self("Mul", quotient, [size])
        return count

    def _size(self, size: Dim) -> Value:
        if isinstance(size, int):
            return self.sizes([size])
        if size in self._rounded:
            return self._rounded[size]
        if size in self._extents:
            value, axis = self._extents[size]
            return self("Gather", self("Shape", value), [axis])
        if isinstance(size, dims.Binary):
            return self("Div", self._size(size.left), self._size(size.right))
        return self.polynomial(size, self._size)
