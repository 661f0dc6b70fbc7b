"""Keeps a command from writing over the files that it reads."""

import os
from collections.abc import Iterable
from pathlib import Path

from loopwise.errors import OptionError
from loopwise.frontends.snapshot import model_files


def require_inputs_kept(
    out: str | os.PathLike[str],
    model: object,
    feeds: Iterable[Path] = (),
    *,
    may_replace_onnx: bool = False,
) -> None:
    """Refuses an `out` that is, under any name, a feed, the model's file or its external data."""
    if not os.path.isfile(out):
        return
    inputs = dict.fromkeys(feeds, "feed")
    if files := model_files(model):
        inputs |= dict.fromkeys(files.external, "external data")
        if files.is_kaldi or not may_replace_onnx:
            inputs[files.path] = "Kaldi model" if files.is_kaldi else "model"
    for path, role in inputs.items():
        if os.path.exists(path) and os.path.samefile(path, out):
            raise OptionError(
                f'Cannot write "{out}": it is the {role} "{path}", which is being read.\n'
                "  Choose another name, so that the original is kept."
            )
