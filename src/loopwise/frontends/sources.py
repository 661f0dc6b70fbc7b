"""Opens whatever a user passes as a model."""

import os
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from loopwise.errors import ModelError
from loopwise.frontends.kaldi import is_kaldi, read_kaldi
from loopwise.frontends.kinds import KALDI_PATH, TEXT_SUFFIXES
from loopwise.frontends.onnx.reader import read_model
from loopwise.frontends.onnx.sizes import require_within_limits
from loopwise.frontends.onnx.tensors import Outside
from loopwise.frontends.paths import require_file
from loopwise.graph import Graph

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto | Graph

# Files that are often taken for ONNX models, by their first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "It is a Git LFS pointer. Fetch the model with `git lfs pull`.",
    b"PK\x03\x04": "It is a zip archive or a PyTorch checkpoint. Unpack it, or export to ONNX.",
    b"\x1f\x8b": "It is compressed with gzip. Unpack it first.",
    b"\xff\xfe": "It is text in UTF-16. Save it as UTF-8.",
    b"\xfe\xff": "It is text in UTF-16. Save it as UTF-8.",
    b"<!DOCTYPE": "It is a web page. Download the raw file instead.",
}


def load_graph(
    source: ModelSource,
    *,
    snapshot: bool = False,
    external: Outside = None,
) -> Graph:
    """A graph that the caller may edit. With `snapshot`, later changes to `source` miss it."""
    if isinstance(source, Graph):
        return source.clone()
    if isinstance(source, onnx.ModelProto):
        label, model = "the model", source
    elif isinstance(source, str) and "=>" in source and "{" in source:
        label = "the text given"
        model = _parse_text(source, label)
    elif isinstance(source, str | os.PathLike) and (parts := KALDI_PATH.fullmatch(str(source))):
        return read_kaldi(*read_file(parts[1]), int(parts[2]))
    elif isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        data, label = read_file(source)
        if is_kaldi(data):
            return read_kaldi(data, label)
        is_text = False
        if isinstance(source, str | os.PathLike):
            external = Path(source).absolute()
            is_text = bool(data) and Path(source).suffix.lower() in TEXT_SUFFIXES
        model = _parse_text(_decoded(data, label), label) if is_text else _parse_binary(data, label)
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
    require_within_limits(model)
    if snapshot and model is source:
        model = onnx.ModelProto()
        model.CopyFrom(source)
    return read_model(model, external)


def read_file(source: object) -> tuple[bytes, str]:
    """The content of a path or a buffer, and what to call it in errors."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), "the bytes given"
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"Cannot read a {type(source).__name__}.\n  Pass a path or bytes.")
    label = f'"{source}"'
    require_file(source, ModelError)
    try:
        return Path(source).read_bytes(), label
    except OSError as error:
        raise ModelError(f"Cannot read {label}: {error.strerror}.\n  Check the path.") from error


def _decoded(data: bytes, label: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except ValueError as error:
        raise ModelError(f"Cannot read {label}: {error}.\n  Save it as UTF-8.") from error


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
        return onnx.parser.parse_model(text.removeprefix("\ufeff"))
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        detail = error.args[0].decode() if isinstance(error.args[0], bytes) else str(error)
        raise ModelError(f"Cannot read {label} as ONNX text.\n  {detail}") from error
