"""Other libraries' interfaces: ONNX Runtime's and `onnx.backend`."""
