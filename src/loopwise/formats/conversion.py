"""Changes to the parts of a model that graphs do not hold: its opset and its metadata."""

from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx.version_converter
from onnx.shape_inference import InferenceError

from loopwise.errors import UnsupportedError
from loopwise.formats.reader import Reader, read_model, read_opsets
from loopwise.formats.schemas import OLDEST_OPSET
from loopwise.formats.writer import write_model
from loopwise.graph import Context, Graph

_PAD_VALUE_AS_OPERAND = 11


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """ONNX's converter leaves a Pad its old "value" where the mode has no use for it."""
    model = onnx.version_converter.convert_version(model, opset)
    graphs = [model.graph] if opset >= _PAD_VALUE_AS_OPERAND else []
    for graph in graphs:
        for node in graph.node:
            for attribute in list(node.attribute):
                if (node.op_type, attribute.name) == ("Pad", "value") and not node.domain:
                    node.attribute.remove(attribute)
                elif attribute.HasField("g"):
                    graphs.append(attribute.g)
    return model


def in_opset(graph: Graph, opset: int) -> Graph:
    try:
        return read_model(_converted(write_model(graph), opset))
    except (RuntimeError, onnx.version_converter.ConvertError, InferenceError) as error:
        raise UnsupportedError(
            f"Cannot raise the model from opset {graph.context.opset} to {opset}: {error}\n"
            "  Export it again with a newer opset."
        ) from error


def read_any_model(model: onnx.ModelProto, folder: Path | None) -> Graph:
    """Below the oldest opset, and if ONNX cannot convert the model, all its nodes are opaque."""
    opsets = read_opsets(model.opset_import)
    if not 0 < opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
        return read_model(model, folder)
    try:
        return read_model(onnx.version_converter.convert_version(model, OLDEST_OPSET), folder)
    except (RuntimeError, onnx.version_converter.ConvertError, InferenceError):
        context = Context(opsets, lambda *_: None, model)
        return Reader(context, folder, overridable=model.ir_version >= 4).graph(model.graph)


def add_metadata(graph: Graph, entries: Mapping[str, object]) -> None:
    """The model that `graph` came from stays as it is."""
    model = write_model(Graph(graph.context))
    kept = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, kept | {key: str(text) for key, text in entries.items()})
    graph.context.origin = model
