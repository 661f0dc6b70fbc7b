"""Feeds from, and results to, NumPy's files."""

import math
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, TypeVar

import numpy as np

from loopwise.errors import FeedError, OptionError, quoted
from loopwise.frontends.paths import require_file
from loopwise.runtime.drafts import drafted
from loopwise.runtime.feeds import Input
from loopwise.runtime.memory import Array

T = TypeVar("T")

_COPIED_BYTES = 1 << 22


def read_feeds(arguments: Sequence[str], inputs: Sequence[Input]) -> dict[str, Array]:
    """Each argument is `NAME=FILE.npy`, an .npz of named arrays, or the next input's .npy."""
    return assign_files(arguments, [each.name for each in inputs], load_arrays)


def split_feed(argument: str) -> tuple[str, Path]:
    """The input that an argument names, or "", and its file. A file's own name may hold "="."""
    name, _, path = argument.partition("=")
    return (name, Path(path)) if path and not os.path.exists(argument) else ("", Path(argument))


def feed_paths(arguments: Sequence[str] | None) -> list[Path]:
    return [split_feed(argument)[1] for argument in arguments or ()]


def assign_files(
    arguments: Sequence[str], names: Sequence[str], load: Callable[[Path], T | dict[str, T]]
) -> dict[str, T]:
    """What `load` finds in each file, under the name of the input that it is meant for."""
    feeds: dict[str, T] = {}
    unnamed: list[T] = []
    for argument in arguments:
        name, path = split_feed(argument)
        content = load(path)
        if isinstance(content, dict):
            named = {name: content[name]} if name and name in content else content
        elif name:
            named = {name: content}
        else:
            unnamed.append(content)
            continue
        for twice in feeds.keys() & named.keys():
            raise FeedError(f'"{twice}" is fed twice; the second time by "{argument}".')
        feeds |= named
    free = [name for name in names if name not in feeds]
    if len(unnamed) > len(free):
        raise FeedError(f"There are more files than inputs. The inputs left are {quoted(free)}.")
    return feeds | dict(zip(free, unnamed, strict=False))


def load_arrays(path: Path) -> Array | dict[str, Array]:
    require_file(path, FeedError)
    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            return dict(content)
    except OSError as error:
        raise FeedError(f'Cannot read "{path}": {error.strerror or error}.') from error
    except (ValueError, EOFError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise FeedError(
            f'Cannot read "{path}": it is not a whole .npy or .npz file of numbers.\n'
            "  Save arrays with numpy.save or numpy.savez. Only `run` takes audio, such as .wav."
        ) from error


def require_writable_form(path: Path, names: Sequence[str]) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise OptionError(
            f'Cannot write "{path}": its name must end in .npy or .npz.\n'
            "  From a recording, it may be an audio file too, such as .wav or .flac."
        )
    if path.suffix.lower() == ".npy" and len(names) != 1:
        raise OptionError(
            f'Cannot write "{path}": it holds one array, and the outputs are {quoted(names)}.\n'
            "  Write an .npz file instead, or choose one with --select."
        )


@contextmanager
def _members(path: Path, draft: Path) -> Iterator[Callable[[str], IO[bytes]]]:
    """Gives a function that opens the place of a named array."""
    if path.suffix.lower() == ".npy":
        yield lambda _: draft.open("wb")
        return
    # numpy.savez cannot take every name: an output may well be called "file".
    with zipfile.ZipFile(draft, "w") as archive:
        yield lambda name: archive.open(f"{name}.npy", "w", force_zip64=True)


def write_results(path: Path, results: Mapping[str, Array]) -> None:
    """The file appears whole or not at all."""
    with drafted(path) as draft, _members(path, draft) as place:
        for name, array in results.items():
            with place(name) as member:
                np.save(member, array)


class GrowingArray:
    """Blocks that are joined along an axis. They wait on disk, with that axis first."""

    def __init__(self, spill: IO[bytes], axis: int, like: Array) -> None:
        self._spill, self._axis, self._length = spill, axis, 0
        self._dtype, self._shape = like.dtype, like.shape

    def append(self, block: Array) -> None:
        self._spill.write(np.moveaxis(block, self._axis, 0).tobytes())
        self._length += block.shape[self._axis]

    def save(self, file: IO[bytes]) -> None:
        """Writes the array as .npy in C order, where the frames of each row lie together."""
        before, after = self._shape[: self._axis], self._shape[self._axis + 1 :]
        header = {
            "descr": np.lib.format.dtype_to_descr(self._dtype),
            "fortran_order": False,
            "shape": (*before, self._length, *after),
        }
        np.lib.format.write_array_header_1_0(file, header)
        rows, width = math.prod(before), math.prod(after) * self._dtype.itemsize
        if not rows * width:
            return
        origin, count = file.tell(), max(_COPIED_BYTES // (rows * width), 1)
        self._spill.seek(0)
        for start in range(0, self._length, count):
            frames = np.frombuffer(self._spill.read(count * rows * width), np.uint8)
            for row, part in enumerate(frames.reshape(-1, rows, width).swapaxes(0, 1)):
                file.seek(origin + (row * self._length + start) * width)
                file.write(part.tobytes())


@contextmanager
def growing_results(
    path: Path, axes: Mapping[str, int], like: Mapping[str, Array]
) -> Iterator[Callable[[Mapping[str, Array]], None]]:
    """Gives a function that takes each block of results, which need not fit in memory together."""
    with drafted(path) as draft, ExitStack() as files:

        def scratch() -> IO[bytes]:
            return files.enter_context(tempfile.TemporaryFile(dir=draft.parent))

        def append(results: Mapping[str, Array]) -> None:
            for name, frames in results.items():
                arrays[name].append(frames)

        arrays = {name: GrowingArray(scratch(), axes[name], like[name]) for name in like}
        yield append
        with _members(path, draft) as place:
            for name, array in arrays.items():
                with place(name) as member:
                    if member.seekable():
                        array.save(member)
                        continue
                    array.save(whole := scratch())
                    whole.seek(0)
                    shutil.copyfileobj(whole, member)
