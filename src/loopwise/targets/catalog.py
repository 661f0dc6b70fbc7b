"""The processors that code can be generated for."""

import os
import re
import sys
from dataclasses import replace
from functools import cache

from loopwise.errors import OptionError, quoted, suggestion
from loopwise.targets import aarch64, x86
from loopwise.targets.host import available_cores, host_caches, host_processor
from loopwise.targets.target import ObjectFormat, Target

TARGETS = {target.name: target for target in (x86.AVX512, x86.AVX2, x86.SSE, aarch64.NEON)}
_OBJECT_FORMATS: dict[str, ObjectFormat] = {"darwin": "macho", "win32": "coff"}
_REQUIRED = {
    "avx512": {"+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"},
    "avx2": {"+avx2", "+fma", "+f16c"},
    "sse": {"+sse4.2"},
}
_EXPORTED = {
    "avx2": ("avx2", "x8664", "x8664avx2", "x8664v3", "amd64", "x64"),
    "avx512": ("avx512", "x8664avx512", "x8664v4"),
    "neon": ("neon", "aarch64", "aarch64neon", "arm64"),
}


def _for_this_system(target: Target) -> Target:
    object_format = _OBJECT_FORMATS.get(sys.platform, "elf")
    return replace(target, triple=host_processor()[0], object_format=object_format)


@cache
def runnable_targets() -> dict[str, Target]:
    """The targets that this machine can run, the best first. That one is tuned to its processor."""
    _, cpu, features = host_processor()
    present = set(features.split(","))
    names = [name for name, needed in _REQUIRED.items() if needed <= present] or ["neon"]
    targets = {name: _for_this_system(TARGETS[name]) for name in names}
    targets[names[0]] = replace(targets[names[0]], cpu=cpu, features=features)
    return targets


def best_target() -> Target:
    return next(iter(runnable_targets().values()))


def native_target() -> Target:
    """This machine, with its caches and cores. LOOPWISE_TARGET may ask for narrower vectors."""
    targets = runnable_targets()
    name = os.environ.get("LOOPWISE_TARGET") or best_target().name
    if name not in targets:
        raise OptionError(
            f'LOOPWISE_TARGET is "{name}", which this processor cannot run.\n'
            f"  Unset it, or choose from {quoted(targets)}."
        )
    return replace(targets[name], caches=host_caches(), cores=available_cores())


def export_target(name: str | None) -> Target:
    """A target tuned to no one processor. Of this machine's architecture, it has its system too."""
    here = best_target().architecture
    usual = next(key for key in _EXPORTED if TARGETS[key].architecture is here)
    wanted = usual if name is None else re.sub(r"[-_]", "", str(name))
    for target in (TARGETS[key] for key, names in _EXPORTED.items() if wanted.lower() in names):
        return _for_this_system(target) if target.architecture is here else target
    raise OptionError(
        f'Cannot export for the target "{name}".{suggestion(name, _EXPORTED)}\n'
        '  Choose "avx2" or "avx512" for x86-64, or "neon" for AArch64.'
    )
