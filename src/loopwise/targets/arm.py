"""32-bit Arm: application processors with NEON, and Cortex-M microcontrollers."""

import re
from dataclasses import replace

from loopwise.targets.target import Architecture, Caches, Target

_SAVED = re.compile(r"\.(v?)save\s+\{(.*)\}")
_PADDING = re.compile(r"\.pad\s+#(\d+)")
_REALIGNMENT = 64


def _frame_bytes(assembly: str) -> int:
    """From the directives that describe a frame to an unwinder."""
    saved = ((8 if wide else 4) * len(each.split(",")) for wide, each in _SAVED.findall(assembly))
    realigned = _REALIGNMENT * bool(re.search(r"mov\s+sp, r", assembly))
    return sum(saved) + sum(map(int, _PADDING.findall(assembly))) + realigned


_ARMV7_A = Architecture(
    pointer_bytes=4,
    triples={"linux": "armv7-unknown-linux-gnueabihf", "android": "armv7-none-linux-androideabi21"},
)
# With a triple of three parts, LLVM would drop the hard-float ABI in silence.
_ARMV7_M = Architecture(
    pointer_bytes=4,
    triples={"none": "thumbv7em-unknown-none-eabihf"},
    has_prefetch=False,
    frame_bytes=_frame_bytes,
)
_ARMV8_M = replace(_ARMV7_M, triples={"none": "thumbv8.1m.main-unknown-none-eabihf"})

ARMV7 = Target.first_of(
    _ARMV7_A,
    name="armv7",
    description="ARMv7-A with NEON",
    cpu="generic",
    features="+neon,+vfp3",
    exact_features="-neon,+vfp3",
    vector_bytes=16,
    registers=16,
    converts_halves=False,
    has_rounding=False,
    caches=Caches(32 << 10, 512 << 10, 32 << 20),
)
# LLVM keeps each lane in a register of its own.
CORTEX_M4 = Target.first_of(
    _ARMV7_M,
    name="cortex-m4",
    description="Cortex-M4 with an FPU",
    cpu="cortex-m4",
    relocation="static",
    vector_bytes=16,
    registers=8,
    converts_halves=False,
    has_rounding=False,
    has_float64=False,
    # There is no cache to speak of. Working in blocks of this size saves RAM.
    caches=Caches(32 << 10, 64 << 10, 32 << 20),
    compiler_flags="-mcpu=cortex-m4 -mfloat-abi=hard",
)
CORTEX_M55 = replace(
    CORTEX_M4,
    name="cortex-m55",
    description="Cortex-M55 with Helium",
    architecture=_ARMV8_M,
    triple=_ARMV8_M.triples["none"],
    cpu="cortex-m55",
    features="+mve.fp,-fp64",
    exact_features="-mve.fp,-fp64",
    has_rounding=True,
    compiler_flags="-mcpu=cortex-m55 -mfloat-abi=hard",
)
