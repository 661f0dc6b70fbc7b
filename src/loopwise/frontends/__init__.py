"""Models in and out: ONNX, Kaldi, and the choice between them."""
