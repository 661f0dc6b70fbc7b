"""Cuts a model into sections that compile and sections that run node by node in Python.

A native section compiles to one stage or more. Each of the others is one reference stage.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import onnx
import onnx.inliner
from onnx import helper, numpy_helper, shape_inference

from loopwise.errors import ModelError
from loopwise.frontends.onnx.reader import read_opsets
from loopwise.frontends.onnx.reference import Reference
from loopwise.frontends.onnx.schemas import standard_domain
from loopwise.frontends.onnx.tensors import dtype_of, read_sparse_weights, read_weights
from loopwise.graph import Array, DType
from loopwise.graph.types import DTYPE_OF_CODE

TYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_dtype", "stash_type", "softmax_precision"})
_CONVERSIONS = ("Cast", "DequantizeLinear", "DequantizePacked")
_MOST_NAMED = 6
_Item = TypeVar("_Item")
# Whether an operator has native code for ordinary tensors.
Compiles: TypeAlias = Callable[[onnx.NodeProto], bool]


def label_of(node: onnx.NodeProto) -> str:
    name = f'"{node.name}"' if node.name else f'(giving "{max(node.output[:1], default="")}")'
    return f"{node.op_type} {name}"


@dataclass(frozen=True, slots=True)
class Section:
    model: onnx.ModelProto
    is_native: bool
    compiles: Compiles = field(repr=False)

    def __str__(self) -> str:
        """The section's operators, each with the first node that uses it."""
        firsts: dict[str, str] = {}
        for node in self.model.graph.node:
            firsts.setdefault(node.op_type, label_of(node))
        names = [label for kind, label in firsts.items() if kind != "Constant" or len(firsts) == 1]
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return ", ".join(names[:_MOST_NAMED]) + more

    @property
    def has_bodies(self) -> bool:
        return any(True for node in self.model.graph.node for _ in _bodies(node))

    def singles(self) -> list["Single"]:
        cutter = _Cutter(self.model, self.compiles)
        return [Single(cutter, node) for node in cutter.nodes]

    def constant_results(self) -> dict[str, Array]:
        """The outputs that are stored, and that no node gives."""
        cutter = _Cutter(self.model, self.compiles)
        return cutter.arrays(cutter.outputs)


