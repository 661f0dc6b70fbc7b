"""Cuts a model at the values that `inputs` and `outputs` name, and drops what lies outside.

a = Relu(x);  b = Neg(a);  y = Exp(b)    inputs=["a"], outputs=["b"]    =>    b = Neg(a)
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count

import numpy as np

from loopwise.errors import OptionError, suggestion
from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.graph import Dim, DType, Editor, Graph, Port, Symbol, Value, dims
from loopwise.graph.inputs import separate_dimensions
from loopwise.ops import definition
from loopwise.ops.emitter import Emitter
from loopwise.rewrite.expansion import expand_functions
from loopwise.rewrite.folding import fold_constants


def cut(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """The named inputs come first. Of the model's own, those stay that an output still needs."""
    named = _named_values(graph)
    starts = {name: _find(graph, named, name, "inputs") for name in inputs}
    if outputs:
        ports = {port.name: port for port in graph.ports}
        ends = [(_find(graph, named, name, "outputs"), name) for name in outputs]
        graph.set_outputs((value, ports.get(name, Port(name))) for value, name in ends)
    _keep_only(graph, _needed([*graph.outputs, *starts.values()]))
    facts = _inferred(graph, starts.values())
    for slot, (value, port) in enumerate(zip(graph.outputs, graph.ports, strict=True)):
        if port.origin is None and value.dtype is None:
            value.dtype = facts[value].dtype
            if value.dtype is None:
                graph.ports[slot] = Port(port.name, value.origin)

    symbols, given = _Symbols(graph, facts), dict[Value, Value]()
    for name, old in starts.items():
        if old not in given:
            is_own = old in graph.inputs
            given[old] = old if is_own else _as_input(name, old, facts, symbols)
    for old, new in given.items():
        if new is not old:
            Editor(graph).replace(old, new)
            facts[new], old.name = facts[old], ""
    _measure_at_the_cut(graph, list(given.values()), facts)
    _keep_only(graph, _needed([*graph.outputs, *given.values()]))
    graph.inputs = list(dict.fromkeys([*given.values(), *graph.inputs]))


def _named_values(graph: Graph) -> dict[str, Value]:
    touched = [v for node in graph.members for v in (*node.inputs, *node.outputs) if v]
    named = {value.name: value for value in (*graph.spare, *touched, *graph.inputs)}
    named |= {port.name: value for value, port in zip(graph.outputs, graph.ports, strict=True)}
    named.pop("", None)
    return named


def _find(graph: Graph, named: dict[str, Value], name: str, option: str) -> Value:
    if name in named:
        return named[name]
    problem = f'`{option}` names "{name}"'
    for node in graph.members:
        if node.name == name and (results := [v.name for v in node.outputs if v.name]):
            raise OptionError(f'{problem}, which is a node.\n  Name its result, "{results[0]}".')
        if any(name in _named_values(each) for body in node.subgraphs for each in body.walk()):
            raise OptionError(f"{problem}, which lies inside {node}.\n  Cut before or after that.")
    raise OptionError(f"{problem}, which is no value of the model.{suggestion(name, named)}")


def _needed(results: Iterable[Value]) -> set[Value]:
    needed, pending = set[Value](), list(results)
    while pending:
        if (value := pending.pop()) not in needed:
            needed.add(value)
            pending += filter(None, value.producer.inputs if value.producer else ())
    return needed


def _keep_only(graph: Graph, needed: Collection[Value]) -> None:
    for node in list(graph.members):
        if not any(value in needed for value in node.outputs):
            graph.unlink(node)
    graph.inputs = [value for value in graph.inputs if value in needed]
    graph.defaults = {v: weights for v, weights in graph.defaults.items() if v in needed}
    graph.spare = [value for value in graph.spare if value in needed]


def _inferred(graph: Graph, starts: Iterable[Value]) -> dict[Value, Value]:
    """Each value's twin in a copy whose types and shapes have been inferred."""
    values = [value for node in graph.nodes() for value in node.outputs if value.uses]
    values = list(dict.fromkeys([*values, *graph.outputs, *graph.inputs, *starts]))
    # As outputs, the values are followed through the edits that inference takes.
    outputs = list(zip(graph.outputs, graph.ports, strict=True))
    graph.set_outputs((value, Port(value.name)) for value in values)
    copy = graph.clone()
    graph.set_outputs(outputs)
    separate_dimensions(copy)
    for node in copy.members:
        if definition(node) is None:
            for value in node.outputs:
                _believe_declaration(value)
    expand_functions(copy)
    fold_constants(copy, 0, for_file=True)
    return dict(zip(values, copy.outputs, strict=True))


def _believe_declaration(value: Value) -> None:
    """Take the type and rank from the file. Its sizes may be those of one traced run."""
    if value.origin is not None:
        tensor = value.origin.type.tensor_type
        value.dtype = dtype_of(tensor.elem_type)
        if tensor.HasField("shape"):
            value.shape = tuple(Symbol() for _ in tensor.shape.dim)


