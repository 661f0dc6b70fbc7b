"""The ONNX project's own node tests, for every operator that has a definition here."""

from functools import cache

import numpy as np
import pytest

import loopwise as lw
from loopwise.graph.types import DTYPE_OF_CODE
from loopwise.ops import OPERATORS
from tests.node_cases import as_array, node_cases
from tests.support import assert_close

# This case divides by taps beyond the padded input. ONNX Runtime and PyTorch leave them out too.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
SHARDS = 8


@cache
def standard_cases():
    return [case for case in node_cases() if is_ours(case)]


def is_ours(case):
    graph = case.model.graph
    types = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    is_defined = len(graph.node) == 1 and graph.node[0].op_type in OPERATORS
    is_defined &= case.model.opset_import[0].version >= 7
    is_random = any(word in case.name for word in ("random", "bernoulli", "training_dropout"))
    return (
        is_defined and types <= DTYPE_OF_CODE.keys() and not is_random and case.name not in DISPUTED
    )


@pytest.mark.xdist_group("standard")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_standard_cases(shard):
    cases = standard_cases()[shard::SHARDS]
    assert len(cases) > 50
    for case in cases:
        graph = case.model.graph
        for inputs, outputs in case.data_sets:
            feeds = {i.name: as_array(x) for i, x in zip(graph.input, inputs, strict=True)}
            expected = {o.name: as_array(y) for o, y in zip(graph.output, outputs, strict=True)}
            try:
                results = lw.compile(case.model).run(feeds)
                for name in [name for name in expected if expected[name].dtype == np.float16]:
                    np.testing.assert_allclose(
                        results.pop(name), expected.pop(name), case.rtol, case.atol
                    )
                assert_close(results, expected)
            except Exception as error:
                error.add_note(case.name)
                raise
