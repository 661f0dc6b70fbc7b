"""A model as it was when the user gave it. Taking one of a file does not import `onnx`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from loopwise.errors import ModelError
from loopwise.frontends.kinds import KALDI_PATH, KALDI_START, TEXT_SUFFIXES
from loopwise.frontends.paths import external_file

if TYPE_CHECKING:
    import onnx

    from loopwise.graph import Graph

Extent: TypeAlias = tuple[str, int, int]  # Of external data: location, offset and length.

_LEAST_SHARED = 1 << 16  # Smaller tensors are simply copied.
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
            from loopwise.frontends.onnx.sizes import require_within_limits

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
        from loopwise.frontends.onnx.tensors import extent_of

        return list(dict.fromkeys(map(extent_of, _external_tensors(self._parsed()))))

    def graph(self) -> Graph:
        from loopwise.frontends.sources import load_graph

        try:
            external: dict[Extent, bytes | memoryview] = dict(self.external)
            return load_graph(self._readable(external), external=external or None)
        except (ModelError, UnicodeError) as error:
            problem = error
        if self.path is not None:
            load_graph(self.path)  # Its message names the file.
        raise problem if isinstance(problem, ModelError) else _unreadable(problem)

    def _readable(self, external: dict[Extent, bytes | memoryview]) -> Any:
        if not isinstance(self.content, bytes):
            return self.content
        if self.form == "kaldi":
            from loopwise.frontends.kaldi import read_kaldi

            return read_kaldi(self.content, f'"{self.path or "the model"}"', self.subsampling)
        if self.external:
            return self._parsed()
        if self.form == "binary":
            return _without_weights(self.content, external) or self.content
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


def _without_weights(
    content: bytes, external: dict[Extent, bytes | memoryview]
) -> onnx.ModelProto | None:
    """The model, with its large weights left in `content` and listed in `external`.

    The message and the arrays would otherwise each hold another copy.
    """
    import onnx
    from google.protobuf.message import DecodeError

    from loopwise.frontends.onnx.sizes import require_within_limits

    if len(content) < 64 * _LEAST_SHARED or KALDI_START.match(content):
        return None
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        return None
    require_within_limits(model)  # Copying recurses.
    if next(_external_tensors(model), None):
        return None
    end = 0
    for tensor in model.graph.initializer:
        data = tensor.raw_data
        if len(data) >= _LEAST_SHARED and (start := content.find(data, end)) >= 0:
            end = start + len(data)
            external["", start, len(data)] = memoryview(content)[start:end]
            tensor.ClearField("raw_data")
            tensor.ClearField("external_data")
            tensor.data_location = tensor.EXTERNAL
            tensor.external_data.add(key="offset", value=str(start))
            tensor.external_data.add(key="length", value=str(len(data)))
    light = onnx.ModelProto()
    light.CopyFrom(model)  # Only a new message gives the memory back.
    return light


def _unreadable(error: Exception) -> ModelError:
    return ModelError(f"Cannot read the model: {error}.\n  Copy or export it again.")


def _of_file(name: str, find_extents: Callable[[Snapshot], list[Extent]]) -> Snapshot | None:
    if not (snapshot := _bare(name)):
        return None
    extents = find_extents(snapshot) if _may_have_external_data(snapshot) else []
    return replace(snapshot, external={e: _read(Path(name), *e) for e in extents})


def _path_of(name: str) -> Path:
    parts = KALDI_PATH.fullmatch(name)
    return Path(parts[1] if parts else name)


def _bare(name: str) -> Snapshot | None:
    """The snapshot of a model's own file, without external data."""
    path = _path_of(name)
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        return None
    data = path.read_bytes()
    if parts := KALDI_PATH.fullmatch(name):
        return Snapshot(data, "kaldi", int(parts[2]), path=name)
    is_text = path.suffix.lower() in TEXT_SUFFIXES and not KALDI_START.match(data)
    return Snapshot(data, "text" if is_text else "binary", path=name)


def _may_have_external_data(bare: Snapshot) -> bool:
    assert isinstance(bare.content, bytes)
    is_onnx = bare.form != "kaldi" and not KALDI_START.match(bare.content)
    return is_onnx and b"location" in bare.content


class ModelFiles(NamedTuple):
    path: Path
    is_kaldi: bool
    external: list[Path]


def model_files(model: object) -> ModelFiles | None:
    """The files that loading `model` reads. What is wrong with them is left for that to explain."""
    if not isinstance(model, str | os.PathLike):
        return None
    name = os.fsdecode(model)
    if not os.path.isfile(path := _path_of(name)):
        return None
    is_kaldi, external = False, []
    with suppress(OSError, ValueError, TypeError, RuntimeError, ModelError):
        with path.open("rb") as file:
            is_kaldi = bool(KALDI_START.match(file.read(_LEAST_SHARED)))
        if not is_kaldi and (bare := _bare(name)) and _may_have_external_data(bare):
            locations = {location for location, _, _ in bare.extents()}
            external = [external_file(path, location) for location in locations]
    return ModelFiles(path, is_kaldi, external)


def _read(model: Path, location: str, offset: int, length: int) -> bytes:
    path = external_file(model, location)
    if not 0 <= offset <= offset + length <= path.stat().st_size:
        raise ValueError(location)
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    from onnx import GraphProto

    graphs = [model.graph, *(GraphProto(node=function.node) for function in model.functions)]
    for graph in graphs:
        tensors, sparse = [*graph.initializer], [*graph.sparse_initializer]
        for attribute in (each for node in graph.node for each in node.attribute):
            graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
            tensors += [attribute.t] if attribute.HasField("t") else attribute.tensors
            sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else []
        tensors += [part for each in sparse for part in (each.values, each.indices)]
        yield from (tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL)
