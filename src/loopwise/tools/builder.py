"""Builds a graph from Python expressions, with forward references for recurrences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

from loopwise.errors import ModelError, quoted, suggestion
from loopwise.frontends.onnx.schemas import find_schema
from loopwise.graph import Context, DType, Graph, Node, Port, Shape, Symbol, Value, Weights
from loopwise.graph.types import CODE_OF_DTYPE, FLOAT32
from loopwise.ops import OPERATORS, infer_node
from loopwise.ops.delay import make_delay
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.emitter import Emitter
from loopwise.recurrence import order_loops, resolve_delays
from loopwise.rewrite.dead_code import remove_dead_code

_OPSET = 18
Operand: TypeAlias = "Expression | ArrayLike"


def _binary(op_type: str, *, reflected: bool = False) -> Any:
    def method(self: Expression, other: Operand) -> Expression:
        return self.builder.op(op_type, *((other, self) if reflected else (self, other)))

    return method


class Expression:
    """A tensor of a graph that is being built. Python's arithmetic and `@` work on it."""

    __array_ufunc__ = None  # So that `array @ term` comes here too.

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value = value

    @property
    def shape(self) -> Shape | None:
        return self.value.shape

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", reflected=True)

    def __neg__(self) -> Expression:
        return self.builder.op("Neg", self)

    def __repr__(self) -> str:
        return repr(self.value)


