"""The functions that LLVM calls to convert float16 where the processor cannot.

They belong to a C compiler's own library, which a Python process or an export's linker may lack,
so each module with float16 has private ones. No other operation needs that library on any target.
"""

from string import Template

from loopwise.targets.target import Target

_CONVERSIONS = Template("""
define internal float @__extendhfsf2($half %x) nounwind {
  %narrow = bitcast $half %x to i16
  %bits = zext i16 %narrow to i32
  %size = and i32 %bits, u0x7FFF
  %units = sitofp i32 %size to float
  %scaled = fmul float %units, 0x3E70000000000000  ; 2^-24
  %denormal = bitcast float %scaled to i32
  %is.finite = icmp ult i32 %size, u0x7C00
  %bias = select i1 %is.finite, i32 u0x38000000, i32 u0x70000000
  %shifted = shl i32 %size, 13
  %normal = add i32 %shifted, %bias
  %is.denormal = icmp ult i32 %size, u0x400
  %magnitude = select i1 %is.denormal, i32 %denormal, i32 %normal
  %top = xor i32 %bits, %size
  %sign = shl i32 %top, 16
  %signed = or i32 %magnitude, %sign
  %result = bitcast i32 %signed to float
  ret float %result
}

define internal double @__extendhfdf2(half %x) nounwind {
  %passed = bitcast half %x to $half
  %single = call float @__extendhfsf2($half %passed)
  %result = fpext float %single to double
  ret double %result
}

define internal $half @__truncdfhf2(double %x) nounwind {
  %bits = bitcast double %x to i64
  %size = and i64 %bits, u0x7FFFFFFFFFFFFFFF
  %absolute = bitcast i64 %size to double
  %sum = fadd double %absolute, 0x41B0000000000000  ; The last place of 2^28 is 2^-24.
  %denormal = bitcast double %sum to i64
  %kept = lshr i64 %size, 42
  %is.odd = and i64 %kept, 1
  %nudge = add i64 %is.odd, u0x1FFFFFFFFFF  ; Ties go to even.
  %nudged = add i64 %size, %nudge
  %rounded = lshr i64 %nudged, 42
  %normal = sub i64 %rounded, u0xFC000
  %fits = icmp slt i64 %normal, u0x7C00
  %limited = select i1 %fits, i64 %normal, i64 u0x7C00
  %is.denormal = fcmp olt double %absolute, 0x3F10000000000000  ; 2^-14
  %number = select i1 %is.denormal, i64 %denormal, i64 %limited
  %is.nan = fcmp uno double %x, %x
  %magnitude = select i1 %is.nan, i64 u0x7E00, i64 %number
  %top = xor i64 %bits, %size
  %sign = lshr i64 %top, 48
  %signed = or i64 %magnitude, %sign
  %narrow = trunc i64 %signed to i16
  %result = bitcast i16 %narrow to $half
  ret $half %result
}

define internal $half @__truncsfhf2(float %x) nounwind {
  %wide = fpext float %x to double
  %result = call $half @__truncdfhf2(double %wide)
  ret $half %result
}
""")


def half_conversions(target: Target) -> str:
    """LLVM text, which is empty for an architecture that has instructions for all of them."""
    passed_as = target.architecture.half_arguments.get(target.object_format)
    return _CONVERSIONS.substitute(half=passed_as) if passed_as else ""
