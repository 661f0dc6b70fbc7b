"""What an operator can say about itself, and the registry of operators."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from loopwise.graph import Array, Node, TensorType, Value
from loopwise.kernel.tensors import Tensor

Types: TypeAlias = TensorType | list[TensorType]
Arrays: TypeAlias = Array | list[Array] | None
Tensors: TypeAlias = Tensor | Sequence[Tensor]

USE_BOUNDED = "Use an operator that looks a bounded number of frames ahead"


class Invalid(Exception):
    """The node breaks the specification. The message continues "..., because"."""


class Undetermined(Exception):
    """The answer needs a rank, or the elements of an operand, that is not known."""


class AxisLabels(NamedTuple):
    """Which axes an operator passes through unmixed, in the manner of Einsum.

    An operand's axis is unmixed if the first result has its label. Each place on it then gives
    the same place of the result, by the same function. An axis with None or no label is mixed.
    """

    operands: Sequence[Sequence[Hashable]]
    results: Sequence[Sequence[Hashable]]  # The last also stands for any further results.
    action: str = "mixes"  # For a stream's refusal: what the operator does along a mixed axis.
    remedy: str = USE_BOUNDED
    sized_by: int | None = None  # The operand that must change if an unmixed axis changes size.

    def of_operand(self, slot: int) -> Sequence[Hashable]:
        return self.operands[slot] if slot < len(self.operands) else ()

    def of_result(self, index: int) -> Sequence[Hashable]:
        return self.results[min(index, len(self.results) - 1)]

    def axes_with(self, slot: int, label: Hashable) -> list[int]:
        return [axis for axis, own in enumerate(self.of_operand(slot)) if own == label]


class Op:
    """One operator, in all the opsets that loopwise reads. A missing fact means "assume nothing".

    `evaluate` and `lower` take one argument for each operand, None where it is left out.
    """

    pure = True  # The results depend on the operands alone.
    commutative = False
    moves_data = False  # `evaluate` only rearranges elements, so it works on dimensions too.
    static_operands: tuple[int, ...] = ()  # Slots whose elements the compiler must know.

    def infer(self, node: Node) -> Types:
        raise NotImplementedError

    def result_dtypes(self, node: Node) -> Sequence[Any]:
        """The element types alone, for when `infer` is undetermined."""
        return [node.input(0).dtype] * len(node.outputs)

    def axis_labels(self, node: Node) -> AxisLabels | None:
        """Its unmixed axes, along which it streams, leaves loops, and lies on cycles of delays."""
        return None

    def evaluate(self, node: Node, /, *operands: Any, **_: Any) -> Arrays:
        """The results for constant operands, or None to leave them to run time."""
        return None

    def propagate(self, node: Node) -> Arrays:
        """The elements of small results, from operands of which some hold symbolic dimensions."""
        contents = [value and value.content for value in node.operands]
        given = zip(node.operands, contents, strict=True)
        if not self.moves_data or any(value and content is None for value, content in given):
            return None
        if any(value and value.weights is None for value in self.static_values(node)):
            return None
        return self.evaluate(node, *contents)

    def lower(self, node: Node, /, *build_and_operands: Any, **_: Any) -> Tensors:
        raise NotImplementedError

    def static_values(self, node: Node) -> list[Value | None]:
        return [node.optional(slot) for slot in self.static_operands]


OPERATORS: dict[str, Op] = {}
_Class = TypeVar("_Class", bound=type[Op])


def operator(*names: str) -> Callable[[_Class], _Class]:
    """Register a class under the given names, by default under its own."""

    def register(definition: _Class) -> _Class:
        OPERATORS.update(dict.fromkeys(names or (definition.__name__,), definition()))
        return definition

    return register


def definition(node: Node) -> Op | None:
    """None for an operator that loopwise does not know. Such a node is opaque."""
    return OPERATORS.get(node.op_type) if node.schema else None
