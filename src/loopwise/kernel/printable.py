"""Gives `str()` to the forms of this package, which cannot import their printer."""

from functools import singledispatch


class Printable:
    __slots__ = ()

    def __str__(self) -> str:
        return as_text(self)


@singledispatch
def as_text(form: object) -> str:
    """`printer.py` registers itself here when the package is imported."""
    return repr(form)
