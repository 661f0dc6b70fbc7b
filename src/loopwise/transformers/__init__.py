"""Stands in for `onnxruntime.transformers`, as far as optimum needs it to run a model."""
