"""AArch64, whose processors all have NEON."""

from loopwise.targets.target import Architecture, DotProduct, FloatMode, Target

_MODE_FUNCTIONS = """declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
define internal i64 @mode.get() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}
define internal void @mode.set(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}"""
_PROCESSOR_CHECK = """define internal i1 @export.has_features() #1 { ret i1 true }
attributes #1 = { nounwind }"""

_AARCH64 = Architecture(
    pointer_bytes=8,
    float_mode=FloatMode(_MODE_FUNCTIONS, 1 << 24),  # FZ in FPCR.
    # The cycle counter is closed to user code.
    clock=("i64", "llvm.read_volatile_register.i64", [("metadata", '!{!"cntvct_el0"}')]),
    barrier=("void", "llvm.aarch64.isb", [("i32", "15")]),
    dot_products=[
        DotProduct("i8*i8", 4, "llvm.aarch64.neon.sdot.v4i32.v16i8", "+dotprod"),
        DotProduct("i16*i16", 4, "llvm.aarch64.neon.smull.v4i32", is_by_halves=True),
        DotProduct("bf16*bf16", 4, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", "+bf16"),
    ],
    half_arguments={},
)

NEON = Target(
    name="neon",
    description="AArch64",
    architecture=_AARCH64,
    triple="aarch64-unknown-linux-gnu",
    cpu="generic",
    features="+neon",
    vector_bytes=16,
    registers=32,
    processor_check=lambda: _PROCESSOR_CHECK,
)
