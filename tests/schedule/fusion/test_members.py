import numpy as np
import pytest

from loopwise import pipeline
from loopwise.codegen.program import generate
from loopwise.kernel.program import kernels
from loopwise.kernel.tensors import extent
from loopwise.options import Options
from loopwise.targets.catalog import TARGETS
from loopwise.targets.native import native_target
from tests.support import assert_close, noise, parse, reference


def batched(model, members, target):
    graph = pipeline.prepare(model, Options())
    graph = pipeline.specialize(graph, Options(), {v.name: v.shape for v in graph.inputs}, {}, {})
    return pipeline.schedule(graph, Options(), target, members)


def test_a_product_with_a_vector_gets_tiles_over_members():
    model = parse("g (float[1, 96] x) => (float[1, 256] y) { y = MatMul(x, w) }", w=noise(96, 256))
    (kernel,) = kernels(batched(model, 8, TARGETS["avx512"]).commands)
    assert extent(kernel.tiling.vector) == 256
    assert max(n for axis, n in kernel.tiling.unroll.items() if extent(axis) == 8) >= 4


@pytest.mark.parametrize(
    "body",
    [
        "y = CumSum(x, one)",
        "v, i = TopK(x, three)  y = GatherElements <axis = 1> (x, i)",
        'v, i = TopK(x, three)  y = ScatterElements <axis = 1, reduction = "add"> (x, i, v)',
        "a = Softmax(x)  b = Transpose(x)  y = MatMul(a, b)",
        "a = Unsqueeze(x, last)  y = DFT <axis = 1> (a)",
    ],
)
def test_each_member_gets_the_result_of_a_run_of_its_own(body):
    numbers = {"one": np.array(1), "three": np.array([3]), "last": np.array([-1])}
    model = parse(f"g (float[5, 64] x) => (y) {{ {body} }}", **numbers)
    feeds, target = {"x": noise(8, 5, 64)}, native_target()
    results = generate(batched(model, 8, target), [], target).bind(feeds).call(feeds)
    for x, y in zip(feeds["x"], results["y"], strict=True):
        assert_close({"y": y}, reference(model, {"x": x}))
