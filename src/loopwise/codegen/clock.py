"""Reads the processor's steady counter, once all earlier instructions are done."""

from loopwise.codegen.instructions import Instructions, Register
from loopwise.graph.types import INT64
from loopwise.targets.target import Target


def read_clock(code: Instructions, target: Target) -> Register:
    if target.triple.startswith("x86"):
        barrier = code.call_text("void", "llvm.x86.sse2.lfence", [])
        read = code.call_text("i64", "llvm.readcyclecounter", [])
    else:
        # AArch64's cycle counter, which that intrinsic reads, is closed to user code.
        barrier = code.call_text("void", "llvm.aarch64.isb", [("i32", "15")])
        register = ("metadata", '!{!"cntvct_el0"}')
        read = code.call_text("i64", "llvm.read_volatile_register.i64", [register])
    code.lines.append(barrier)
    ticks = code.emit(read, INT64, 1)
    code.lines.append(barrier)
    return ticks
