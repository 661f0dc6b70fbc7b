"""Changes to the parts of a model that graphs do not hold: its opset and its metadata."""

from collections.abc import Mapping

import onnx
import onnx.version_converter
from onnx.shape_inference import InferenceError

from loopwise.errors import UnsupportedError
from loopwise.formats.reader import Reader, read_model, read_opsets
from loopwise.formats.schemas import OLDEST_OPSET, as_text
from loopwise.formats.tensors import Outside
from loopwise.formats.writer import write_model
from loopwise.graph import Context, Graph


def _without_idle_values(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's converter trips over the old "value" of a Pad whose mode has no use for it."""
    graphs = [model.graph]
    for graph in graphs:
        for node in graph.node:
            named = {attribute.name: attribute for attribute in node.attribute}
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            is_pad = node.op_type == "Pad" and not node.domain and {"mode", "value"} <= named.keys()
            if is_pad and named["mode"].s != b"constant":
                node.attribute.remove(named["value"])
    return model


def in_opset(graph: Graph, opset: int) -> Graph:
    model = _without_idle_values(write_model(graph))
    try:
        return read_model(onnx.version_converter.convert_version(model, opset))
    except (RuntimeError, onnx.version_converter.ConvertError, InferenceError) as error:
        raise UnsupportedError(
            f"Cannot raise the model from opset {graph.context.opset} to {opset}: {error}\n"
            "  Export it again with a newer opset."
        ) from error


def read_any_model(model: onnx.ModelProto, outside: Outside) -> Graph:
    """Below the oldest opset, and if ONNX cannot convert the model, all its nodes are opaque."""
    opsets = read_opsets(model.opset_import)
    if not 0 < opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
        return read_model(model, outside)
    try:
        return read_model(onnx.version_converter.convert_version(model, OLDEST_OPSET), outside)
    except (RuntimeError, onnx.version_converter.ConvertError, InferenceError):
        context = Context(opsets, lambda *_: None, model)
        return Reader(context, outside, overridable=model.ir_version >= 4).graph(model.graph)


def add_metadata(graph: Graph, entries: Mapping[str, object]) -> None:
    """The model that `graph` came from stays as it is."""
    model = write_model(Graph(graph.context))
    kept = {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props}
    onnx.helper.set_model_props(model, kept | {key: str(text) for key, text in entries.items()})
    graph.context.origin = model