class Single:
    """One node of a section, with the constants that it reads."""

    def __init__(self, cutter: "_Cutter", node: onnx.NodeProto) -> None:
        self.node, self.compiles = node, cutter.compiles(node)
        self.opset = read_opsets(cutter.model.opset_import).get(standard_domain(node.domain), 1)
        self._cutter, self._results = cutter, [name for name in node.output if name]

    @cached_property
    def model(self) -> onnx.ModelProto:
        return self._cutter.model_of([self.node], self._results)

    def constants(self) -> dict[str, Any]:
        return self._cutter.arrays(self.node.input)

    def result_dtypes(self) -> list[DType | None]:
        kinds = (self._cutter.types.get(name) for name in self.node.output)
        return [dtype_of(kind.tensor_type.elem_type) if kind else None for kind in kinds]

    def taking(self, inputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """The node's model with other types for some operands, and none for its results."""
        outputs = [onnx.ValueInfoProto(name=name) for name in self._results]
        return self._cutter.closed(helper.make_graph([self.node], "node", inputs, outputs))

    def closed(self, body: onnx.GraphProto) -> onnx.ModelProto:
        """A body as a model. What it reads from outside follows its own inputs."""
        model = self._cutter.closed(body)
        for info in (*model.graph.input[: len(body.input)], *model.graph.output):
            _forget_shape(info.type)
        return model


def partition(model: onnx.ModelProto, compiles: Compiles) -> list[Section]:
    """The sections in order. `model` is used up."""
    cutter = _Cutter(_typed(model), compiles)
    cutter.evaluate_constants()
    return cutter.sections()


def _typed(model: onnx.ModelProto) -> onnx.ModelProto:
    del model.graph.value_info[:]
    try:
        inlined = onnx.inliner.inline_local_functions(model) if model.functions else model
        return shape_inference.infer_shapes(inlined)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(
            f"Cannot work out the model's types: {error}\n  Check it with onnx.checker."
        ) from error


def _bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _stored(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from (sparse.values for sparse in graph.sparse_initializer)


def _reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads: its inputs, and what its subgraphs take from outside."""
    names = [*node.input, *(name for body in _bodies(node) for name in _free_names(body))]
    return [name for name in dict.fromkeys(names) if name]


def _free_names(graph: onnx.GraphProto) -> list[str]:
    own = {info.name for info in graph.input} | {tensor.name for tensor in _stored(graph)}
    own.update(name for node in graph.node for name in node.output)
    read = [*(n for node in graph.node for n in _reads(node)), *(o.name for o in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def _declarations(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    types = {t.name: helper.make_tensor_type_proto(t.data_type, None) for t in _stored(graph)}
    infos = (*graph.output, *graph.value_info, *graph.input)
    return types | {info.name: info.type for info in infos if info.type.WhichOneof("value")}


def _is_ordinary(kind: onnx.TypeProto | None) -> bool:
    return kind is not None and kind.tensor_type.elem_type in DTYPE_OF_CODE


class _Cutter:
    def __init__(self, model: onnx.ModelProto, compiles: Compiles) -> None:
        graph = model.graph
        self.model, self.compiles, self.types = model, compiles, _declarations(graph)
        self.inputs = {info.name: info for info in graph.input}
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.sparse = {each.values.name: each for each in graph.sparse_initializer}
        self.outputs = [info.name for info in graph.output]
        # Each section gets its own copy of the constants that it reads.
        self.literals = {
            node.output[0]: node
            for node in graph.node
            if node.op_type == "Constant" and not node.domain and node.output[0] not in self.outputs
        }
        self.nodes = [node for node in graph.node if self.literals.keys().isdisjoint(node.output)]

    def is_native(self, node: onnx.NodeProto) -> bool:
        is_typed = all(_is_ordinary(self.types.get(n)) for n in (*_reads(node), *node.output) if n)
        return self._holds_nothing_else(node) and is_typed

    def _holds_nothing_else(self, node: onnx.NodeProto) -> bool:
        codes = [each.i for each in node.attribute if each.name in TYPE_ATTRIBUTES and each.i]
        return (
            self.compiles(node)
            and all(code in DTYPE_OF_CODE for code in codes)
            and all(
                all(map(_is_ordinary, _declarations(body).values()))
                and all(map(self._holds_nothing_else, body.node))
                for body in _bodies(node)
            )
        )

    def _is_text(self, name: str) -> bool:
        kind = self.types.get(name)
        return kind is not None and kind.tensor_type.elem_type == onnx.TensorProto.STRING

    def evaluate_constants(self) -> None:
        """Weights of a rare type are converted once, here, and not in every run."""
        fixed = {*self.weights, *self.literals}.difference(self.inputs)
        chosen, rest = [], []
        for node in self.nodes:
            is_conversion = node.op_type in _CONVERSIONS and not node.domain
            is_fixed = is_conversion and fixed.issuperset(_reads(node))
            is_fixed = is_fixed and not any(map(self._is_text, (*node.input, *node.output)))
            if is_fixed and not self.is_native(node) and node.output[0] not in self.outputs:
                chosen.append(node)
                fixed.update(node.output)
            else:
                rest.append(node)
        if chosen:
            model = self.model_of(chosen, [node.output[0] for node in chosen])
            label = ", ".join(map(label_of, chosen[:_MOST_NAMED]))
            for name, array in Reference(model, label).run({}).items():
                self.weights[name] = numpy_helper.from_array(array, name)
            self.nodes = rest

    def sections(self) -> list[Section]:
        """The sections, with each node as early as it can be. Even levels are native."""
        levels: dict[str, int] = {}
        members: defaultdict[int, list[onnx.NodeProto]] = defaultdict(list)
        handed_on = set(self.outputs)
        for node in self.nodes:
            sources = {name: levels[name] for name in _reads(node) if name in levels}
            level = max(sources.values(), default=0)
            level += (level % 2 == 0) != self.is_native(node)
            handed_on.update(name for name, source in sources.items() if source < level)
            levels.update((name, level) for name in node.output if name)
            members[level].append(node)
        results = {
            level: [name for node in nodes for name in node.output if name in handed_on]
            for level, nodes in members.items()
        }
        for name in dict.fromkeys(self.outputs):
            if name not in levels:  # An input or a constant, given as it is.
                results.setdefault(int(not _is_ordinary(self.types.get(name))), []).append(name)
        return [
            Section(self.model_of(members[level], names), level % 2 == 0, self.compiles)
            for level, names in sorted(results.items())
            if names
        ]

    def arrays(self, names: Iterable[str]) -> dict[str, Array]:
        """The arrays of those `names` that are constants or have defaults."""
        names = list(dict.fromkeys(names))
        found = {t.name: read_weights(t, None).array for t in _among(self.weights, names)}
        for sparse in _among(self.sparse, names):
            found[sparse.values.name] = read_sparse_weights(sparse, None).array
        if literals := [name for name in names if name in self.literals]:
            found |= Reference(self.model_of([], literals), "a Constant").run({})
        return found

    def model_of(self, nodes: list[onnx.NodeProto], results: list[str]) -> onnx.ModelProto:
        outputs = [self._declared(name) for name in results]
        made = [name for node in nodes for name in node.output if name in self.types]
        inner = [self._declared(name) for name in sorted(set(made).difference(results))]
        graph = helper.make_graph(nodes, self.model.graph.name, [], outputs, value_info=inner)
        return self.closed(graph)

    def closed(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        """A model of `graph`, to which is added what it reads of this one."""
        read, opsets = _free_names(graph), self.model.opset_import
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self.model.ir_version)
        whole = model.graph
        whole.ClearField("node")
        whole.node.extend([*_among(self.literals, read), *graph.node])
        whole.initializer.extend(_among(self.weights, read))
        whole.sparse_initializer.extend(_among(self.sparse, read))
        for name in read:
            if name in self.inputs:
                whole.input.append(self.inputs[name])
            elif name not in self.weights and name not in self.sparse and name not in self.literals:
                whole.input.append(self._declared(name))
        return model

    def _declared(self, name: str) -> onnx.ValueInfoProto:
        info = onnx.ValueInfoProto(name=name, type=self.types.get(name))
        _forget_shape(info.type)
        return info


def _forget_shape(kind: onnx.TypeProto) -> None:
    """Declarations are hints, and ONNX infers the wrong rank for `unbind`. Runs bring shapes."""
    if kind.HasField("tensor_type"):
        kind.tensor_type.ClearField("shape")
    elif (container := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        _forget_shape(getattr(kind, container).elem_type)


def _among(items: dict[str, _Item], names: Iterable[str]) -> list[_Item]:
    return [items[name] for name in names if name in items]
