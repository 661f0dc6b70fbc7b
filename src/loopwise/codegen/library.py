"""Functions with loops that a C library would have. Generated code brings its own."""

from string import Template

_REMAINDER = Template("""define internal $real @remainder.$real($real %x, $real %y) nounwind {
entry:
  %size = call $real @llvm.fabs($real %x)
  %step = call $real @llvm.fabs($real %y)
  %is.finite = fcmp olt $real %size, 0x7FF0000000000000
  %has.step = fcmp ogt $real %step, 0.0
  %is.defined = and i1 %is.finite, %has.step
  br i1 %is.defined, label %grow, label %undefined
undefined:
  ret $real 0x7FF8000000000000
grow:
  %multiple = phi $real [%step, %entry], [%doubled, %grow]
  %doubled = fadd $real %multiple, %multiple
  %fits = fcmp ole $real %doubled, %size
  br i1 %fits, label %grow, label %shrink
shrink:  ; What is left is under twice the part, so each difference is exact.
  %part = phi $real [%multiple, %grow], [%smaller, %shrink]
  %left = phi $real [%size, %grow], [%rest, %shrink]
  %less = fsub $real %left, %part
  %is.taken = fcmp ole $real %part, %left
  %rest = select i1 %is.taken, $real %less, $real %left
  %smaller = fmul $real %part, 0.5
  %has.more = fcmp ogt $real %part, %step
  br i1 %has.more, label %shrink, label %done
done:
  %result = call $real @llvm.copysign($real %rest, $real %x)
  ret $real %result
}""")

DIFFER = """define internal i1 @differ(ptr %first, ptr %second, i64 %size) nounwind {
entry:
  %is.one = icmp eq ptr %first, %second
  br i1 %is.one, label %same, label %blocks
blocks:
  %at = phi i64 [0, %entry], [%after, %block]
  %after = add i64 %at, 32
  %has.block = icmp ule i64 %after, %size
  br i1 %has.block, label %block, label %bytes
block:
  %a.at = getelementptr i8, ptr %first, i64 %at
  %b.at = getelementptr i8, ptr %second, i64 %at
  %a = load i256, ptr %a.at, align 1
  %b = load i256, ptr %b.at, align 1
  %are.equal = icmp eq i256 %a, %b
  br i1 %are.equal, label %blocks, label %other
bytes:
  %place = phi i64 [%at, %blocks], [%next, %byte]
  %has.byte = icmp ult i64 %place, %size
  br i1 %has.byte, label %byte, label %same
byte:
  %c.at = getelementptr i8, ptr %first, i64 %place
  %d.at = getelementptr i8, ptr %second, i64 %place
  %c = load i8, ptr %c.at
  %d = load i8, ptr %d.at
  %next = add i64 %place, 1
  %are.alike = icmp eq i8 %c, %d
  br i1 %are.alike, label %bytes, label %other
same:
  ret i1 false
other:
  ret i1 true
}"""


def remainder(real: str) -> str:
    """Defines `@remainder.<real>`, which is C's `fmod`."""
    return _REMAINDER.substitute(real=real)
