"""Describes a model in ONNX Runtime's terms."""

import math
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress

import onnx
from onnx import helper, shape_inference

from loopwise.compat.session_types import ModelMetadata, NodeArg
from loopwise.errors import LoopwiseError
from loopwise.frontends.onnx.tensors import describe_weights, write_weights
from loopwise.frontends.onnx.writer import write_model
from loopwise.graph import Graph, Symbol, Weights
from loopwise.options import Shapes
from loopwise.rewrite.specialize import fix_shapes
from loopwise.tools.optimize import optimize

# Shape inference reads the values of small constants only, so larger ones are not copied for it.
_MOST_ELEMENTS_READ = 1024
_NO_VERSION = 2**63 - 1


class ModelInfo:
    """Answers a session's questions, from a copy of the model without its large weights."""

    def __init__(self, graph: Graph, shapes: Shapes) -> None:
        fix_shapes(graph, shapes)
        model = write_model(graph, _store_if_small)
        declared = (*model.graph.input, *model.graph.output, *model.graph.value_info)
        dims = [dim for info in declared for dim in _dims(info.type)]
        for dim in dims:
            if dim.dim_value < 0:
                dim.ClearField("value")
        self._dim_names = {dim.dim_param for dim in dims} - {""}
        self._model = model
        self._optional = {value.name for value in graph.defaults}

    def inputs(self, *, optional: bool) -> list[NodeArg]:
        chosen = (i for i in self._model.graph.input if (i.name in self._optional) == optional)
        return [_node_arg(info, self._dim_names) for info in chosen]

    def outputs(self) -> list[NodeArg]:
        """ONNX Runtime narrows the declared shapes by inference, before and after optimizing."""
        given = {dim.dim_param for info in self._model.graph.input for dim in _dims(info.type)}
        given.discard("")
        model = self._model
        # The declarations stand if the outline defeats either step.
        with suppress(LoopwiseError, shape_inference.InferenceError, onnx.checker.ValidationError):
            model = shape_inference.infer_shapes(model)
            dims = [dim for info in model.graph.output for dim in _dims(info.type)]
            if not all(dim.HasField("dim_value") or dim.dim_param in given for dim in dims):
                _feed_large_weights(model.graph)
                _forget_other_names(model.graph, self._dim_names)
                model = shape_inference.infer_shapes(optimize(model))
        return [_node_arg(info, self._dim_names) for info in model.graph.output]

    def metadata(self) -> ModelMetadata:
        model = self._model
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else _NO_VERSION,
            {entry.key: entry.value for entry in model.metadata_props},
        )


def overridden_shapes(graph: Graph, sizes: Mapping[str, int]) -> Shapes:
    """The `shapes` option that gives named dimensions these sizes."""
    return {
        value.name: [sizes.get(d.name) if isinstance(d, Symbol) else None for d in value.shape]
        for value in graph.inputs
        if value.shape
    }


def _store_if_small(weights: Weights, proto: onnx.TensorProto) -> None:
    (describe_weights if _is_large(weights.shape) else write_weights)(weights, proto)


def _is_large(shape: Iterable[int]) -> bool:
    return math.prod(shape) > _MOST_ELEMENTS_READ


def _feed_large_weights(root: onnx.GraphProto) -> None:
    """Turn initializers without data, at any depth, into inputs of the model."""
    inputs, graphs = {info.name for info in root.input}, [root]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        for index in reversed(range(len(graph.initializer))):
            if _is_large((tensor := graph.initializer[index]).dims):
                if graph is not root or tensor.name not in inputs:
                    info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                    root.input.append(info)
                del graph.initializer[index]


def _forget_other_names(graph: onnx.GraphProto, dim_names: Container[str]) -> None:
    for info in (*graph.output, *graph.value_info):
        for dim in _dims(info.type):
            if dim.HasField("dim_param") and dim.dim_param not in dim_names:
                dim.ClearField("value")


def _dims(kind: onnx.TypeProto) -> list[onnx.TensorShapeProto.Dimension]:
    inner = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
    return list(inner.tensor_type.shape.dim)


def _node_arg(info: onnx.ValueInfoProto, dim_names: Container[str]) -> NodeArg:
    """Names outside `dim_names` were made up by shape inference."""
    shape: list[int | str | None] = []
    for dim in _dims(info.type):
        name = dim.dim_param if dim.dim_param in dim_names else None
        shape.append(dim.dim_value if dim.HasField("dim_value") else name)
    return NodeArg(info.name, _type_string(info.type), shape)


def _type_string(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_string(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_string(kind.optional_type.elem_type)})"
        case "map_type":
            pair = kind.map_type
            return f"map({_element(pair.key_type)},{_type_string(pair.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element(kind.sparse_tensor_type.elem_type)})"
    return f"tensor({_element(kind.tensor_type.elem_type)})"


def _element(code: int) -> str:
    return str(onnx.TensorProto.DataType.Name(code)).lower()
