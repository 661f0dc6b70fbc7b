"""x86-64, with AVX-512, AVX2 or SSE 4.2."""

from dataclasses import replace
from functools import partial
from importlib.resources import files
from string import Template

from loopwise.targets.target import Architecture, DotProduct, FloatMode, Target

_MODE_FUNCTIONS = """declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal i64 @mode.get() nounwind {
  %place = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %place)
  %bits = load i32, ptr %place
  %mode = zext i32 %bits to i64
  ret i64 %mode
}
define internal void @mode.set(i64 %mode) nounwind {
  %place = alloca i32
  %bits = trunc i64 %mode to i32
  store i32 %bits, ptr %place
  call void @llvm.x86.sse.ldmxcsr(ptr %place)
  ret void
}"""
# mov r10, rsp; mov r11, rax; again: sub r10, 4096; test [r10], r10; sub r11, 4096; jg again; ret
_STACK_PROBE = r"""define internal void @stack.probe() nounwind naked noinline prologue [26 x i8]
    c"\49\89\e2\49\89\c3\49\81\ea\00\10\00\00\4d\85\12\49\81\eb\00\10\00\00\7f\ed\c3" {
  unreachable
}"""

_X86_64 = Architecture(
    pointer_bytes=8,
    triples={
        "linux": "x86_64-unknown-linux-gnu",
        "windows": "x86_64-pc-windows-gnu",  # Microsoft's linker takes it too; the reverse fails.
        "macos": "x86_64-apple-macosx10.13.0",
        "ios": "x86_64-apple-ios13.0.0-simulator",
        "android": "x86_64-unknown-linux-android21",
    },
    float_mode=FloatMode(_MODE_FUNCTIONS, 1 << 15 | 1 << 6),  # FTZ and DAZ in MXCSR.
    clock=(("i64", "llvm.readcyclecounter", []), ("void", "llvm.x86.sse2.lfence", [])),
    dot_products=[
        *(
            DotProduct("u8*i8", lanes, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", feature)
            for feature, widths in (("+avx512vnni", (4, 8, 16)), ("+avxvnni", (4, 8)))
            for lanes in widths
        ),
        *(
            DotProduct("bf16*bf16", n, f"llvm.x86.avx512bf16.dpbf16ps.{32 * n}", "+avx512bf16")
            for n in (4, 8, 16)
        ),
        DotProduct("short", 4, "llvm.x86.ssse3.pmadd.ub.sw.128"),
        DotProduct("short", 8, "llvm.x86.avx2.pmadd.ub.sw"),
        DotProduct("short", 16, "llvm.x86.avx512.pmaddubs.w.512"),
        DotProduct("i16*i16", 4, "llvm.x86.sse2.pmadd.wd"),
        DotProduct("i16*i16", 8, "llvm.x86.avx2.pmadd.wd"),
        DotProduct("i16*i16", 16, "llvm.x86.avx512.pmaddw.d.512"),
    ],
    half_arguments={"elf": "half", "coff": "half", "macho": "i16"},
    baseline='"target-cpu"="x86-64" "target-features"="+sse2"',
    stack_probes={"windows": _STACK_PROBE},
)


def _bits(*places: int) -> int:
    return sum(1 << place for place in places)


def _processor_check(level: int) -> str:
    """Tests for x86-64-v2, v3 or v4."""
    basic, extended, saved, amd = _bits(0, 9, 13, 19, 20, 23), 0, 0, _bits(0)
    if level >= 3:
        basic, amd = basic | _bits(12, 22, 26, 27, 28, 29), amd | _bits(5)
        extended, saved = _bits(3, 5, 8), _bits(1, 2)
    if level >= 4:
        extended, saved = extended | _bits(16, 17, 28, 30, 31), saved | _bits(5, 6, 7)
    text = Template(files(__package__).joinpath("x86.ll").read_text("ascii"))
    return text.substitute(basic=basic, extended=extended, saved=saved, amd=amd)


AVX2 = Target.first_of(
    _X86_64,
    name="avx2",
    description="x86-64 with AVX2",
    cpu="x86-64-v3",
    vector_bytes=32,
    registers=16,
    broadcast_cycles=1.0,  # The rows of a tile tend to lie in one bank of the cache.
    processor_check=partial(_processor_check, 3),
)
AVX512 = replace(
    AVX2,
    name="avx512",
    description="x86-64 with AVX-512",
    cpu="x86-64-v4",
    vector_bytes=64,
    registers=32,
    nibble_lookup="llvm.x86.avx512.permvar.sf.512",
    processor_check=partial(_processor_check, 4),
)
SSE = replace(
    AVX2,
    name="sse",
    description="x86-64 with SSE 4.2",
    cpu="x86-64-v2",
    vector_bytes=16,
    converts_halves=False,
    processor_check=partial(_processor_check, 2),
)
