"""Opens whatever a user passes as a model."""

import os
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from loopwise.errors import ModelError
from loopwise.formats.reader import read_model
from loopwise.graph import Graph

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto | Graph

TEXT_SUFFIXES = frozenset({".onnxtxt", ".onnxtext", ".txt"})
# Files that are often taken for ONNX models, by their first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "It is a Git LFS pointer. Fetch the model with `git lfs pull`.",
    b"PK\x03\x04": "It is a zip archive or a PyTorch checkpoint. Unpack it, or export to ONNX.",
    b"\x1f\x8b": "It is compressed with gzip. Unpack it first.",
    b"<!DOCTYPE": "It is a web page. Download the raw file instead.",
}


def load_graph(source: ModelSource, *, snapshot: bool = False) -> Graph:
    """A graph that the caller may edit. With `snapshot`, later changes to `source` miss it."""
    if isinstance(source, Graph):
        return source.clone()
    folder = None
    if isinstance(source, onnx.ModelProto):
        label, model = "the model", source
        if snapshot:
            model = onnx.ModelProto()
            model.CopyFrom(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        label = "the bytes given"
        model = _parse_binary(bytes(source), label)
    elif isinstance(source, str) and "=>" in source and "{" in source:
        label = "the text given"
        model = _parse_text(source, label)
    elif isinstance(source, str | os.PathLike):
        label, folder = f'"{source}"', Path(source).absolute().parent
        model = _parse_file(Path(source), label)
    else:
        raise ModelError(
            f"Cannot read a model from a {type(source).__name__}.\n  "
            "Pass a path, bytes, ONNX text, an onnx.ModelProto or a loopwise.Graph."
        )
    if not model.graph.output or not model.opset_import:
        lack = "opset" if model.graph.output else "graph with outputs"
        raise ModelError(
            f"Cannot read {label}: it has no {lack}.\n  "
            "It is empty, cut off or not an ONNX model; copy or export it again."
        )
    return read_model(model, folder)


def _parse_file(path: Path, label: str) -> onnx.ModelProto:
    try:
        if path.suffix.lower() in TEXT_SUFFIXES:
            return _parse_text(path.read_text(encoding="utf-8-sig"), label)
        return _parse_binary(path.read_bytes(), label)
    except OSError as error:
        raise ModelError(f"Cannot read {label}: {error.strerror}.\n  Check the path.") from error
    except ValueError as error:
        raise ModelError(f"Cannot read {label}: {error}.\n  ONNX text must be UTF-8.") from error


def _parse_binary(data: bytes, label: str) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        cause = next(
            (cause for start, cause in _LOOKALIKES.items() if data.startswith(start)),
            "It is cut off, damaged or another kind of file; copy or export it again.",
        )
        raise ModelError(f"Cannot read {label} as an ONNX model.\n  {cause}") from error


def _parse_text(text: str, label: str) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        detail = error.args[0].decode() if isinstance(error.args[0], bytes) else str(error)
        raise ModelError(f"Cannot read {label} as ONNX text.\n  {detail}") from error
