"""Models of one node, and their comparison with ONNX Runtime."""

import warnings

import numpy as np
import pytest
from onnx import helper

import loopwise as lw
from tests.support import assert_close, reference

ML = "ai.onnx.ml"


def strings(items):
    return np.array(items, object)


def one_node(op_type, feeds, *, outputs=1, ml=3, opset=21, types=None, **attributes):
    """`ml` is the opset of `ai.onnx.ml`, or None for an operator of the default domain."""
    results = [f"y{slot}" for slot in range(outputs)]
    node = helper.make_node(op_type, feeds, results, domain=ML if ml else "", **attributes)
    types = types or {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), None)
        for name, x in feeds.items()
    }
    inputs = [helper.make_value_info(*pair) for pair in types.items()]
    graph = helper.make_graph(
        [node], "g", inputs, map(helper.make_empty_tensor_value_info, results)
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(ML, ml or 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def compiled(model, **options):
    with warnings.catch_warnings(action="ignore", category=lw.ReferenceWarning):
        return lw.compile(model, **options)


def assert_same(actual, expected):
    """As `assert_close`, and for sequences, maps and empty optionals too."""
    if isinstance(expected, np.ndarray):
        assert_close({"y": actual}, {"y": expected})
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list):
        assert type(actual) is list
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert actual is None
    else:
        assert_same(np.array(actual), np.array(expected))


def refuses(op_type, *operands, **keywords):
    feeds = {f"x{slot}": x for slot, x in enumerate(operands)}
    with pytest.raises(lw.UnsupportedError, match=f"Cannot run {op_type}"):
        compiled(one_node(op_type, feeds, **keywords))


def agrees(op_type, *operands, **keywords):
    feeds = {f"x{slot}": x for slot, x in enumerate(operands)}
    model = one_node(op_type, feeds, **keywords)
    assert_same(compiled(model).run(feeds), reference(model, feeds))
