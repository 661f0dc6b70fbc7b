"""The processor's floating-point mode, as LLVM text that needs no library."""

from typing import NamedTuple


class FloatMode(NamedTuple):
    """The register of one architecture that holds rounding and the treatment of denormals."""

    functions: str  # Defines `i64 @mode.get()` and `void @mode.set(i64)`.
    flushing_bits: int  # With these set, denormals are read and written as zero.


_X86 = FloatMode(
    """declare void @llvm.x86.sse.stmxcsr(ptr)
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
}""",
    1 << 15 | 1 << 6,  # FTZ and DAZ in MXCSR.
)
_AARCH64 = FloatMode(
    """declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
define internal i64 @mode.get() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}
define internal void @mode.set(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}""",
    1 << 24,  # FZ in FPCR.
)


def float_mode(triple: str) -> FloatMode:
    return _X86 if triple.startswith("x86") else _AARCH64
