"""ONNX in and out. Protobuf stays here."""
