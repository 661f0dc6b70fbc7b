"""A model as it was when the user gave it. Taking one of a file does not import `onnx`."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from loopwise.errors import ModelError

if TYPE_CHECKING:
    import onnx

    from loopwise.graph import Graph

Extent: TypeAlias = tuple[str, int, int]  # Of external data: location, offset and length.

_SUBSAMPLED = re.compile(r"(.+):subsampling=([0-9]{1,9})")
_KALDI_START = re.compile(rb"\0B|\s*<(Nnet3|TransitionModel)>")
_TEXT_SUFFIXES = (".onnxtxt", ".onnxtext", ".txt")
_LARGEST_FILE = 1 << 31


@dataclass(frozen=True, eq=False)
class Snapshot:
    content: bytes | onnx.ModelProto
    form: Literal["binary", "text", "kaldi"] = "binary"  # Binary is ONNX, or Kaldi by its mark.
    subsampling: int = 1
    external: dict[Extent, bytes] = field(default_factory=dict)
    path: str | None = None  # Only for messages.

    @staticmethod
    def of(model: object, find_extents: Callable[[Snapshot], list[Extent]]) -> Snapshot | None:
        """None for a graph, and for all that only `load_graph` can read or explain.

        `find_extents` gives the result of `extents`, which it may remember.
        """
        if isinstance(model, bytes | bytearray | memoryview):
            return Snapshot(bytes(model))
        if isinstance(model, str) and "=>" in model and "{" in model:
            return Snapshot(model.encode(errors="surrogatepass"), "text")
        if isinstance(model, str | os.PathLike):
            with suppress(OSError, ValueError, TypeError, RuntimeError, ModelError):
                return _of_file(os.fsdecode(model), find_extents)
        elif "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
            from loopwise.formats.sizes import require_within_limits

            require_within_limits(model)  # Copying recurses.
            copy = type(model)()
            copy.CopyFrom(model)
            return Snapshot(copy)
        return None

    def data(self) -> bytes | None:
        """None for a model in memory that is too large for protobuf to write."""
        if isinstance(self.content, bytes):
            return self.content
        from google.protobuf.message import EncodeError

        try:
            return bytes(self.content.SerializeToString(deterministic=True))
        except (EncodeError, ValueError):
            return None

    def extents(self) -> list[Extent]:
        return list(dict.fromkeys(map(_extent, _external_tensors(self._parsed()))))

    def graph(self) -> Graph:
        from loopwise.formats.sources import load_graph

        try:
            return load_graph(self._readable(), any_opset=True)
        except (ModelError, UnicodeError) as error:
            problem = error
        if self.path is not None:
            load_graph(self.path, any_opset=True)  # Its message names the file.
        raise problem if isinstance(problem, ModelError) else _unreadable(problem)

    def _readable(self) -> Any:
        if not isinstance(self.content, bytes):
            return self.content
        if self.form == "kaldi":
            from loopwise.formats.kaldi import read_kaldi

            return read_kaldi(self.content, f'"{self.path or "the model"}"', self.subsampling)
        if self.external:
            model = self._parsed()
            for tensor in _external_tensors(model):
                tensor.raw_data = self.external[_extent(tensor)]
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
            return model
        if self.form == "binary":
            return self.content
        text = self.content.decode("utf-8-sig")
        return text if "=>" in text and "{" in text else self._parsed()

    def _parsed(self) -> onnx.ModelProto:
        import onnx.parser
        from google.protobuf.message import DecodeError

        assert isinstance(self.content, bytes)
        try:
            if self.form == "text":
                return onnx.parser.parse_model(self.content.decode("utf-8-sig"))
            return onnx.load_model_from_string(self.content)
        except (DecodeError, onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
            raise _unreadable(error) from error


def _unreadable(error: Exception) -> ModelError:
    return ModelError(f"Cannot read the model: {error}.\n  Copy or export it again.")


def _of_file(name: str, find_extents: Callable[[Snapshot], list[Extent]]) -> Snapshot | None:
    parts = _SUBSAMPLED.fullmatch(name)
    path = Path(parts[1] if parts else name)
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        return None
    data = path.read_bytes()
    if parts:
        return Snapshot(data, "kaldi", int(parts[2]), path=name)
    is_kaldi = bool(_KALDI_START.match(data))
    is_text = path.suffix.lower() in _TEXT_SUFFIXES and not is_kaldi
    snapshot = Snapshot(data, "text" if is_text else "binary", path=name)
    if is_kaldi or b"location" not in data:
        return snapshot
    folder = path.absolute().parent.resolve()
    return replace(snapshot, external={e: _read(folder, *e) for e in find_extents(snapshot)})


def _read(folder: Path, location: str, offset: int, length: int) -> bytes:
    path = (folder / location.replace("\\", "/")).resolve()
    is_inside = path.is_relative_to(folder) and path.is_file()
    if not is_inside or not 0 <= offset <= offset + length <= path.stat().st_size:
        raise ValueError(location)
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def _extent(tensor: onnx.TensorProto) -> Extent:
    from loopwise.formats.tensors import dtype_of

    entries = {entry.key: entry.value for entry in tensor.external_data}
    dtype = dtype_of(tensor.data_type)
    whole = 0 if dtype is None else math.prod(tensor.dims) * dtype.itemsize
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", whole))
    return entries.get("location", ""), offset, length


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = [model.graph]
    for graph in graphs:
        tensors, sparse = [*graph.initializer], [*graph.sparse_initializer]
        for attribute in (each for node in graph.node for each in node.attribute):
            graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
            tensors += [attribute.t] if attribute.HasField("t") else attribute.tensors
            sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else []
        tensors += [part for each in sparse for part in (each.values, each.indices)]
        yield from (tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL)
