"""Changes to the parts of a model that graphs do not hold: its opset and its metadata."""

from collections.abc import Mapping

import onnx
import onnx.version_converter

from loopwise.errors import UnsupportedError
from loopwise.formats.reader import read_model
from loopwise.formats.writer import write_model
from loopwise.graph import Graph


def in_opset(graph: Graph, opset: int) -> Graph:
    try:
        return read_model(onnx.version_converter.convert_version(write_model(graph), opset))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise UnsupportedError(
            f"Cannot raise the model from opset {graph.context.opset} to {opset}: {error}\n"
            "  Export it again with a newer opset."
        ) from error


def add_metadata(graph: Graph, entries: Mapping[str, object]) -> None:
    """The model that `graph` came from stays as it is."""
    model = write_model(Graph(graph.context))
    kept = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, kept | {key: str(text) for key, text in entries.items()})
    graph.context.origin = model
