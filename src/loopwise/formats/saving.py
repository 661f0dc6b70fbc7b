"""Writes a graph to a file, whole or not at all. Weights that do not fit go to a file beside it."""

import hashlib
import math
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import EncodeError

from loopwise.errors import OptionError
from loopwise.formats.kinds import TEXT_SUFFIXES
from loopwise.formats.tensors import describe_weights, is_sparse, raw_bytes, write_weights
from loopwise.formats.writer import write_model
from loopwise.graph import Graph, Weights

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
    try:
        target = Path(path).resolve()
        if target.exists() and not target.is_file():
            raise OptionError(f'Cannot write "{path}": it is not a file.\n  Name a file to write.')
        with _temporary(target) as draft:
            files = [target]
            if external or stored_bytes(graph) > INLINE_LIMIT:
                model, data = _write_with_data(graph, target)
                files += data
            else:
                model = write_model(graph)
            is_text = target.suffix.lower() in TEXT_SUFFIXES
            draft.write(_printed(model) if is_text else _encoded(model))
            _publish(draft, target)
    except OSError as error:
        raise OptionError(
            f'Cannot write "{path}": {error.strerror}.\n  Check the folder and its free space.'
        ) from error
    return files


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


@contextmanager
def _temporary(target: Path) -> Iterator[BinaryIO]:
    path = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with path.open("xb") as file:
            yield file
    finally:
        path.unlink(missing_ok=True)


def _publish(file: BinaryIO, target: Path) -> None:
    file.flush()
    os.fsync(file.fileno())
    file.close()
    if target.exists():
        shutil.copymode(target, file.name)
    os.replace(file.name, target)


def _write_with_data(graph: Graph, target: Path) -> tuple[onnx.ModelProto, list[Path]]:
    """The data file is named by its content, so an older model at `target` keeps its own."""
    digest = hashlib.sha256()
    outside: list[onnx.TensorProto] = []
    with _temporary(target) as file:

        def store(weights: Weights, proto: onnx.TensorProto) -> None:
            if _size(weights) < _SMALLEST_EXTERNAL or weights.dtype.hasobject:
                write_weights(weights, proto)
                return
            describe_weights(weights, proto)
            padding, data = bytes(-file.tell() % _PAGE), raw_bytes(weights)
            proto.data_location = onnx.TensorProto.EXTERNAL
            proto.external_data.add(key="offset", value=str(file.tell() + len(padding)))
            proto.external_data.add(key="length", value=str(len(data)))
            for part in (padding, data):
                file.write(part)
                digest.update(part)
            outside.append(proto)

        model = write_model(graph, store)
        if not outside:
            return model, []
        path = target.with_name(f"{target.name}.{digest.hexdigest()[:12]}.data")
        _publish(file, path)
    for proto in outside:
        proto.external_data.add(key="location", value=path.name)
    return model, [path]
