"""The processors that code can be generated for."""

import os
from dataclasses import replace
from functools import cache

from loopwise.errors import OptionError, quoted
from loopwise.kernel.target import Target
from loopwise.runtime.machine import host_processor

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
    "avx2": {"+avx2", "+fma"},
    "sse": {"+sse4.2"},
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
