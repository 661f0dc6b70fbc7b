"""Writes files whole or not at all, and leaves no scratch behind, even when told to terminate."""

import errno
import os
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loopwise.errors import OptionError
from loopwise.runtime.system import system

_scratch_folders: dict[Path, int] = {}  # Each with its process, since a fork inherits them.


def _terminate(number: int, _frame: object) -> None:
    for folder, process in list(_scratch_folders.items()):
        if process == os.getpid():
            shutil.rmtree(folder, ignore_errors=True)
            if folder.exists():  # Windows removes no open file. Unwinding closes it first.
                raise SystemExit(128 + number)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # The first process of a container survives its own signal.


@contextmanager
def _removing_on_termination() -> Iterator[None]:
    """Python runs no handler during a native call, so this holds only while there is scratch.

    A signal that the program handles or ignores, as under `nohup`, stays the program's own.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = system.TERMINATING_SIGNALS if is_main else ()
    taken = [n for n in numbers if signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, _terminate)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A hidden folder that is removed afterwards. By default, it lies among temporary files."""
    folder = Path(parent or tempfile.gettempdir(), f".loopwise-{secrets.token_hex(8)}").absolute()
    with _removing_on_termination():
        _scratch_folders[folder] = os.getpid()
        try:
            folder.mkdir(system.DRAFT_FOLDER_MODE if parent else 0o700)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            del _scratch_folders[folder]


@contextmanager
def _drafts(folder: Path, scratch_parent: Path, last: str = "") -> Iterator[Path]:
    """A folder to fill. Its files move to `folder` once all are on the disk, `last` at the end.

    If there is no `folder` yet, it appears whole.
    """
    with scratch_folder(scratch_parent) as scratch:
        (drafts := scratch / "drafts").mkdir()
        yield drafts
        names = sorted(os.listdir(drafts), key=lambda name: (name == last, name))
        for name in names:
            with (drafts / name).open("r+b") as file:
                os.fsync(file.fileno())  # A full disk may show only now.
            if (folder / name).exists():
                system.copy_permissions(folder / name, drafts / name)
        if folder.exists():
            for name in names:
                (drafts / name).replace(folder / name)
        else:
            drafts.rename(folder)


@contextmanager
def explained(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns the system's refusal to write `path` into an error for the user."""
    try:
        if "\0" in os.fspath(path):
            raise OSError(errno.EINVAL, "its name holds a null character")
        if Path(path).name != ".." and system.is_reserved(Path(path).name):
            raise OptionError(
                f'Cannot write "{path}": the system reserves that name.\n  Choose another.'
            )
        yield
    except OSError as error:
        raise OptionError(
            f'Cannot write "{path}": {error.strerror or error}.\n'
            "  Check the folder and its free space."
        ) from error


def final_place(path: str | os.PathLike[str]) -> Path:
    """The file that writing `path` replaces: links are written through."""
    return Path(os.path.realpath(path))


@contextmanager
def drafted(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, alone in a scratch folder. It becomes `path` unless an error comes first.

    Other files that are left in that folder land beside it, and before it.
    """
    with explained(path):
        if os.path.exists(path) and not os.path.isfile(path):
            raise OptionError(f'Cannot write "{path}": it is not a file.\n  Name a file to write.')
        target = final_place(path)
        with _drafts(target.parent, target.parent, last=target.name) as drafts:
            yield drafts / target.name


@contextmanager
def drafted_folder(path: Path) -> Iterator[Path]:
    """An empty folder to fill. Its files land in `path`, unless an error comes first."""
    with explained(path):
        folder = final_place(path)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _drafts(folder, folder if folder.exists() else folder.parent) as drafts:
            yield drafts
