"""Keeps a command from writing over the files that it reads."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from loopwise.errors import OptionError
from loopwise.frontends.paths import external_file
from loopwise.frontends.snapshot import EXTERNAL_ERRORS, Snapshot, path_of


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
    with suppress(*EXTERNAL_ERRORS):  # Loading the model explains them.
        if path_of(model) is not None and (source := Snapshot.of(model)) and source.path:
            if source.is_kaldi or not may_replace_onnx:
                inputs[source.path] = "Kaldi model" if source.is_kaldi else "model"
            for location, _, _ in source.extents() if source.may_have_external_data else ():
                inputs.setdefault(external_file(source.path, location), "external data")
    for path, role in inputs.items():
        if os.path.exists(path) and os.path.samefile(path, out):
            raise OptionError(
                f'Cannot write "{out}": it is the {role} "{path}", which is being read.\n'
                "  Choose another name, so that the original is kept."
            )
