import numpy as np
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference


@pytest.mark.parametrize(
    ("operands", "parts", "onesided"),
    [("fixed", 1, 1), ("fed, length", 1, 0), (", length", 2, 0)],
)
def test_stft(operands, parts, onesided):
    model = parse(
        f"g (float[2,41,{parts}] x, float[12] fed) => (float[?,?,?,?] y)"
        f" {{ y = STFT<onesided={onesided}>(x, step, {operands}) }}",
        step=5,
        length=12,
        fixed=noise(12, seed=1),
    )
    feeds = {"x": noise(2, 41, parts), "fed": noise(12)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))


def test_pytorch_leaves_out_the_last_axis_of_a_real_signal():
    text = "g (float[2,T] x) => (float[?,?,?,?] y) { y = STFT(x, step, window) }"
    model, x = parse(text, step=50, window=noise(120)), noise(2, 420)
    stream = lw.stream(model, chunk=50)
    streamed = np.concatenate([stream.push({"x": x})["y"], stream.flush()["y"]], 1)
    for result in (lw.compile(model).run({"x": x}), {"y": streamed}):
        assert_close(result, reference(model, {"x": x}))


@pytest.mark.parametrize("upper", [0, 1])
def test_trilu(upper):
    model = parse(
        "g (float[2,4,5] x, int64 k) => (float[2,4,5] y, float[4,3] z)"
        f" {{ y = Trilu<upper={upper}>(x, k)  z = Trilu<upper={upper}>(w) }}",
        w=noise(4, 3),
    )
    compiled = lw.compile(model)
    for k in (-9, -1, 0, 2):
        feeds = {"x": noise(2, 4, 5), "k": np.array(k)}
        assert_close(compiled.run(feeds), reference(model, feeds))
