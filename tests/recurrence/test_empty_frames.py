import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference


@pytest.mark.parametrize("opset", [13, 18])
def test_a_hoisted_reshape_takes_an_empty_batch(opset):
    model = parse(
        "g (float[T,4,B] x, float[4,B] h) => (float[?,?] last, float[?,?,?] y) {"
        " last, y = Scan<num_scan_inputs=1, body=b (float[4,B] s, float[4,B] f)"
        " => (float[4,B] a, float[?,?] o) { a = Add(s, f)  r = Reshape(f, rows)  o = Tanh(r) }"
        ">(h, x) }",
        opset,
        rows=[-1, 4],
    )
    optimized, compiled = lw.optimize(model), lw.compile(model)
    for batch in (2, 0):
        feeds = {"x": noise(3, 4, batch), "h": noise(4, batch)}
        assert_close(reference(optimized, feeds), reference(model, feeds))
        assert_close(compiled.run(feeds), reference(model, feeds))
