"""Transforms by name: the built-in rules, those registered in this process, and plug-ins."""

from importlib.metadata import entry_points
from typing import TypeVar

from loopwise.errors import OptionError, quoted, suggestion
from loopwise.rewrite.rules import BUILT_IN
from loopwise.rewrite.transform import Transform

ENTRY_POINTS = "loopwise.transforms"

_registered: dict[str, Transform] = {each.name: each for each in BUILT_IN}
_Registered = TypeVar("_Registered", bound=Transform | type[Transform])


def register(transform: _Registered) -> _Registered:
    """Make a rule, a transform or a class of transforms known by its name. Works as a decorator."""
    instance = find_transform(transform)
    name = instance.name or type(instance).__name__
    if _registered.setdefault(name, instance) is not instance:
        raise OptionError(f'A transform "{name}" is already registered.\n  Choose another name.')
    return transform


def transform_names() -> list[str]:
    return sorted({*_registered, *entry_points(group=ENTRY_POINTS).names})


def find_transform(wanted: object) -> Transform:
    """A transform, given itself, its class or its name. Plug-ins load only when asked for."""
    if isinstance(wanted, str):
        wanted = _registered.get(wanted) or _load(wanted)
    if isinstance(wanted, type) and issubclass(wanted, Transform):
        return wanted()
    if not isinstance(wanted, Transform):
        raise OptionError(
            f"{wanted!r} is no transform.\n  Give a name, a function under @rule, or a Transform."
        )
    return wanted


def _load(name: str) -> object:
    for entry in entry_points(group=ENTRY_POINTS, name=name):
        try:
            return entry.load()
        except Exception as error:
            raise OptionError(
                f'Cannot load the transform "{name}" from {entry.value}: {error}\n  '
                "Install its package again."
            ) from error
    known = transform_names()
    raise OptionError(
        f'There is no transform "{name}".{suggestion(name, known)}\n  There are {quoted(known)}.'
    )
