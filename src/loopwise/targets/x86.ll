; Asks the processor for its features. llvmlite can assemble only for its host, and LLVM has no
; intrinsic for CPUID, so the two functions that need special instructions are given as bytes.

; push rbx; mov eax, edi; xor ecx, ecx; cpuid; store eax, ebx, ecx and edx at rsi; pop rbx; ret
define internal x86_64_sysvcc void @export.cpuid(i32 %leaf, ptr %registers) #1 naked noinline
    prologue [20 x i8] c"\53\89\f8\31\c9\0f\a2\89\06\89\5e\04\89\4e\08\89\56\0c\5b\c3" {
  unreachable
}

; xor ecx, ecx; xgetbv; ret
define internal x86_64_sysvcc i32 @export.xgetbv() #1 naked noinline
    prologue [6 x i8] c"\31\c9\0f\01\d0\c3" {
  unreachable
}

define internal i32 @export.register(i32 %leaf, i64 %index) #1 {
  %registers = alloca [4 x i32]
  call x86_64_sysvcc void @export.cpuid(i32 %leaf, ptr %registers)
  %at = getelementptr i32, ptr %registers, i64 %index
  %value = load i32, ptr %at
  ret i32 %value
}

define internal i1 @export.has_all(i32 %bits, i32 %wanted) #1 {
  %found = and i32 %bits, %wanted
  %result = icmp eq i32 %found, %wanted
  ret i1 %result
}

define internal i1 @export.has_features() #1 {
  %basic = call i32 @export.register(i32 1, i64 2)
  %has.basic = call i1 @export.has_all(i32 %basic, i32 $basic)
  %amd = call i32 @export.register(i32 u0x80000001, i64 2)
  %has.amd = call i1 @export.has_all(i32 %amd, i32 $amd)
  %has.both = and i1 %has.basic, %has.amd
  %needs.more = icmp ne i32 $extended, 0
  %goes.on = and i1 %has.both, %needs.more  ; XGETBV is then among the basic features.
  br i1 %goes.on, label %ask, label %known
known:
  ret i1 %has.both
ask:
  %last.leaf = call i32 @export.register(i32 0, i64 0)
  %has.leaves = icmp uge i32 %last.leaf, 7
  %extended = call i32 @export.register(i32 7, i64 1)
  %has.extended = call i1 @export.has_all(i32 %extended, i32 $extended)
  %saved = call x86_64_sysvcc i32 @export.xgetbv()
  %is.saved = call i1 @export.has_all(i32 %saved, i32 $saved)
  %is.listed = and i1 %has.leaves, %has.extended
  %result = and i1 %is.listed, %is.saved
  ret i1 %result
}
