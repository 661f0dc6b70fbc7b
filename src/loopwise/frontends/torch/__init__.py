"""PyTorch modules in. Only this package and `tools/torch` import PyTorch, which is optional."""
