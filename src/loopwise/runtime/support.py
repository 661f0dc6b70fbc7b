"""The object code of the runtime's own `.ll` files. Cached executables bring it with them."""

from collections.abc import Mapping
from importlib.resources import files
from string import Template

from loopwise.runtime.machine import assemble, host_processor
from loopwise.targets.float_mode import float_mode

_objects: dict[str, bytes] = {}


def support_object(name: str) -> bytes:
    if name not in _objects:
        triple, cpu, features = host_processor()
        _objects[name] = assemble(support_text(name, triple), triple, cpu, features)
    return _objects[name]


def support_text(name: str, triple: str) -> str:
    source = Template(files(__package__).joinpath(f"{name}.ll").read_text())
    mode = float_mode(triple).functions
    return source.safe_substitute(head=object.__basicsize__, float_mode=mode)


def adopt_support_objects(objects: Mapping[str, bytes]) -> None:
    _objects.update(objects)
