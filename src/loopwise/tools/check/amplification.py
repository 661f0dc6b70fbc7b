"""Measures how far a model's own rounding can move its results.

Rounding inside a model acts like a change in the last digits of its weights and feeds. So those are
changed, in the original, and a difference that is no greater than theirs says nothing of a rewrite.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from loopwise.frontends.onnx.writer import write_model
from loopwise.graph import Array, Graph
from loopwise.tools.check.judges import Declined, Run

_TRIALS = 3
_SHAKE = 2.0**-20  # Eight units in the last place of a float32, as a long sum may be off.
_FEWEST_ELEMENTS = 8  # Smaller tensors are scales, exponents or bounds, which must be exact.
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)


class Shaken:
    """Copies of a model whose weights differ in their last digits. They load on first use."""

    def __init__(self, graph: Graph, load: Callable[[bytes], Run]) -> None:
        self._graph, self._load = graph, load
        self._random = np.random.default_rng(0)

    def results(self, feeds: Mapping[str, Array]) -> list[Mapping[str, Any]]:
        """The results of the model itself, then those of each copy that runs."""
        results = []
        try:
            plain, *copies = self._runs
            results.append(plain(feeds))
            for run in copies:
                results.append(run({name: self._shaken(feed) for name, feed in feeds.items()}))
        except Declined:
            pass  # With fewer results, less is put down to rounding.
        return results

    @cached_property
    def _runs(self) -> list[Run]:
        runs = []
        for trial in range(_TRIALS + 1):
            model = write_model(self._graph)
            for tensor in _tensors(model.graph) if trial else ():
                if tensor.data_type in _FLOATS and np.prod(tensor.dims) >= _FEWEST_ELEMENTS:
                    array = self._shaken(numpy_helper.to_array(tensor))
                    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
            runs.append(self._load(model.SerializeToString()))
        return runs

    def _shaken(self, array: Array) -> Array:
        """Whole numbers stay: they count, mask or index."""
        if array.dtype.kind != "f":
            return array
        size = max(_SHAKE, float(np.finfo(array.dtype).eps))
        with np.errstate(all="ignore"):
            moved = array * self._random.uniform(1 - size, 1 + size, array.shape)
            return np.where(array == np.rint(array), array, moved).astype(array.dtype)


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from _tensors(attribute.g)
