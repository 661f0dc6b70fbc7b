"""Decides which tensors are stored, and which kernels run together."""
