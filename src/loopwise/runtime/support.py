"""The object code of the runtime's own `.ll` files. Cached executables bring it with them."""

from collections.abc import Mapping
from importlib.resources import files
from string import Template

from loopwise.runtime.machine import assemble
from loopwise.runtime.system import system
from loopwise.targets.native import best_target
from loopwise.targets.target import PARTS_PER_THREAD, Target

_objects: dict[str, bytes] = {}


def support_object(name: str) -> bytes:
    if name not in _objects:
        _objects[name] = assemble(support_text(name, best_target()), best_target())
    return _objects[name]


def support_text(name: str, target: Target, threads: str = system.THREADS) -> str:
    folder = files(__package__)
    return Template(folder.joinpath(f"{name}.ll").read_text("ascii")).safe_substitute(
        thread_functions=folder.joinpath("system", threads).read_text("ascii"),
        head=object.__basicsize__,
        float_mode=target.architecture.float_mode.functions,
        parts_per_thread=PARTS_PER_THREAD,
    )


def adopt_support_objects(objects: Mapping[str, bytes]) -> None:
    _objects.update(objects)
