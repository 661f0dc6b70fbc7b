import numpy as np
import pytest

import loopwise as lw
from loopwise.frontends.onnx.writer import write_model
from tests.support import assert_close, noise, reference


def test_arithmetic_and_constants_of_other_types():
    b, data, matrix = lw.Builder(), noise(3, 2), noise(3, 3).astype(np.float64)
    x = b.input("x", [3, 2])
    y = b.op("LeakyRelu", 1 - matrix @ x / 2, alpha=1) * -x
    expected = ((1 - matrix @ data / 2) * -data).astype(np.float32)
    assert_close(reference(write_model(b.build(y=y)), {"x": data}), {"y": expected})


def test_a_graph_does_not_change_with_its_builder_or_its_arrays():
    b, scale = lw.Builder(), np.ones(2, np.float32)
    y = b.input("x", [2]) * scale
    first = b.build(y=y)
    scale[:] = 5
    b.build(z=y + 1)
    assert_close(reference(write_model(first), {"x": noise(2)}), {"y": noise(2)})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.op("Tan_h", x), 'Did you mean "Tanh"'),
        (lambda b, x: b.op("Tanh", x, x), "cannot take 2 inputs"),
        (lambda b, x: b.op("Softmax", x, axes=1), 'no attribute "axes"'),
        (lambda b, x: b.op("Softmax", x, axis=object()), "malformed"),
        (lambda b, x: x @ noise(3, 3), "must be equal"),
        (lambda b, x: x + "text", "does not hold numbers"),
        (lambda b, x: x + lw.Builder().input("z", [1]), "another builder"),
        (lambda b, x: b.past(x, 0), "1 or more steps"),
        (lambda b, x: b.past(x, 1, noise(3)), "must be equal"),
        (lambda b, x: b.input("x", [1]), "already an input"),
        (lambda b, x: b.input("z", [-1]), "cannot have a size"),
        (lambda b, x: b.define(x, x), "no open forward reference"),
        (lambda b, x: b.define(b.forward("h", ["T", 5]), x), "types differ"),
        (lambda b, x: b.build(y=b.forward("h", [1])), 'not defined: "h"'),
        (lambda b, x: b.build(), "no outputs"),
        (lambda b, x: b.build(x=-x), "name of an input"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    b = lw.Builder()
    with pytest.raises(lw.ModelError, match=message):
        mistake(b, b.input("x", ["T", 2]))
