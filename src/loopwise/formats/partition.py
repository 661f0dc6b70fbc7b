"""Cuts a model into stages that compile and stages that only `onnx.reference` can run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import onnx
import onnx.inliner
from onnx import helper, numpy_helper, shape_inference

from loopwise.errors import ModelError, UnsupportedError
from loopwise.formats.reference import Reference
from loopwise.graph.types import DTYPE_OF_CODE

TYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_dtype", "stash_type", "softmax_precision"})
_CONVERSIONS = ("Cast", "DequantizeLinear", "DequantizePacked")
_MOST_NAMED = 6
_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True)
class Stage:
    model: onnx.ModelProto
    is_native: bool

    def __str__(self) -> str:
        """Its operators, each with the first node that uses it."""
        firsts: dict[str, str] = {}
        for node in self.model.graph.node:
            label = f'"{node.name}"' if node.name else f'(giving "{max(node.output[:1])}")'
            firsts.setdefault(node.op_type, f"{node.op_type} {label}")
        names = [label for kind, label in firsts.items() if kind != "Constant" or len(firsts) == 1]
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return ", ".join(names[:_MOST_NAMED]) + more


def partition(model: onnx.ModelProto, compiles: Callable[[onnx.NodeProto], bool]) -> list[Stage]:
    """`compiles` says whether an operator does so on ordinary tensors. `model` is used up."""
    cutter = _Cutter(_typed(model), compiles)
    cutter.evaluate_constants()
    return cutter.stages()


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
    """Its inputs, and what its subgraphs take from outside."""
    names = list(node.input)
    for body in _bodies(node):
        own = {info.name for info in body.input} | {tensor.name for tensor in _stored(body)}
        own.update(name for inner in body.node for name in inner.output)
        read = [*(n for inner in body.node for n in _reads(inner)), *(o.name for o in body.output)]
        names += [name for name in read if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def _declarations(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    types = {t.name: helper.make_tensor_type_proto(t.data_type, None) for t in _stored(graph)}
    infos = (*graph.output, *graph.value_info, *graph.input)
    return types | {info.name: info.type for info in infos if info.type.WhichOneof("value")}


def _is_ordinary(kind: onnx.TypeProto | None) -> bool:
    return kind is not None and kind.tensor_type.elem_type in DTYPE_OF_CODE


class _Cutter:
    def __init__(self, model: onnx.ModelProto, compiles: Callable[[onnx.NodeProto], bool]) -> None:
        graph = model.graph
        self.model, self.compiles, self.types = model, compiles, _declarations(graph)
        self.inputs = {info.name: info for info in graph.input}
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.sparse = {each.values.name: each for each in graph.sparse_initializer}
        self.outputs = [info.name for info in graph.output]
        # Each stage gets its own copy of the constants that it reads.
        self.literals = {
            node.output[0]: node
            for node in graph.node
            if node.op_type == "Constant" and not node.domain and node.output[0] not in self.outputs
        }
        self.nodes = [node for node in graph.node if self.literals.keys().isdisjoint(node.output)]

    def is_native(self, node: onnx.NodeProto) -> bool:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if {"broadcast", "axis"} <= attributes.keys():
            raise UnsupportedError(
                f'{node.op_type} (giving "{node.output[0]}") broadcasts along an axis, as opsets '
                "below 7 did, and cannot be converted.\n  Export the model with a newer opset."
            )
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

    def evaluate_constants(self) -> None:
        """Weights of a rare type are converted once, here, and not in every run."""
        fixed = {*self.weights, *self.literals}.difference(self.inputs)
        chosen, rest = [], []
        for node in self.nodes:
            is_conversion = node.op_type in _CONVERSIONS and not node.domain
            is_fixed = is_conversion and fixed.issuperset(_reads(node))
            if is_fixed and not self.is_native(node) and node.output[0] not in self.outputs:
                chosen.append(node)
                fixed.update(node.output)
            else:
                rest.append(node)
        if chosen:
            stage = Stage(self._model(chosen, [node.output[0] for node in chosen]), False)
            for name, array in Reference(stage.model, str(stage)).run({}).items():
                self.weights[name] = numpy_helper.from_array(array, name)
            self.nodes = rest

    def stages(self) -> list[Stage]:
        """Each node goes as early as it can. Even levels are native."""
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
            Stage(self._model(members[level], names), level % 2 == 0)
            for level, names in sorted(results.items())
            if names
        ]

    def _model(self, nodes: list[onnx.NodeProto], results: list[str]) -> onnx.ModelProto:
        made = {name for node in nodes for name in node.output}
        wanted = dict.fromkeys([*(name for node in nodes for name in _reads(node)), *results])
        read = [name for name in wanted if name not in made]
        constants = {*self.weights, *self.sparse, *self.literals}.difference(self.inputs)
        graph = helper.make_graph(
            [*_among(self.literals, read), *nodes],
            self.model.graph.name,
            [self.inputs.get(n) or self._declared(n) for n in read if n not in constants],
            [self._declared(name) for name in results],
            _among(self.weights, read),
            sparse_initializer=_among(self.sparse, read),
        )
        opsets, version = self.model.opset_import, self.model.ir_version
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)

    def _declared(self, name: str) -> onnx.ValueInfoProto:
        """Only the rank is trusted: the sizes are those that a run brings."""
        info = onnx.ValueInfoProto(name=name, type=self.types.get(name))
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
        return info


def _among(items: dict[str, _Item], names: Iterable[str]) -> list[_Item]:
    return [items[name] for name in names if name in items]