class _Symbols(dict[Dim, Dim]):
    """The dimension by which a new input declares each inferred size."""

    def __init__(self, graph: Graph, facts: dict[Value, Value]) -> None:
        for value in graph.inputs:
            self.update(zip(facts[value].shape or (), value.shape or (), strict=True))
        self.taken = set(map(str, self.values()))

    def __missing__(self, size: Dim) -> Dim:
        if isinstance(size, int):
            return size
        names = {symbol.name for symbol in dims.symbols(size)}
        stem = names.pop() if len(names) == 1 and "?" not in names else "size"
        name = next(name for n in count(1) if (name := f"{stem}_{n}") not in self.taken)
        self.taken.add(name)
        return self.setdefault(size, Symbol(name))


def _as_input(name: str, old: Value, facts: dict[Value, Value], symbols: _Symbols) -> Value:
    found = facts[old]
    if found.dtype is None:
        _believe_declaration(found)
    new = Value(name, found.dtype, found.shape and tuple(symbols[size] for size in found.shape))
    if new.dtype is None and old.origin is not None and old.origin.type.WhichOneof("value"):
        new.origin = old.origin  # A sequence, a map or an optional.
    elif new.dtype is None:
        new.dtype = next(_types_beside(old, facts), None)
        if new.dtype is None:
            raise OptionError(
                f'`inputs` names "{name}", whose element type is not known: {old.producer} '
                "gives it.\n  Declare it in the model's value_info, or cut at a later value."
            )
    return new


def _types_beside(value: Value, facts: dict[Value, Value]) -> Iterator[DType]:
    """The types of the operands that a reader's schema holds to be of the type of `value`."""
    for node, slot in value.uses:
        if node.schema and node.schema.origin and not node.subgraphs:
            formal = node.schema.origin.schema.inputs
            kinds = [formal[min(at, len(formal) - 1)].type_str for at in range(len(node.inputs))]
            for other, kind in zip(node.inputs, kinds, strict=True):
                dtype = None if other is None else facts.get(other, other).dtype
                if kind == kinds[slot] and dtype is not None:
                    yield dtype


def _measure_at_the_cut(graph: Graph, given: list[Value], facts: dict[Value, Value]) -> None:
    """Compute sizes from the `given` inputs, where another is needed only for its shape."""
    others = set(graph.inputs).difference(given)
    beside = _dependents(graph, others) - _dependents(graph, given)
    emit, sizes = _SizeEmitter(graph, given, facts), dict[Value, Value]()
    seen, pending = set[Value](), graph.outputs
    while pending and given:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value in beside and value.producer and (size := emit.content_of(facts.get(value))):
            sizes[value] = size
        elif value.producer:
            pending += filter(None, value.producer.inputs)
    for value in _dependents(graph, others - seen).intersection(sizes):
        emit.editor.replace(value, sizes[value])


def _dependents(graph: Graph, values: Iterable[Value]) -> set[Value]:
    found = set(values)
    for node in graph.nodes():
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


class _SizeEmitter(Emitter):
    """Spells sizes of the whole model in terms of the shapes of the inputs that remain."""

    def __init__(self, graph: Graph, given: list[Value], facts: dict[Value, Value]) -> None:
        super().__init__(graph)
        self.axes = {
            size: (value, axis)
            for value in given
            for axis, size in enumerate(facts[value].shape or ())
            if not isinstance(size, int)
        }

    def content_of(self, fact: Value | None) -> Value | None:
        if fact is None or (content := fact.content) is None or fact.dtype is None:
            return None
        if fact.weights is not None:
            return Value.constant(fact.weights)
        try:
            vector = self.concat([self._spelled(size) for size in content.ravel().tolist()])
        except LookupError:
            return None
        return self.cast(self("Reshape", vector, np.array(content.shape, np.int64)), fact.dtype)

    def _spelled(self, size: Dim) -> Value:
        """A vector of one element. Raises `LookupError` if the inputs do not tell that size."""
        if isinstance(size, int):
            return self.sizes([size])
        for extent, (value, axis) in self.axes.items():
            assert isinstance(extent, dims.Expr)
            factor = extent.terms.get(next(iter(size.terms)), 0)
            scale = next(iter(size.terms.values()))
            if factor * scale > 0 and isinstance(rest := size * factor - extent * scale, int):
                measured = self("Gather", self("Shape", value), [axis])
                multiple = self.affine(measured, scale, rest)
                return multiple if factor == 1 else self("Div", multiple, [factor])
        if isinstance(size, dims.Binary) and size.kind == "//" and dims.at_most(0, size.left):
            return self("Div", self._spelled(size.left), self._spelled(size.right))
        if isinstance(size, dims.Atom):
            raise LookupError(size)
        return self.polynomial(size, self._spelled)
