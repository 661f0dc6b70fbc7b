"""Puts the files of an export in their folder, all or none, and harms no others."""

import mmap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from loopwise.errors import OptionError
from loopwise.runtime.drafts import drafted_folder, explained
from loopwise.tools.export.text import STAMP


def require_room(folder: Path, names: Iterable[str]) -> None:
    """Only the files of an earlier export may be replaced."""
    with explained(folder):
        if folder.exists() and not folder.is_dir():
            raise OptionError(f'Cannot write to "{folder}": it is a file.\n  Name a folder.')
        for path in (folder / name for name in names):
            if is_foreign(path):
                raise OptionError(
                    f'Cannot write "{path}": it exists, and is not from an export.\n'
                    "  Move it, or export to another folder."
                )


def is_foreign(path: Path) -> bool:
    """Whether something is there that no export wrote."""
    if not path.is_file() or not path.stat().st_size:
        return path.exists()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(STAMP.encode()) < 0


def write_folder(folder: Path, files: Mapping[str, Sequence[bytes | memoryview]]) -> None:
    """No file takes its place until all have been written in full."""
    require_room(folder, files)
    with drafted_folder(folder) as drafts:
        for name, parts in files.items():
            with (drafts / name).open("xb") as file:
                file.writelines(parts)
