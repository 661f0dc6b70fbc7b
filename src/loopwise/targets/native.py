"""The targets of code that runs in this process."""

import os
from dataclasses import replace
from functools import cache

from loopwise.errors import OptionError, quoted
from loopwise.targets import aarch64, x86
from loopwise.targets.host import available_cores, host_caches, host_processor
from loopwise.targets.target import Target

_REQUIRED = (
    (x86.AVX512, {"+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"}),
    (x86.AVX2, {"+avx2", "+fma", "+f16c"}),
    (x86.SSE, {"+sse4.2"}),
)


def in_process(target: Target, triple: str) -> Target:
    """`target`, in the form that LLVM can link into a process of `triple`."""
    if "-windows" in triple:
        # LLVM's linker there puts each section at any distance from the others, which only absolute
        # addresses span. COFF's unwind tables have none. The calling convention stays Windows'.
        return replace(target, triple=f"{triple}-elf", relocation="static", code_model="large")
    return replace(target, triple=triple, object_format="macho" if "-apple" in triple else "elf")


@cache
def runnable_targets() -> dict[str, Target]:
    """The targets that this machine can run, the best first. That one is tuned to its processor."""
    triple, cpu, features = host_processor()
    present = set(features.split(","))
    best, *others = [target for target, needed in _REQUIRED if needed <= present] or [aarch64.NEON]
    tuned = replace(best, cpu=cpu, features=features)
    return {target.name: in_process(target, triple) for target in (tuned, *others)}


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
