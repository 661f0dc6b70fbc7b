import numpy as np
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference

STORED = {name: abs(noise(3, seed=at)) for at, name in enumerate("sbmv")}
BODIES = {
    "alone": "y{extras} = BatchNormalization(x, s, b, m, v)",
    "after a convolution": "c = Conv(x, w) y{extras} = BatchNormalization(c, s, b, m, v)",
    "in a loop": """
        rows = Unsqueeze<axes=[0]>(x)
        twice = Concat<axis=0>(rows, rows)
        all = Scan<num_scan_inputs=1, body=step (row) => (z) {{
            z{extras} = BatchNormalization(row, s, b, m, v)
        }}>(twice)
        y = ReduceSum<axes=[0], keepdims=0>(all)
    """,
}
BLANKS = ', "", "", "", ""'


def model(body, extras):
    text = f"g (float[1,3,T] x) => (float[1,3,T] y) {{ {BODIES[body].format(extras=extras)} }}"
    return parse(text, 11, w=noise(3, 3, 1), **STORED)


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("skip", [(), ("all",)])
def test_blank_outputs_do_not_mean_training(body, skip):
    feeds = {"x": noise(1, 3, 9)}
    expected = reference(model(body, ""), feeds)
    assert_close(lw.compile(model(body, BLANKS), skip=skip).run(feeds), expected)
    assert_close(reference(lw.optimize(model(body, BLANKS), skip=skip), feeds), expected)


def test_they_do_not_keep_it_from_streaming():
    feeds, stream = {"x": noise(1, 3, 9)}, lw.stream(model("alone", BLANKS), chunk=3)
    y = np.concatenate([stream.push(feeds)["y"], stream.flush()["y"]], 2)
    assert_close({"y": y}, reference(model("alone", ""), feeds))


@pytest.mark.parametrize("body", BODIES)
def test_outputs_that_are_named_but_unread_do(body):
    training, feeds = model(body, ", p, q, r, t"), {"x": noise(1, 3, 9)}
    expected = reference(training, feeds)
    assert_close(lw.compile(training).run(feeds), expected)
    assert_close(reference(lw.optimize(training), feeds), expected)
