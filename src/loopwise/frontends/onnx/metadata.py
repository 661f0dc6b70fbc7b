"""Changes to the parts of a model that graphs do not hold: its functions and its metadata."""

from collections.abc import Mapping

import onnx

from loopwise.frontends.onnx.schemas import as_text
from loopwise.frontends.onnx.writer import write_model
from loopwise.graph import Graph


def drop_functions(graph: Graph) -> None:
    """Drop the functions, once nothing calls them. The source model stays as it is."""
    model = write_model(Graph(graph.context))
    del model.functions[:]
    graph.context.origin = model


def raise_ir_version(graph: Graph, version: int) -> None:
    """Let the model use the types of that version. The source model stays as it is."""
    model = write_model(Graph(graph.context))
    model.ir_version = max(model.ir_version, version)
    graph.context.origin = model


def add_metadata(graph: Graph, entries: Mapping[str, object]) -> None:
    """Add `entries` to the metadata. The source model stays as it is."""
    model = write_model(Graph(graph.context))
    kept = {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props}
    onnx.helper.set_model_props(model, kept | {key: str(text) for key, text in entries.items()})
    graph.context.origin = model
