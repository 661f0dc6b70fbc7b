import ctypes
import struct
from dataclasses import replace
from types import SimpleNamespace

from loopwise.kernel.program import Loop, flatten
from loopwise.runtime import fingerprint
from loopwise.targets import catalog, host, native
from loopwise.targets.target import TYPICAL_CACHES, Caches
from tests.programs import program_of
from tests.support import parse

SMALL = Caches(32 << 10, 256 << 10, 8 << 20)


def caches_on(system, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(host.sys, "platform", system)
        return host.host_caches.__wrapped__()


def test_linux_states_some_levels_and_the_rest_are_typical(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_LINUX_CACHES", tmp_path)
    assert caches_on("linux", monkeypatch) == TYPICAL_CACHES
    levels = [
        (1, "Data", "64K"),
        (1, "Instruction", "16K"),
        (2, "Unified"),
        (3, "Unified", "99999K"),
    ]
    for index, facts in enumerate(levels):
        (folder := tmp_path / f"index{index}").mkdir()
        for name, fact in zip(("level", "type", "size"), facts, strict=False):
            (folder / name).write_text(f"{fact}\n")
    assert caches_on("linux", monkeypatch) == TYPICAL_CACHES._replace(l1=64 << 10)


def test_macos_gives_a_fast_core_its_share_of_the_l2_cache(monkeypatch):
    entries = {
        b"hw.l1dcachesize": 64 << 10,
        b"hw.perflevel0.l1dcachesize": 128 << 10,
        b"hw.perflevel0.l2cachesize": 12 << 20,
        b"hw.perflevel0.cpusperl2": 4,
    }

    def sysctlbyname(name, value, *_):
        value._obj.value = entries.get(name, 0)
        return 0 if name in entries else -1

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert caches_on("darwin", monkeypatch) == (128 << 10, 3 << 20, TYPICAL_CACHES.l3)


def test_windows_lists_caches_among_other_records(monkeypatch):
    records = [(0, 1, 7, 0), (2, 1, 9, 1), *((2, at, n, 0) for at, n in enumerate(SMALL, 1))]
    data = b"".join(struct.pack("<QI4xBBHII4x", 1, r, at, 8, 64, n, k) for r, at, n, k in records)

    def ask(room, size):
        size._obj.value = len(data)
        return room is not None and ctypes.memmove(room, data, len(data))

    library = SimpleNamespace(GetLogicalProcessorInformation=ask)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    assert caches_on("win32", monkeypatch) == SMALL


def test_caches_reach_native_code_and_its_key_but_not_exports(monkeypatch):
    monkeypatch.setattr(fingerprint, "source_digest", lambda: "source")
    key = fingerprint.installation.__wrapped__()
    odd = SMALL._replace(l1=12345)
    for module in (native, fingerprint):
        monkeypatch.setattr(module, "host_caches", lambda: odd)
    assert native.native_target().caches == odd
    assert fingerprint.installation.__wrapped__() != key
    exported = catalog.export_target(None)
    assert (exported.caches, exported.cores) == (TYPICAL_CACHES, 1)


def test_a_smaller_cache_gets_blocks_sooner():
    model = parse("""g (float[256, 16] q, float[16, 256] k, float[256, 16] v) => (float[256, 16] y)
        { s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }""")

    def has_blocks(caches):
        program = program_of(model, target=replace(catalog.TARGETS["avx2"], caches=caches))
        return any(isinstance(each, Loop) for each in flatten(program.commands))

    assert has_blocks(SMALL) and not has_blocks(TYPICAL_CACHES)


def test_an_arm_processor_is_asked_for_its_dot_products(monkeypatch):
    def sysctlbyname(name, value, *_):
        value._obj.value = name == b"hw.optional.arm.FEAT_DotProd"

    entries = {16: 1 << 20 | 3, 26: 1 << 14}
    library = SimpleNamespace(getauxval=lambda at: entries[at.value], sysctlbyname=sysctlbyname)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(host.llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    for system, ending in (("linux", ",+dotprod,+bf16"), ("darwin", ",+dotprod")):
        with monkeypatch.context() as patch:
            patch.setattr(host.sys, "platform", system)
            assert host.host_processor.__wrapped__()[2].endswith(ending)
