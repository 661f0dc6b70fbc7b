"""The object code of the runtime's own `.ll` files. Cached executables bring it with them."""

from collections.abc import Mapping
from importlib.resources import files
from string import Template

from loopwise.runtime.machine import assemble, host_processor

_objects: dict[str, bytes] = {}


def support_object(name: str) -> bytes:
    if name not in _objects:
        source = Template(files(__package__).joinpath(f"{name}.ll").read_text())
        text = source.safe_substitute(head=object.__basicsize__)
        _objects[name] = assemble(text, *host_processor())
    return _objects[name]


def adopt_support_objects(objects: Mapping[str, bytes]) -> None:
    _objects.update(objects)
