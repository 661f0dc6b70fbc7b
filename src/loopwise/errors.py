"""The errors that a user can cause."""

from collections.abc import Iterable
from difflib import get_close_matches


class LoopwiseError(Exception):
    """Base of every error that a user can cause."""


class ModelError(LoopwiseError):
    """The model cannot be read, or breaks the ONNX specification."""


class UnsupportedError(LoopwiseError):
    """The model is valid, but uses something that loopwise cannot compile."""


class OptionError(LoopwiseError):
    """An option does not fit the model, or has no meaning."""


class FeedError(LoopwiseError):
    """The feeds of a run are missing, misnamed or misshapen, or hold a forbidden value."""


class EditError(LoopwiseError):
    """An edit would leave a graph invalid."""


class RecompileWarning(UserWarning):
    """Each new size or value of a feed costs a compile."""


class LengthWarning(UserWarning):
    """The graph of a module refuses some lengths that the module takes, or is unchecked there."""


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    nearest = get_close_matches(str(name), list(known), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


def printable(text: str) -> str:
    """Control characters and the like become visible escapes, so that they do nothing."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )
