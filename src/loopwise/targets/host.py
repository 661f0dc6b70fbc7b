"""What the machine that runs this process says of itself."""

import ctypes
import os
import struct
import sys
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from loopwise.targets.target import TYPICAL_CACHES, Caches

_LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
# SYSTEM_LOGICAL_PROCESSOR_INFORMATION: the relationship, and a cache's level, size and type.
_WINDOWS_RECORD = "<8xI4xB3xII4x"
_RELATION_CACHE, _INSTRUCTION_CACHE = 2, 1
# For each feature: its entry and bit in Linux's auxiliary vector, and its name in macOS.
_ARM_PRODUCTS = {"+dotprod": (16, 20, "FEAT_DotProd"), "+bf16": (26, 14, "FEAT_BF16")}


@cache
def host_processor() -> tuple[str, str, str]:
    """The processor's triple, name and features, as LLVM spells them."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()
    if triple.startswith(("aarch64", "arm64")):
        features = ",".join(filter(None, [features, *_arm_products()]))
    return triple, llvm.get_host_cpu_name(), features


def _arm_products() -> list[str]:
    """The dot products of an Arm processor, which LLVM leaves out of its features."""
    if sys.platform == "darwin":
        return [f for f, (*_, name) in _ARM_PRODUCTS.items() if _sysctl(f"hw.optional.arm.{name}")]
    if sys.platform != "linux":
        return []
    read = ctypes.CDLL(None).getauxval
    return [f for f, (at, bit, _) in _ARM_PRODUCTS.items() if read(ctypes.c_ulong(at)) >> bit & 1]


def _sysctl(name: str) -> int:
    """An entry of macOS, or zero if there is none."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    places = ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(name.encode(), *places)
    return value.value


def available_cores() -> int:
    """The cores that this process may run on. Only Linux restricts them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def host_caches() -> Caches:
    """The caches of one core. A level that the system does not state has its typical size."""
    stated = {"darwin": _macos_caches, "win32": _windows_caches}.get(sys.platform, _linux_caches)()
    l1, l2, l3 = (stated.get(level) or size for level, size in enumerate(TYPICAL_CACHES, 1))
    return Caches(l1, l2, min(l3, TYPICAL_CACHES.l3))  # A larger L3 serves more cores.


def _linux_caches() -> dict[int, int]:
    sizes = {}
    for folder in _LINUX_CACHES.glob("index*"):
        try:
            level, kind, size = ((folder / name).read_text() for name in ("level", "type", "size"))
        except (FileNotFoundError, PermissionError):
            continue  # The firmware of many Arm boards gives no sizes, and sandboxes hide them.
        if kind.strip() != "Instruction":
            sizes[int(level)] = int(size.strip().removesuffix("K")) << 10
    return sizes


def _macos_caches() -> dict[int, int]:
    def read(name: str) -> int:
        """Level 0 is Apple silicon's fast cores."""
        return _sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}")

    l2 = read("l2cachesize") // max(read("cpusperl2"), 1)
    return {1: read("l1dcachesize"), 2: l2, 3: read("l3cachesize")}


def _windows_caches() -> dict[int, int]:
    ask, size = ctypes.CDLL("kernel32").GetLogicalProcessorInformation, ctypes.c_uint32()
    ask(None, ctypes.byref(size))  # This fails, and says how much room it needs.
    room = ctypes.create_string_buffer(size.value)
    records = struct.iter_unpack(_WINDOWS_RECORD, room if ask(room, ctypes.byref(size)) else b"")
    return {
        level: nbytes
        for relation, level, nbytes, kind in reversed(list(records))  # The first core's count.
        if relation == _RELATION_CACHE and kind != _INSTRUCTION_CACHE
    }
