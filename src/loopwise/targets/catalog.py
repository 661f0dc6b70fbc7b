"""The processors that code can be generated for."""

import re

from loopwise.errors import OptionError, suggestion
from loopwise.targets import aarch64, x86
from loopwise.targets.native import _for_this_system, best_target
from loopwise.targets.target import Target

TARGETS = {target.name: target for target in (x86.AVX512, x86.AVX2, x86.SSE, aarch64.NEON)}
_EXPORTED = {
    "avx2": ("avx2", "x8664", "x8664avx2", "x8664v3", "amd64", "x64"),
    "avx512": ("avx512", "x8664avx512", "x8664v4"),
    "neon": ("neon", "aarch64", "aarch64neon", "arm64"),
}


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
