"""Turns bytes into a model's message, and finds the weights that lie outside it."""

from collections.abc import Iterator
from typing import TypeAlias

import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from loopwise.errors import ModelError
from loopwise.frontends.onnx.sizes import require_within_limits
from loopwise.frontends.onnx.tensors import extent_of, place_outside
from loopwise.frontends.onnx.wire import LEAST_CUT, without_raw_data
from loopwise.frontends.paths import Extent

Content: TypeAlias = bytes | memoryview | onnx.ModelProto

# Files that are often taken for ONNX models, by their first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "It is a Git LFS pointer. Fetch the model with `git lfs pull`.",
    b"PK\x03\x04": "It is a zip archive or a PyTorch checkpoint. Unpack it, or export to ONNX.",
    b"\x1f\x8b": "It is compressed with gzip. Unpack it first.",
    b"\xff\xfe": "It is text in UTF-16. Save it as UTF-8.",
    b"\xfe\xff": "It is text in UTF-16. Save it as UTF-8.",
    b"<!DOCTYPE": "It is a web page. Download the raw file instead.",
}


def parse_model(content: Content, is_text: bool, label: str) -> onnx.ModelProto:
    if not isinstance(content, bytes | memoryview):
        return content
    return _parse_text(bytes(content), label) if is_text else _parse_binary(bytes(content), label)


def parse_in_place(
    content: Content, is_text: bool, label: str
) -> tuple[onnx.ModelProto, dict[Extent, memoryview]]:
    """The model with its large weights as external data, and those as views of `content`.

    A model that has external data of its own is parsed whole.
    """
    if is_text or not isinstance(content, bytes | memoryview) or len(content) < 64 * LEAST_CUT:
        return parse_model(content, is_text, label), {}
    try:
        rest, cuts = without_raw_data(view := memoryview(content))
    except ValueError:  # Protobuf either reads it after all, or says what is wrong.
        return parse_model(content, is_text, label), {}
    model = _parse_binary(rest, label)
    if cuts and any(_external_tensors(model)):
        return parse_model(content, is_text, label), {}
    for index, (start, length) in cuts.items():
        model.graph.initializer[index].ClearField("external_data")
        place_outside(model.graph.initializer[index], start, length)
    return model, {("", at, length): view[at : at + length] for at, length in cuts.values()}


def _parse_binary(data: bytes, label: str) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        cause = next(
            (cause for start, cause in _LOOKALIKES.items() if data.startswith(start)),
            "It is cut off, damaged or another kind of file; copy or export it again.",
        )
        raise ModelError(f"Cannot read {label} as an ONNX model.\n  {cause}") from error


def _parse_text(data: bytes, label: str) -> onnx.ModelProto:
    try:
        text = data.decode("utf-8-sig")
    except ValueError as error:
        raise ModelError(f"Cannot read {label}: {error}.\n  Save it as UTF-8.") from error
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        detail = error.args[0].decode() if isinstance(error.args[0], bytes) else str(error)
        raise ModelError(f"Cannot read {label} as ONNX text.\n  {detail}") from error


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    require_within_limits(model)  # Copying recurses.
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def external_extents(model: onnx.ModelProto) -> list[Extent]:
    return list(dict.fromkeys(map(extent_of, _external_tensors(model))))


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = [model.graph, *(onnx.GraphProto(node=function.node) for function in model.functions)]
    for graph in graphs:
        tensors, sparse = [*graph.initializer], [*graph.sparse_initializer]
        for attribute in (each for node in graph.node for each in node.attribute):
            graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
            tensors += [attribute.t] if attribute.HasField("t") else attribute.tensors
            sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else []
        tensors += [part for each in sparse for part in (each.values, each.indices)]
        yield from (tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL)
