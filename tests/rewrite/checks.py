"""What every optimized model must satisfy."""

from collections import Counter

import numpy as np
import onnx

import loopwise as lw
from loopwise.frontends.onnx.writer import write_model
from loopwise.graph import verify
from loopwise.options import Options
from loopwise.tools.optimize import optimize_graph, prepared_graph
from tests.support import assert_close, reference


def feeds_for(model, size):
    """Floats from N(0, 1), integers from 0 to 2, and `size` for each open dimension."""
    random = np.random.default_rng(size)
    feeds = {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = [dim.dim_value if dim.HasField("dim_value") else size for dim in tensor.shape.dim]
        high = 2 if dtype.kind == "b" else 3
        drawn = (
            random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, high, shape)
        )
        feeds[info.name] = np.asarray(drawn).astype(dtype)
    return feeds


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def operators(model):
    """The operators of a model and its subgraphs, sorted and joined by spaces."""
    return " ".join(sorted(Counter(node.op_type for node in all_nodes(model.graph)).elements()))


def checked(model, sizes=(3, 5), **options):
    """`lw.optimize`, with its guarantees asserted."""
    before = model.SerializeToString()
    result = lw.optimize(model, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result)
    for field in ("input", "output"):
        assert getattr(result.graph, field) == getattr(model.graph, field)
    assert result.opset_import == model.opset_import
    for size in sizes:
        feeds = feeds_for(model, size)
        assert_close(reference(result, feeds), reference(model, feeds))

    transforms = options.pop("transforms", ())
    graph = prepared_graph(model, Options.of(**options))
    optimize_graph(graph, Options.of(**options), transforms)
    verify(graph)
    assert write_model(graph).SerializeToString() == result.SerializeToString()
    return result
