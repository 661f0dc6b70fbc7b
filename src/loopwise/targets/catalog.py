"""The targets that a model can be exported for, and the systems that each of them runs."""

import re
import sys

from loopwise.errors import OptionError, quoted, suggestion
from loopwise.targets import aarch64, arm, wasm, x86
from loopwise.targets.native import best_target
from loopwise.targets.target import Target

# Each with its other spellings. The first of an architecture is its default.
_SPELLINGS = {
    x86.AVX2: "x86-64 x86-64-avx2 x86-64-v3 amd64 x64",
    x86.AVX512: "x86-64-avx512 x86-64-v4",
    x86.SSE: "sse4 sse4.2 x86-64-v2",
    aarch64.NEON: "aarch64 aarch64-neon arm64 arm64-v8a",
    arm.ARMV7: "armv7a armv7l armhf armeabi-v7a",
    arm.CORTEX_M4: "cortex-m4f m4",
    arm.CORTEX_M55: "m55",
    wasm.WASM: "wasm32 webassembly",
}
TARGETS = {target.name: target for target in _SPELLINGS}
# The processors that most machines with each system have.
_SYSTEMS = {"linux": "avx2", "windows": "avx2", "macos": "neon", "ios": "neon", "android": "neon"}
_HOST_SYSTEMS = {"darwin": "macos", "win32": "windows"}


def export_target(name: str | None, system: str | None = None) -> Target:
    """A target tuned to no one processor. What is left out is this machine's, if that fits."""
    own = _HOST_SYSTEMS.get(sys.platform, "linux")
    wanted = own if system is None else _plain(system)
    if name is None and wanted == own:
        here = best_target().architecture
        name = next(each.name for each in _SPELLINGS if each.architecture is here)
    target = _named(_SYSTEMS.get(wanted, "avx2") if name is None else name)
    if wanted in target.architecture.triples:
        return target.on(wanted)
    if system is None:
        return target
    if wanted not in _SYSTEMS:
        raise OptionError(
            f'Cannot export for the system "{system}".{suggestion(wanted, _SYSTEMS)}\n'
            f"  Choose from {quoted(_SYSTEMS)}."
        )
    systems = [each for each in target.architecture.triples if each in _SYSTEMS]
    raise OptionError(
        f'Cannot export for "{target.name}" on "{system}": that system has no such processor.\n  '
        + (f"Choose from {quoted(systems)}." if systems else "Leave out `system`: it needs none.")
    )


def _plain(name: object) -> str:
    return re.sub(r"[-_. ]", "", str(name)).lower()


def _named(name: str) -> Target:
    for target, spellings in _SPELLINGS.items():
        if _plain(name) in map(_plain, [target.name, *spellings.split()]):
            return target
    raise OptionError(
        f'Cannot export for the target "{name}".{suggestion(name, TARGETS)}\n'
        f"  Choose from {quoted(TARGETS)}."
    )
