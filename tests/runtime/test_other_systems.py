"""The code that a process on macOS or Windows would load, assembled here."""

import os
import re
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from loopwise.codegen.program import ModuleGenerator
from loopwise.runtime.machine import assemble, optimized, target_machine
from loopwise.runtime.pool import PARALLEL
from loopwise.runtime.support import support_text
from loopwise.targets.catalog import TARGETS
from loopwise.targets.native import in_process, runnable_targets
from tests.programs import program_of
from tests.support import noise, parse

INTEL_MAC, ARM_MAC = "x86_64-apple-darwin24.0.0", "arm64-apple-darwin24.0.0"
MACS = [("neon", ARM_MAC), ("avx2", INTEL_MAC), ("sse", INTEL_MAC)]
WINDOWS = in_process(TARGETS["avx2"], "x86_64-pc-windows-msvc")
MODEL = parse(
    """g (float[T, 256] x) => (float[T, 256] y, float16[T, 256] z)
    { a = MatMul(x, w)  y = Softmax(a)  z = Cast<to = 10>(a) }""",
    w=noise(256, 256) / 16,
)


def model_text(target):
    return ModuleGenerator(
        program_of(MODEL, {"x": (999, 256)}, target=target), [], target
    ).module.text()


def undefined_symbols(macho):
    at = 32
    while (command := struct.unpack_from("<6I", macho, at))[0] != 2:  # LC_SYMTAB
        at += command[1]
    _, _, first, count, names, _ = command
    symbols = struct.iter_unpack("<IB11x", macho[first : first + 16 * count])
    return {macho[names + at :].partition(b"\0")[0].decode() for at, kind in symbols if kind == 1}


@pytest.mark.skipif(not find_spec("ziglang"), reason="ziglang has the list of Apple's symbols")
@pytest.mark.parametrize(("name", "triple"), MACS)
def test_macos_has_every_symbol(name, triple):
    listing = Path(find_spec("ziglang").origin).parent / "lib/libc/darwin/libSystem.tbd"
    present = {*re.findall(r"[\w$]+", listing.read_text("utf-8")), f"_{PARALLEL}"}
    target = in_process(TARGETS[name], triple)
    texts = support_text("pool", target, "posix.ll"), support_text("bridge", target)
    needed = {
        s for t in (*texts, model_text(target)) for s in undefined_symbols(assemble(t, target))
    }
    assert {"_pthread_create", "_PyDict_New"} <= needed
    assert not [symbol for symbol in needed - present if not symbol.lstrip("_").startswith("Py")]


def test_apple_keeps_its_own_register():
    target = in_process(TARGETS["neon"], ARM_MAC)
    machine = target_machine(target)
    assert not re.search(
        r"\b[xw]18\b", machine.emit_assembly(optimized(model_text(target), machine))
    )


AS_A_MAC = """
import ctypes, sys
import llvmlite.binding as llvm
llvm.get_process_triple = lambda: sys.argv[1]

import loopwise as lw
from loopwise.runtime import machine, pool
from loopwise.targets.native import best_target
from tests.runtime.test_other_systems import MODEL, undefined_symbols
from tests.support import assert_close, noise, reference

link = machine.Library.__init__

def with_underscores(self, objects, exports, imports=None):  # As a Mac's own LLVM adds them.
    objects, process = [objects] if isinstance(objects, bytes) else objects, ctypes.CDLL(None)
    names = {symbol[1:] for code in objects for symbol in undefined_symbols(code)}
    names = [name for name in names if hasattr(process, name)]
    found = {name: ctypes.cast(process[name], ctypes.c_void_p).value for name in names}
    imports = {f"_{name}": address for name, address in (found | (imports or {})).items()}
    link(self, objects, [f"_{name}" for name in exports], imports)
    self.addresses = {name[1:]: address for name, address in self.addresses.items()}

machine.Library.__init__ = with_underscores
feeds = {"x": noise(999, 256)}
expected = {"y": reference(MODEL, feeds)["y"]}
assert best_target().object_format == "macho" and pool.parallel_address()
assert_close(lw.compile(MODEL, outputs=["y"]).run(feeds), expected)
assert_close(lw.stream(MODEL, outputs=["y"], chunk=999).push(feeds), expected)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or "sse" not in runnable_targets(), reason="needs x86-64 Linux"
)
def test_the_code_of_an_intel_mac_is_linked_and_runs():
    """Linux has its calling convention, and C functions of the same names."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", AS_A_MAC, INTEL_MAC]
    subprocess.run(command, check=True, timeout=120, env=environment)


def test_windows_gets_only_absolute_addresses():
    """Its sections may lie further apart than 32 bits reach."""
    texts = support_text("pool", WINDOWS, "windows.ll"), support_text("bridge", WINDOWS)
    for text in (*texts, model_text(WINDOWS)):
        code = assemble(text, WINDOWS)
        assert code.startswith(b"\x7fELF")
        (first,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
        headers = struct.iter_unpack("<4xI16xQQ24x", code[first : first + 64 * count])
        tables = b"".join(code[at : at + size] for kind, at, size in headers if kind == 4)  # RELA
        assert {kind for (kind,) in struct.iter_unpack("<8xI12x", tables)} <= {1, 24}  # 64 bits.


def test_windows_keeps_its_calling_convention_in_elf():
    machine = target_machine(WINDOWS)
    assembly = machine.emit_assembly(optimized(model_text(WINDOWS), machine))
    assert re.search(r"vmovaps\s+%xmm15, .*\(%r[sb]p\)", assembly)  # It is the caller's.
