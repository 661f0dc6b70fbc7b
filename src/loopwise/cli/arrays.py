"""Feeds from, and results to, NumPy's files."""

import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from loopwise.api.feeds import Input
from loopwise.errors import FeedError, OptionError, quoted
from loopwise.runtime.memory import Array


def read_feeds(arguments: Sequence[str], inputs: Sequence[Input]) -> dict[str, Array]:
    """Each argument is `NAME=FILE.npy`, an .npz of named arrays, or the next input's .npy."""
    feeds: dict[str, Array] = {}
    unnamed: list[Array] = []
    for argument in arguments:
        name, _, path = ("", "", argument) if Path(argument).exists() else argument.partition("=")
        content = _load(Path(path or argument))
        if isinstance(content, dict):
            named = (
                content if not path or not name or name not in content else {name: content[name]}
            )
        elif name and path:
            named = {name: content}
        else:
            unnamed.append(content)
            continue
        for twice in feeds.keys() & named.keys():
            raise FeedError(f'"{twice}" is fed twice; the second time by "{argument}".')
        feeds |= named
    free = [each.name for each in inputs if each.name not in feeds]
    if len(unnamed) > len(free):
        raise FeedError(f"There are more files than inputs. The inputs left are {quoted(free)}.")
    return feeds | dict(zip(free, unnamed, strict=False))


def _load(path: Path) -> Array | dict[str, Array]:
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
            "  Save the array with numpy.save, or several with numpy.savez."
        ) from error


def require_writable_form(path: Path, names: Sequence[str]) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise OptionError(f'Cannot write "{path}": its name must end in .npy or .npz.')
    if path.suffix.lower() == ".npy" and len(names) != 1:
        raise OptionError(
            f'Cannot write "{path}": it holds one array, and the outputs are {quoted(names)}.\n'
            "  Write an .npz file instead."
        )


def write_results(path: Path, results: Mapping[str, Array]) -> None:
    """The file appears whole or not at all."""
    try:
        with tempfile.TemporaryDirectory(dir=path.absolute().parent) as folder:
            draft = Path(folder, path.name)
            if path.suffix.lower() == ".npy":
                with draft.open("wb") as file:
                    np.save(file, next(iter(results.values())))
            else:
                # numpy.savez cannot take every name: an output may well be called "file".
                with zipfile.ZipFile(draft, "w") as archive:
                    for name, array in results.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, array)
            os.replace(draft, path)
    except OSError as error:
        raise OptionError(f'Cannot write "{path}": {error.strerror}.') from error
