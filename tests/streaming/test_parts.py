"""A refusal lists every blocker, and names a part that does stream."""

import re

import pytest

import loopwise as lw
from tests.streaming.test_operators import model
from tests.support import noise

SIGNAL = "float[1,2,T] x"
NORMALIZED = "[mean] m = ReduceMean(a, third)  b = Sub(a, m)"


def refusal(source):
    with pytest.raises(lw.StreamError) as caught:
        lw.to_streaming(source)
    return str(caught.value)


def advised(message):
    return eval(f"dict({re.search(r'part that streams.*?: (.*).$', message)[1]})")


def test_each_blocker_has_advice_of_its_own():
    message = refusal(
        model(f"a = Relu(x)  {NORMALIZED}  [sum] y = CumSum<reverse=1>(b, two)", SIGNAL)
    )
    assert re.search(r'(?s)"mean".*running or windowed.*"sum".*Run it forwards', message)


def test_layers_that_are_refused_alike_are_told_once():
    layers = " ".join(f"[s{i}] v{i + 1} = Softmax(v{i})" for i in range(9))
    message = refusal(model(f"v0 = Relu(x)  {layers}  y = Relu(v9)", SIGNAL))
    assert message.count("normalizes") == 1
    assert "and 5 more" in message


@pytest.mark.parametrize(("front", "back", "option"), [(30, 2, "outputs"), (2, 30, "inputs")])
def test_the_part_with_more_weights_is_named(front, back, option):
    source = model(
        "c = Conv(x, w)  a = Relu(c)  b = Softmax(a)  y = Conv(b, u)",
        SIGNAL,
        w=noise(2, 2, front),
        u=noise(2, 2, back),
    )
    keywords = advised(refusal(source))
    assert keywords[option] == ["a" if option == "outputs" else "b"]
    assert lw.stream(source, **keywords).latency == 29


def test_a_statistic_can_be_fed_instead():
    source = model(f"a = Conv(x, w)  {NORMALIZED}  y = Conv(b, w)", SIGNAL, w=noise(2, 2, 3))
    assert advised(refusal(source)) == {"inputs": ["m"], "time": {"x": 2}}


def test_an_output_without_time_can_be_left_out():
    source = model("y = Relu(x)  n = Shape(x)", SIGNAL, "float[?,?,?] y, int64[3] n")
    assert advised(refusal(source)) == {"outputs": ["y"]}
