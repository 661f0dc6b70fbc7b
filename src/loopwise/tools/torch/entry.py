"""`from_torch`. This module can be imported without PyTorch."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from loopwise.errors import UnsupportedError
from loopwise.limits import model_in_memory

if TYPE_CHECKING:
    from loopwise.graph import Graph


@model_in_memory
def from_torch(
    module: Any, example: Mapping[str, Any], *, time: Mapping[str, int] | None = None
) -> Graph:
    """The graph of a PyTorch module, or of one of its methods, in inference mode.

    `example` holds the arguments by name. Its tensors become the inputs, and all else is fixed.
    `time` gives the axis that may have any length, in each input that has one. The graph is
    compared with the module at several lengths, and the module is left as it was.
    """
    for package in ("torch", "onnxscript"):
        if not find_spec(package):
            raise UnsupportedError(
                f"`from_torch` needs {package}, which is not installed.\n  "
                'Install the extra "torch": in a clone, pip install ".[torch]".'
            )
    from loopwise.tools.torch.conversion import convert

    return convert(module, example, time)
