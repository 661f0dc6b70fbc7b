"""The processors that code can be generated for."""

import os
import re
from dataclasses import replace
from functools import cache

from loopwise.errors import OptionError, quoted, suggestion
from loopwise.runtime.machine import host_processor
from loopwise.targets.target import Target

TARGETS = {
    target.name: target
    for target in (
        Target("avx512", "x86_64-unknown-linux-gnu", "x86-64-v4", "", 64, 32),
        Target("avx2", "x86_64-unknown-linux-gnu", "x86-64-v3", "", 32, 16),
        Target("sse", "x86_64-unknown-linux-gnu", "x86-64-v2", "", 16, 16),
        Target("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32),
    )
}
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


@cache
def runnable_targets() -> dict[str, Target]:
    """Those that this machine can run, the best first. The best is tuned to its processor."""
    triple, cpu, features = host_processor()
    present = set(features.split(","))
    names = [name for name, needed in _REQUIRED.items() if needed <= present] or ["neon"]
    targets = {name: replace(TARGETS[name], triple=triple) for name in names}
    targets[names[0]] = replace(targets[names[0]], cpu=cpu, features=features)
    return targets


def native_target() -> Target:
    """The best target, unless LOOPWISE_TARGET asks for a narrower one."""
    targets = runnable_targets()
    name = os.environ.get("LOOPWISE_TARGET") or next(iter(targets))
    if name not in targets:
        raise OptionError(
            f'LOOPWISE_TARGET is "{name}", which this processor cannot run.\n'
            f"  Unset it, or choose from {quoted(targets)}."
        )
    return targets[name]


def export_target(name: str | None) -> Target:
    """Tuned to no one processor. For this machine's architecture, it is for its system too."""
    triple = host_processor()[0]
    is_x86 = triple.startswith("x86")
    wanted = ("avx2" if is_x86 else "neon") if name is None else re.sub(r"[-_]", "", str(name))
    for target in (TARGETS[key] for key, names in _EXPORTED.items() if wanted.lower() in names):
        is_local = target.triple.startswith("x86") == is_x86
        return replace(target, triple=triple) if is_local else target
    raise OptionError(
        f'Cannot export for the target "{name}".{suggestion(name, _EXPORTED)}\n'
        '  Choose "avx2" or "avx512" for x86-64, or "neon" for AArch64.'
    )
