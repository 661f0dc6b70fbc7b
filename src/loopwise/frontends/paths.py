"""Which files may be read: regular ones, and external data only from its model's own place."""

import os
import stat
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from loopwise.errors import LoopwiseError, ModelError

Extent: TypeAlias = tuple[str, int, int]  # The location, offset and length of external data.


def require_file(path: str | os.PathLike[str], refusal: type[LoopwiseError]) -> None:
    """Opening a pipe may wait for ever, and inputs are read more than once."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise refusal(f'Cannot read "{path}": {reason}.\n  Check the path.') from error
    if stat.S_ISDIR(mode):
        raise refusal(f'Cannot read "{path}": it is a directory.\n  Name a file in it.')
    if not stat.S_ISREG(mode):
        raise refusal(
            f'Cannot read "{path}": it is a pipe or a device, which cannot be read twice.\n'
            "  Save its content to a file, and name that."
        )


def external_file(model: Path, location: str) -> Path:
    """The file that holds the external data which the file `model` names as `location`.

    If `model` is a link, its data may also be where the link leads. In Hugging Face's cache, both
    are links into one folder.
    """
    name = PurePosixPath(location.replace("\\", "/"))
    folder, home = model.parent.resolve(), model.resolve().parent
    outside = ModelError(
        "External data must lie inside the model's folder, once links are followed, or beside "
        "the file that the model links to. Copy it there, and name it by a relative path."
    )
    if (folder / name).drive != folder.drive:  # Merely to look at a share, Windows logs in there.
        raise outside
    is_plain = not Path(name).anchor and ".." not in name.parts
    if is_plain and not (folder / name).exists() and (home / name).exists():
        folder = home
    path = (folder / name).resolve()
    if not path.is_relative_to(folder) and not (is_plain and path.parent == home):
        raise outside
    if not path.is_file():
        raise ModelError(f'There is no such file. Copy it into "{folder}".')
    return path
