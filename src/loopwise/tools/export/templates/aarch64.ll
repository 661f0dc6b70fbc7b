; Every AArch64 processor has NEON.
define internal i1 @export.has_features() #1 {
  ret i1 true
}

attributes #1 = { nounwind }
