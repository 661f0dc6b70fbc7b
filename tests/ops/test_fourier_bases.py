import numpy as np
import pytest

import loopwise as lw
from tests.programs import program_of
from tests.support import assert_close, noise, parse, reference


def basis(length, samples=None, offset=0, dtype=np.float64):
    """The cosines and the negated sines, under a window."""
    samples = samples or length
    angles = np.outer(np.arange(length // 2 + 1), offset + np.arange(samples)).astype(dtype)
    angles *= dtype(2 * np.pi / length)
    window = np.hanning(samples + 1)[:-1] + 0.1
    return np.cos(angles) * window, -np.sin(angles) * window


def is_recognised(model, shape):
    sizes = (program_of(model, {"x": shape}, skip=skip).weight_bytes for skip in ("", "fft"))
    return next(sizes) < next(sizes) / 2


def check(model, shape, axis):
    assert is_recognised(model, shape)
    compiled = lw.compile(model)
    for more in (0, 7, 300):
        feeds = {"x": noise(*(n + more * (at == axis) for at, n in enumerate(shape)))}
        assert_close(compiled.run(feeds), reference(model, feeds))


def analysis(weights, attributes="strides = [160]"):
    text = f"g (float[2, 1, T] x) => (float[2, C, U] y) {{ y = Conv <{attributes}> (x, w) }}"
    return parse(text, w=np.float32(weights)[:, None])


@pytest.mark.parametrize(
    "weights",
    [
        np.vstack(basis(400)),
        np.vstack(basis(512, 400)[::-1]),
        np.vstack(basis(512, 320, offset=96)) / 22,
        np.stack(basis(320), 1).reshape(-1, 320),
        np.vstack([each[1:] for each in basis(512)]),
        basis(1024)[0],
        basis(512)[1],
    ],
    ids=["blocks", "sines first", "centred", "interleaved", "no constant", "cosines", "sines"],
)
def test_a_transform_in_a_convolution(weights):
    check(analysis(weights, "strides = [160], pads = [100, 30]"), (2, 1, 1500), 2)


@pytest.mark.parametrize(("stride", "pads"), [(128, [0, 0]), (200, [256, 256]), (512, [3, 0])])
def test_an_inverse_in_a_transposed_convolution(stride, pads):
    plain = np.fft.rfft(np.eye(512)).T
    inverse = np.linalg.pinv(np.vstack([plain.real, plain.imag])).T * np.hanning(512) * 100
    attributes = f"strides = [{stride}], pads = {pads}"
    body = f"y = ConvTranspose <{attributes}> (x, w)"
    text = f"g (float[1, 514, T] x) => (float[1, 1, U] y) {{ {body} }}"
    check(parse(text, w=np.float32(inverse)[:, None]), (1, 514, 3), 2)


@pytest.mark.parametrize("is_inverse", [False, True])
def test_either_way_in_a_matrix_product(is_inverse):
    weights = np.float32(np.vstack(basis(512, 400)))
    weights = weights if is_inverse else weights.T
    text = f"g (float[T, {len(weights)}] x) => (float[T, C] y) {{ y = MatMul(x, w) }}"
    check(parse(text, w=weights), (2, len(weights)), 0)


def test_rows_of_rounding_noise_keep_their_signs():
    """The phase of the highest bin is pi or -pi by this sign."""
    model, feeds = analysis(np.vstack(basis(512))), {"x": noise(2, 1, 4000)}
    ours, theirs = lw.compile(model).run(feeds)["y"][:, -1], reference(model, feeds)["y"][:, -1]
    assert 0 < abs(theirs).max() < 1e-9
    np.testing.assert_array_equal(np.sign(ours), np.sign(theirs))


@pytest.mark.parametrize(
    "weights",
    [
        np.vstack(basis(512, dtype=np.float32)),
        np.vstack(basis(512)) + noise(514, 512) * 1e-6,
        np.vstack(basis(512)) * np.where(np.arange(512) == 5, np.nan, 1),
        np.zeros((514, 512)) + np.eye(514, 512),
    ],
    ids=["rounded angles", "trained", "not a number", "identity"],
)
def test_what_is_only_nearly_a_basis_is_left_alone(weights):
    assert not is_recognised(analysis(weights), (2, 1, 1500))


def test_a_stream_there_and_back():
    weights = np.float32(np.vstack(basis(512)))[:, None]
    body = """s = Conv <strides = [256]> (x, w)  t = Tanh(s)
        y = ConvTranspose <strides = [256]> (t, w)"""
    model = parse(f"g (float[1, 1, T] x) => (float[1, 1, U] y) {{ {body} }}", w=weights)
    x, stream = noise(1, 1, 4096) / 16, lw.stream(model, chunk=256)
    parts = [stream.push({"x": x})["y"], stream.flush()["y"]]
    assert_close({"y": np.concatenate(parts, 2)}, reference(model, {"x": x}))


@pytest.mark.parametrize("is_inverse", [False, True])
def test_frames_whose_length_is_only_known_at_run_time(is_inverse):
    weights = np.float32(np.vstack(basis(512)))
    weights = weights if is_inverse else weights.T
    body = "frames = Slice(x, zero, end, one)  y = MatMul(frames, w)"
    text = f"g (float[2, T] x) => (float[2, C] y) {{ {body} }}"
    model = parse(text, w=weights, zero=[0], one=[1], end=[len(weights)])
    compiled = lw.compile(model)
    for length in (600, 700, 650):
        assert_close(
            compiled.run({"x": noise(2, length)}), reference(model, {"x": noise(2, length)})
        )
