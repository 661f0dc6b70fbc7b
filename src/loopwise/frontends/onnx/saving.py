"""Writes a graph to a file, whole or not at all. Weights that do not fit go to a file beside it."""

import hashlib
import math
import os
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from loopwise.errors import OptionError
from loopwise.frontends.onnx.tensors import (
    describe_weights,
    is_sparse,
    place_outside,
    raw_bytes,
    write_weights,
)
from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.snapshot import is_text_path
from loopwise.graph import Graph, Weights
from loopwise.runtime.drafts import drafted, final_place

INLINE_LIMIT = 1_900_000_000  # Protobuf stops at 2 GiB, and the nodes need room too.
_SMALLEST_EXTERNAL = 1024  # Shapes and axes stay inside, where shape inference looks for them.
_PAGE = 4096  # Runtimes can map weights that start on a page.


def stored_bytes(graph: Graph) -> int:
    """About how much the weights take."""
    found: set[Weights] = set()
    for each in graph.walk():
        found.update(each.defaults.values())
        for node in (*each.members, each.sink):
            found.update(v.weights for v in node.inputs if v and v.weights and not v.producer)
            found.update(item for item in node.attributes.values() if isinstance(item, Weights))
        found.update(value.weights for value in each.spare if value.weights)
    return sum(_size(weights) for weights in found if not is_sparse(weights))


def _size(weights: Weights) -> int:
    return math.prod(weights.shape) * weights.dtype.itemsize


def save_graph(graph: Graph, path: str | os.PathLike[str], *, external: bool = False) -> list[Path]:
    """Returns the files written. With `external`, weights go outside even if they would fit."""
    with drafted(path) as draft:
        if external or stored_bytes(graph) > INLINE_LIMIT:
            model, beside = _write_with_data(graph, draft)
        else:
            model, beside = write_model(graph), []
        draft.write_bytes(_printed(model) if is_text_path(path) else _encoded(model))
    target = final_place(path)
    return [target, *map(target.with_name, beside)]


def _printed(model: onnx.ModelProto) -> bytes:
    try:
        return onnx.printer.to_text(model).encode()
    except UnicodeError as error:
        raise OptionError(
            "Cannot write the model as text: some of its strings are not UTF-8.\n  "
            "Write an .onnx file instead."
        ) from error


def _encoded(model: onnx.ModelProto) -> bytes:
    try:
        return bytes(model.SerializeToString(deterministic=True))
    except (EncodeError, ValueError) as error:
        raise OptionError(
            "Cannot write the model: over 2 GB of it are strings, or lie in Constant nodes.\n  "
            'Leave "fold" on, which turns those nodes into initializers.'
        ) from error


def _write_with_data(graph: Graph, draft: Path) -> tuple[onnx.ModelProto, list[str]]:
    """The model, and the name of the data file beside `draft`, if it needs one.

    That name comes from the content, so an older model in the same place keeps its own data.
    """
    digest = hashlib.sha256()
    outside: list[onnx.TensorProto] = []
    with draft.open("wb") as file:

        def store(weights: Weights, proto: onnx.TensorProto) -> None:
            if _size(weights) < _SMALLEST_EXTERNAL or weights.dtype.hasobject:
                write_weights(weights, proto)
                return
            describe_weights(weights, proto)
            padding, data = bytes(-file.tell() % _PAGE), raw_bytes(weights)
            place_outside(proto, file.tell() + len(padding), len(data))
            for part in (padding, data):
                file.write(part)
                digest.update(part)
            outside.append(proto)

        model = write_model(graph, store)
    if not outside:
        return model, []
    name = f"{draft.name}.{digest.hexdigest()[:12]}.data"
    draft.rename(draft.with_name(name))
    for proto in outside:
        proto.external_data.add(key="location", value=name)
    return model, [name]
