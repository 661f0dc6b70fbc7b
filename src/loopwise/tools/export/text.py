"""Turns names from a model into C identifiers and strings, and fills in templates."""

import re
from collections.abc import Iterable
from importlib.resources import files
from string import Template

from loopwise.errors import OptionError

STAMP = "Written by loopwise export"  # In every file, so that a later export may replace it.

_LONGEST_IDENTIFIER = 48
_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_PLAIN = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?*')


def template(file: str, prefix: str, /, **values: object) -> str:
    text = (files(__package__) / "templates" / file).read_text("utf-8")
    return Template(text).substitute(values, prefix=prefix, PREFIX=prefix.upper(), stamp=STAMP)


def _sanitized(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", name))[:_LONGEST_IDENTIFIER].rstrip("_").lower()


def default_prefix(stem: str) -> str:
    word = _sanitized(stem)
    return word if _PREFIX.fullmatch(word) else f"model_{word}".rstrip("_")


def require_prefix(name: object) -> None:
    if not isinstance(name, str) or len(name) > 64 or not _PREFIX.fullmatch(name):
        raise OptionError(
            f"Cannot start C names with {name!r}.\n  `name` takes up to 64 ASCII letters, digits "
            f'and single underscores, with a letter first, such as "{default_prefix(str(name))}".'
        )


def identifiers(names: Iterable[str]) -> list[str]:
    """Distinct lower-case words, each to be put after a prefix."""
    taken: dict[str, None] = {}
    for place, name in enumerate(names):
        word = _sanitized(name) or str(place)
        while word in taken:
            word += f"_{place}"
        taken[word] = None
    return list(taken)


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace").replace(b"\0", b"\\0")


def c_string(text: str) -> str:
    """A literal that is safe in a comment too: it holds no line break, trigraph or asterisk."""
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in encoded(text)) + '"'


def llvm_bytes(data: bytes) -> str:
    """A constant with its type."""
    return f'[{len(data)} x i8] c"' + "".join(f"\\{byte:02x}" for byte in data) + '"'
