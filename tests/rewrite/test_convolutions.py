import numpy as np
import pytest

import loopwise as lw
from loopwise import pipeline
from loopwise.options import Options
from tests.support import assert_close, noise, parse, reference

OVER_TIME = (8, 1, 1, 25)


def pair(first, second, shape, scale=1):
    text = f"""g (float[2,1,6,T] x) => (float[2,?,?,?] y) {{
        a = Conv{first}(x, v, b)  y = Conv{second}(a, w, c) }}"""
    weights = {"v": noise(*OVER_TIME), "b": noise(8) * np.float32(scale), "w": noise(*shape)}
    return parse(text, **weights, c=noise(shape[0], seed=1))


@pytest.mark.parametrize(
    ("model", "filters"),
    [
        (pair("<pads=[0,12,0,12]>", "", (4, 8, 6, 1)), [(4, 1, 6, 25)]),
        (pair("<pads=[1,3,0,0]>", "<strides=[1,3]>", (4, 8, 2, 3)), [(4, 1, 2, 27)]),
        (pair("<pads=[0,12,0,12]>", "<group=8>", (16, 1, 6, 1)), [(16, 1, 6, 1), (16, 1, 1, 25)]),
        (pair("", "<pads=[0,1,0,1]>", (4, 8, 6, 3)), None),
        (pair("<pads=[1,0,0,0]>", "<group=8>", (16, 1, 6, 1)), None),
        (pair("", "<group=8>", (8, 1, 6, 2)), None),
        (pair("<strides=[1,2]>", "", (4, 8, 6, 1)), None),
        (pair("", "", (64, 8, 6, 1)), None),
        (pair("", "", (4, 8, 6, 1), scale=1e6), None),
    ],
)
def test_a_pair_is_rewritten_only_where_that_is_exact_and_pays(model, filters):
    feeds, options = {"x": noise(2, 1, 6, 70)}, Options()
    source = pipeline.prepare(model, options)
    graph = pipeline.specialize(source, options, {"x": (2, 1, 6, 70)}, {}, {})
    before = [OVER_TIME, tuple(model.graph.initializer[2].dims)]
    assert [node.input(1).shape for node in graph.nodes()] == (filters or before)
    expected = reference(model, feeds)
    assert_close(lw.compile(model).run(feeds), expected)
    stream = lw.stream(model, time={"x": 3})
    assert_close({"y": np.concatenate([stream.push(feeds)["y"], stream.flush()["y"]], 3)}, expected)
