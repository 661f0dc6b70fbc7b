import numpy as np
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference

ATAN2 = """
    zero = Constant <value_float = 0.0> ()  pi = Constant <value_float = 3.14159274> ()
    slope = Div (im, re)  angle = Atan (slope)  forth = Add (angle, pi)  back = Sub (angle, pi)
    above = Greater (im, zero)  left = Less (re, zero)
    turned = Where (above, forth, back)  y = Where (left, turned, angle)
"""


def phase_model(length, sign=1):
    return parse(
        f"""g (float[1, T] x) => (float[1, ?, ?] y) {{
            z = STFT (x, length, window, length)
            re = Gather <axis = 3> (z, first)  part = Gather <axis = 3> (z, second)
            im = Mul (part, sign)
            {ATAN2}
        }}""",
        length=np.int64(length),
        window=np.ones(length, np.float32),
        first=np.int64(0),
        second=np.int64(1),
        sign=np.float32(sign),
    )


def signal_and_spectra(length):
    x = noise(1, 24, length)
    x[:, 5:9] = 0
    return x.reshape(1, -1), np.fft.rfft(x.astype(float)) + 0  # Zeros are positive, as in PyTorch.


@pytest.mark.parametrize("skip", [None, "all"])
@pytest.mark.parametrize("length", [20, 400, 1042])
def test_real_bins_and_silence_have_the_phases_of_atan2(length, skip):
    x, spectra = signal_and_spectra(length)
    phases = lw.compile(phase_model(length), skip=skip).run({"x": x})["y"]
    assert (phases[..., -1] > 3).any()
    np.testing.assert_allclose(phases, np.angle(spectra), atol=1e-3)


def test_a_conjugate_keeps_the_sign_of_its_zeros():
    x, spectra = signal_and_spectra(20)
    phases = lw.compile(phase_model(20, sign=-1)).run({"x": x})["y"]
    np.testing.assert_allclose(phases, -np.angle(spectra), atol=1e-3)


def test_streams_and_optimized_files_give_the_same_phases():
    (x, spectra), model = signal_and_spectra(20), phase_model(20)
    streamed = lw.stream(model, time={"x": 1}, chunk=40).push({"x": x})
    for results in (streamed, lw.compile(lw.optimize(model)).run({"x": x})):
        np.testing.assert_allclose(results["y"], np.angle(spectra), atol=1e-3)


def test_other_operands_follow_the_file():
    model = parse(f"g (float[3] im, float[3] re) => (float[3] y) {{ {ATAN2} }}")
    feeds = {"im": np.float32([0, 0, 1]), "re": np.float32([-1, 0, -1])}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))


def test_streaming_onnx_holds_the_function_too():
    (x, spectra), model = signal_and_spectra(20), phase_model(20)
    streaming = lw.compile(lw.to_streaming(model, time={"x": 1}, chunk=x.size))
    states = (each for each in streaming.inputs if each.name.startswith("stream.state."))
    feeds = {each.name: np.zeros(each.shape, each.dtype) for each in states}
    phases = streaming.run(feeds | {"x": x, "stream.frames": x.size})["y"]
    np.testing.assert_allclose(phases, np.angle(spectra), atol=1e-3)
