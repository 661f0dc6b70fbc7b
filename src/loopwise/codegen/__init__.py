"""Kernels to tiled loop IR, and loop IR to LLVM and machine code."""
