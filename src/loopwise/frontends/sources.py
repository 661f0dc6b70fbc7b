"""Reads whatever a user passes as a model into a graph."""

import os
from typing import TypeAlias

import onnx

from loopwise.errors import ModelError
from loopwise.frontends.kaldi import read_kaldi
from loopwise.frontends.onnx.parsing import parse_in_place, parse_model
from loopwise.frontends.onnx.reader import read_model
from loopwise.frontends.onnx.sizes import require_within_limits
from loopwise.frontends.snapshot import Snapshot
from loopwise.graph import Graph

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto | Graph


def load_graph(source: ModelSource | Snapshot, *, snapshot: bool = False) -> Graph:
    """A graph that the caller may edit. With `snapshot`, later changes to a message miss it."""
    if isinstance(source, Graph):
        return source.clone()
    given = source if isinstance(source, Snapshot) else Snapshot.of(source, copies=snapshot)
    if given is None:
        raise ModelError(
            f"Cannot read a model from a {type(source).__name__}.\n  "
            "Pass a path, bytes, ONNX text, an onnx.ModelProto or a loopwise.Graph."
        )
    if given.is_kaldi and isinstance(given.content, bytes | memoryview):
        return read_kaldi(bytes(given.content), given.label, given.subsampling)
    parsing = given.content, given.form == "text", given.label
    model, inside = parse_in_place(*parsing) if given is source else (parse_model(*parsing), {})
    if not model.graph.output or not model.opset_import:
        lack = "opset" if model.graph.output else "graph with outputs"
        raise ModelError(
            f"Cannot read {given.label}: it has no {lack}.\n  "
            "It is empty, cut off or not an ONNX model; copy or export it again."
        )
    require_within_limits(model)
    if given is not source:  # Its external data is read from the files when it is needed.
        return read_model(model, given.path and given.path.absolute())
    return read_model(model, inside or given.external or None)
