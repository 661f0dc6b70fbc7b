"""Decides what a user's model is, and holds it as it was when given.

A warm start needs this, so taking a snapshot of a file does not import `onnx`.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from loopwise.errors import ModelError
from loopwise.frontends.copies import Range, private_copies
from loopwise.frontends.paths import Extent, external_file, require_file
from loopwise.runtime.mapping import pieces

if TYPE_CHECKING:
    import onnx

# How finding or reading external data fails. `load_graph` explains these, if the data is needed.
EXTERNAL_ERRORS = (OSError, ValueError, TypeError, RuntimeError, ModelError)

_TEXT_SUFFIXES = frozenset({".onnxtxt", ".onnxtext", ".txt"})
_KALDI_START = re.compile(rb"\0B|(\xef\xbb\xbf)?\s*<(Nnet3|TransitionModel)>")
# A Kaldi file does not store its subsampling factor, so its path may: "final.mdl:subsampling=3".
_KALDI_PATH = re.compile(r"(.+):subsampling=([0-9]{1,9})")


def path_of(model: object) -> str | None:
    """The path that `model` is, or None if it is ONNX text or lies in memory."""
    is_text = isinstance(model, str) and "=>" in model and "{" in model
    return os.fsdecode(model) if isinstance(model, str | os.PathLike) and not is_text else None


def is_text_path(path: str | os.PathLike[str]) -> bool:
    """Whether a file of this name holds ONNX as text."""
    return Path(path).suffix.lower() in _TEXT_SUFFIXES


def read_file(source: object) -> tuple[bytes | memoryview, str]:
    """The content of a path or a buffer, and what to call it in errors."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), "the bytes given"
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"Cannot read a {type(source).__name__}.\n  Pass a path or bytes.")
    label = f'"{source}"'
    require_file(source, ModelError)
    try:
        return private_copies([(Path(source), 0, os.path.getsize(source))])[0], label
    except OSError as error:
        raise ModelError(f"Cannot read {label}: {error.strerror}.\n  Check the path.") from error


@dataclass(frozen=True, eq=False)
class Snapshot:
    content: bytes | memoryview | onnx.ModelProto
    form: Literal["binary", "text", "kaldi"] = "binary"  # Binary is ONNX, or Kaldi by its mark.
    subsampling: int = 1
    external: dict[Extent, bytes | memoryview] = field(default_factory=dict)
    label: str = "the model"  # What errors call it.
    path: Path | None = None

    @staticmethod
    def of(model: object, *, copies: bool = True) -> Snapshot | None:
        """The snapshot of a path, text, bytes or message, without external data. Else None.

        Without `copies`, it shares a message with the caller.
        """
        if (path := path_of(model)) is not None:
            parts = _KALDI_PATH.fullmatch(path)
            data, label = read_file(path := parts[1] if parts else path)
            if parts:
                return Snapshot(data, "kaldi", int(parts[2]), label=label, path=Path(path))
            is_text = data and is_text_path(path) and not _KALDI_START.match(data)
            return Snapshot(data, "text" if is_text else "binary", label=label, path=Path(path))
        if isinstance(model, str):
            return Snapshot(model.encode(errors="surrogatepass"), "text", label="the text given")
        if isinstance(model, bytes | bytearray | memoryview):
            data, label = read_file(model)
            return Snapshot(data, label=label)
        if "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
            from loopwise.frontends.onnx.parsing import copy_of

            return Snapshot(copy_of(model) if copies else model)
        return None

    @property
    def is_kaldi(self) -> bool:
        is_marked = isinstance(self.content, bytes | memoryview) and _KALDI_START.match(
            self.content
        )
        return self.form == "kaldi" or (self.form == "binary" and bool(is_marked))

    @property
    def may_have_external_data(self) -> bool:
        if self.path is None or self.is_kaldi or not isinstance(self.content, bytes | memoryview):
            return False
        return any(b"location" in bytes(piece) for piece in pieces(self.content, overlap=8))

    def data(self) -> bytes | memoryview | None:
        """The content as bytes. None for a message that is too large for protobuf to write."""
        if isinstance(self.content, bytes | memoryview):
            return self.content
        from google.protobuf.message import EncodeError

        try:
            return bytes(self.content.SerializeToString(deterministic=True))
        except (EncodeError, ValueError):
            return None

    def extents(self) -> list[Extent]:
        """The external data that the model names."""
        from loopwise.frontends.onnx.parsing import external_extents, parse_in_place

        model, inside = parse_in_place(self.content, self.form == "text", self.label)
        return [] if inside else external_extents(model)

    def with_external_data(self, extents: Callable[[], list[Extent]]) -> Snapshot | None:
        """A snapshot that needs no files, or None if some cannot be read.

        `extents` gives the result of the method of that name, which it may remember.
        """
        if self.path is None or not self.may_have_external_data:
            return self
        try:
            ranges = {extent: _range_of(self.path, *extent) for extent in extents()}
            copies = private_copies(list(ranges.values()))
            return replace(self, external=dict(zip(ranges, copies, strict=True)))
        except EXTERNAL_ERRORS:
            return None


def _range_of(model: Path, location: str, offset: int, length: int) -> Range:
    path = external_file(model, location)
    if not 0 <= offset <= offset + length <= path.stat().st_size:
        raise ValueError(location)
    return path, offset, length
