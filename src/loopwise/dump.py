"""The files that `LOOPWISE_DUMP=DIR` asks for: the compiler's work after each pass."""

import os
import tempfile
import threading
import time
from pathlib import Path

from loopwise.errors import OptionError

_thread = threading.local()


def is_dumping() -> bool:
    return bool(os.environ.get("LOOPWISE_DUMP"))


def dump(name: str, text: str) -> Path:
    """Write the next numbered file in this thread's own folder. `name` must not be a user's."""
    root, process = os.environ["LOOPWISE_DUMP"], os.getpid()
    try:
        if getattr(_thread, "key", None) != (root, process) or not _thread.folder.is_dir():
            os.makedirs(root, exist_ok=True)
            prefix = time.strftime(f"%Y%m%d-%H%M%S-{process}-")
            _thread.folder = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
            _thread.key, _thread.count = (root, process), 0
        _thread.count += 1
        path: Path = _thread.folder / f"{_thread.count:04}-{name.replace(' ', '-')}"
        path.write_text(f"{text}\n", "utf-8", "backslashreplace")
    except OSError as error:
        raise OptionError(
            f'Cannot write to "{root}", which LOOPWISE_DUMP names: {error.strerror}.\n'
            "  Unset it, or name a folder that can be written."
        ) from error
    return path
