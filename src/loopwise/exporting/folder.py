"""Puts the files of an export in their folder, all or none, and harms no others."""

import mmap
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from loopwise.errors import OptionError
from loopwise.exporting.text import STAMP


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise OptionError(
            f'Cannot write to "{folder}": {reason}.\n  Check the folder and its free space.'
        ) from error


def require_room(folder: Path, names: Iterable[str]) -> None:
    """Only the files of an earlier export may be replaced."""
    with _explained(folder):
        if folder.exists() and not folder.is_dir():
            raise OptionError(f'Cannot write to "{folder}": it is a file.\n  Name a folder.')
        for path in (folder / name for name in names):
            if path.exists() and not _is_exported(path):
                raise OptionError(
                    f'Cannot write "{path}": it exists, and is not from an export.\n'
                    "  Move it, or export to another folder."
                )


def _is_exported(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(STAMP.encode()) >= 0


def write_folder(folder: Path, files: Mapping[str, Sequence[bytes | memoryview]]) -> None:
    """No file takes its place until all have been written in full."""
    require_room(folder, files)
    with _explained(folder):
        place = folder.resolve()
        is_new = not place.exists()
        draft = (place.parent if is_new else place) / f".{secrets.token_hex(8)}.tmp"
        draft.mkdir(parents=True)
        try:
            for name, parts in files.items():
                with (draft / name).open("xb") as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
            if is_new:
                draft.rename(place)
            else:
                for name in files:
                    (draft / name).replace(place / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