class Builder:
    """Builds a `Graph` of the operators of opset 18. Sequences have time on axis 0.

    b = lw.Builder()
    x, h = b.input("x", ["T", 40]), b.forward("h", ["T", 64])
    b.define(h, b.op("Tanh", x @ W + b.past(h) @ U))
    graph = b.build(y=h)
    """

    def __init__(self, name: str = "graph") -> None:
        self._graph = Graph(Context({"": _OPSET}, find_schema), name)
        self._emit = _CheckingEmitter(self._graph)
        self._symbols: dict[str, Symbol] = {}
        self._undefined: dict[Value, None] = {}

    def input(
        self, name: str, shape: Sequence[int | str], dtype: DTypeLike = FLOAT32
    ) -> Expression:
        """An input. A text in `shape` names a size that each run may choose."""
        if any(value.name == name for value in self._graph.inputs):
            raise ModelError(f'There is already an input "{name}".')
        self._graph.inputs.append(self._declare(name, shape, dtype))
        return Expression(self, self._graph.inputs[-1])

    def forward(
        self, name: str, shape: Sequence[int | str], dtype: DTypeLike = FLOAT32
    ) -> Expression:
        """A value that can be read now and defined later."""
        value = self._declare(name, shape, dtype)
        self._undefined[value] = None
        return Expression(self, value)

    def define(self, reference: Expression, term: Expression) -> None:
        """Say what a forward reference stands for."""
        declared, value = self._value(reference), self._value(term)
        if declared not in self._undefined:
            raise ModelError(f"Cannot define {declared}: it is no open forward reference.")
        if declared.type != value.type:
            raise ModelError(
                f"Cannot define {declared} as {value}: the types differ.\n  "
                "Declare the reference with the type and shape of its definition."
            )
        del self._undefined[declared]
        self._graph.append(Node(self._graph, "Identity", [value], [declared], {}, declared.name))

    def past(self, x: Expression, steps: int = 1, initial: Operand | None = None) -> Expression:
        """`x[t - steps]`. Before the start that is `initial`, or zero."""
        return self._delay(x, steps, initial, "past")

    def future(self, x: Expression, steps: int = 1, initial: Operand | None = None) -> Expression:
        """`x[t + steps]`. Beyond the end that is `initial`, or zero."""
        return self._delay(x, steps, initial, "future")

    def op(
        self, op_type: str, *operands: Operand | None, name: str = "", **attributes: Any
    ) -> Expression:
        """Apply an ONNX operator. Arrays and numbers become constants."""
        return self.ops(op_type, *operands, outputs=1, name=name, **attributes)[0]

    def ops(
        self, op_type: str, *operands: Operand | None, outputs: int, name: str = "", **given: Any
    ) -> list[Expression]:
        """Apply an operator that has several results."""
        schema = find_schema(op_type, _OPSET)
        if schema is None:
            raise ModelError(f'There is no operator "{op_type}".{suggestion(op_type, OPERATORS)}')
        name = name or f"{op_type.lower()}_{len(self._graph.members)}"
        attributes = {key: _attribute(item) for key, item in given.items()}
        for key, item in attributes.items():
            if item is None:
                raise ModelError(f'{op_type} "{name}" is malformed: its "{key}" is None.')
            if type(item) is int and isinstance(schema.defaults.get(key), float):
                attributes[key] = float(item)
        inputs = self._values(op_type, operands)
        return [
            Expression(self, y) for y in self._emit.add(op_type, inputs, attributes, outputs, name)
        ]

    def build(self, **outputs: Expression) -> Graph:
        """The finished graph, with its loops as Scans. The builder can go on being used."""
        if self._undefined:
            raise ModelError(
                f"Forward references are not defined: {quoted(v.name for v in self._undefined)}."
                "\n  Call `define` on each."
            )
        if not outputs:
            raise ModelError("The graph has no outputs.\n  Name them, as in `build(y=h)`.")
        graph = self._graph
        for name, term in outputs.items():
            if any(v.name == name and v is not self._value(term) for v in graph.inputs):
                raise ModelError(f'The output "{name}" has the name of an input.')
        values = [self._value(term) for term in outputs.values()]
        order_loops(graph)
        graph.set_outputs(zip(values, map(Port, outputs), strict=True))
        result = graph.clone()
        graph.clear_outputs()
        resolve_delays(result)
        remove_dead_code(result)
        return result

    def _declare(self, name: str, shape: Sequence[int | str], dtype: DTypeLike) -> Value:
        for size in shape:
            if not isinstance(size, str) and (not isinstance(size, int | np.integer) or size < 0):
                raise ModelError(f'"{name}" cannot have a size of {size!r}: use numbers or names.')
        if np.dtype(dtype) not in CODE_OF_DTYPE:
            raise ModelError(f'"{name}" cannot be of type {np.dtype(dtype)}: use a number type.')
        sizes = (
            self._symbols.setdefault(size, Symbol(size)) if isinstance(size, str) else int(size)
            for size in shape
        )
        return Value(name, np.dtype(dtype), tuple(sizes))

    def _value(self, operand: Operand, dtype: DType | None = None) -> Value:
        if isinstance(operand, Expression):
            if operand.builder is not self:
                raise ModelError(f"{operand} belongs to another builder.")
            return operand.value
        array = np.array(operand)
        if array.dtype not in CODE_OF_DTYPE:
            raise ModelError(f"Cannot make a constant of {operand!r}: it does not hold numbers.")
        is_lossless = dtype is not None and (dtype.kind == "f" or array.dtype.kind != "f")
        return Value.constant(array.astype(dtype) if is_lossless else array)

    def _values(self, op_type: str, operands: Sequence[Operand | None]) -> list[Value | None]:
        """Constants take the type of the terms beside them, except for indexes and sizes."""
        dtypes = [each.value.dtype for each in operands if isinstance(each, Expression)]
        real = next((dtype for dtype in dtypes if dtype and dtype.kind == "f"), None)
        is_arithmetic = isinstance(OPERATORS.get(op_type), Elementwise) or op_type == "MatMul"
        values: list[Value | None] = []
        for operand in operands:
            kind = "" if isinstance(operand, Expression | None) else np.asarray(operand).dtype.kind
            dtype = (real or FLOAT32) if kind == "f" else None
            if kind in ("i", "u") and is_arithmetic and dtypes and op_type != "Where":
                dtype = dtypes[0]
            elif kind in ("i", "u") and is_arithmetic:
                dtype = real
            values.append(None if operand is None else self._value(operand, dtype))
        return values

    def _delay(
        self, x: Expression, steps: int, initial: Operand | None, direction: str
    ) -> Expression:
        value = self._value(x)
        first = None if initial is None else self._value(initial, value.dtype)
        name = f"{direction}_{value.name or len(self._graph.members)}"
        steps = int(steps) if isinstance(steps, np.integer) else steps
        delay = make_delay(self._graph, value, first, steps, direction, name)
        return Expression(self, self._emit.insert(delay)[0])


class _CheckingEmitter(Emitter):
    """Appends each node as the user wrote it, once it is known to be well formed."""

    def insert(self, node: Node) -> list[Value]:
        if not node.is_delay:
            _check_form(node)
        infer_node(node)
        self.graph.append(node)
        return list(node.outputs)


def _attribute(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return Weights.of(item.copy())
    if isinstance(item, list | tuple):
        return tuple(map(_attribute, item))
    if isinstance(item, np.generic):
        return item.item()
    return int(item) if isinstance(item, bool) else item


def _check_form(node: Node) -> None:
    """Hold a node to the rules that one read from a file must meet."""
    assert node.schema is not None
    names = ["x" if value else "" for value in node.inputs]
    proto = helper.make_node(node.op_type, names, ["y"] * len(node.outputs))
    try:
        for key, item in node.attributes.items():
            plain = helper.make_tensor("", 1, [0], []) if isinstance(item, Weights) else item
            proto.attribute.append(helper.make_attribute(key, plain))
    except (TypeError, ValueError) as error:
        raise ModelError(f"{node} is malformed: {error}.") from error
    if objection := node.schema.origin.objection(proto, names):
        raise ModelError(f"{node} is malformed: {objection}.")
