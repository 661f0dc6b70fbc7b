"""ONNX whose weights are, as far as they can be, ranges of another file's bytes."""

import onnx

from loopwise.frontends.onnx.reader import read_model
from loopwise.frontends.onnx.tensors import (
    describe_weights,
    place_outside,
    raw_bytes,
    write_weights,
)
from loopwise.frontends.onnx.writer import write_model
from loopwise.graph import Graph, Weights

_SMALLEST = 1024  # Bytes. For less, a search does not pay.

Referring = tuple[bytes, list[tuple[int, int]]]  # The model, and each offset and length.


def write_with_references(graph: Graph, source: bytes) -> Referring:
    ranges = []

    def store(weights: Weights, proto: onnx.TensorProto) -> None:
        data = raw_bytes(weights)
        if len(data) < _SMALLEST or (offset := source.find(data)) < 0:
            write_weights(weights, proto)
            return
        describe_weights(weights, proto)
        place_outside(proto, offset, len(data))
        ranges.append((offset, len(data)))

    return write_model(graph, store).SerializeToString(), ranges


def read_with_references(referring: Referring, source: bytes) -> Graph:
    model, ranges = referring
    outside = {("", start, size): source[start : start + size] for start, size in ranges}
    return read_model(onnx.ModelProto.FromString(model), outside)
