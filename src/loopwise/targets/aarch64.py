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

_AARCH64 = Architecture(
    pointer_bytes=8,
    triples={
        "linux": "aarch64-unknown-linux-gnu",
        "windows": "aarch64-pc-windows-msvc",
        "macos": "arm64-apple-macosx11.0.0",
        "ios": "arm64-apple-ios12.0.0",
        "android": "aarch64-unknown-linux-android21",
    },
    float_mode=FloatMode(_MODE_FUNCTIONS, 1 << 24),  # FZ in FPCR.
    clock=(  # The cycle counter is closed to user code.
        ("i64", "llvm.read_volatile_register.i64", [("metadata", '!{!"cntvct_el0"}')]),
        ("void", "llvm.aarch64.isb", [("i32", "15")]),
    ),
    dot_products=[
        DotProduct("i8*i8", 4, "llvm.aarch64.neon.sdot.v4i32.v16i8", "+dotprod"),
        DotProduct("i16*i16", 4, "llvm.aarch64.neon.smull.v4i32", is_by_halves=True),
        DotProduct("bf16*bf16", 4, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", "+bf16"),
    ],
)

NEON = Target.first_of(
    _AARCH64,
    name="neon",
    description="AArch64",
    cpu="generic",
    features="+neon",
    vector_bytes=16,
    registers=32,
)
