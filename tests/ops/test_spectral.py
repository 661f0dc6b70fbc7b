import numpy as np
import pytest

import loopwise as lw
from tests.ops.comparisons import check, run, standard
from tests.support import noise, parse


@pytest.mark.parametrize("length", [1, 15, 400, 521])
@pytest.mark.parametrize(
    ("parts", "onesided", "inverse"), [(1, 1, 0), (2, 0, 0), (2, 0, 1), (2, 1, 1)]
)
def test_dft(length, parts, onesided, inverse):
    operands = [noise(2, 300, parts) * 30, length]
    check("DFT", operands, fixed=[1], onesided=onesided, inverse=inverse, against=standard)


def test_dft_on_other_axes_and_changing_shapes():
    check("DFT", *([noise(2, 12, n, 1)] for n in (3, 5)), opset=17, onesided=1)
    check("DFT", *([noise(n, 2, 3, 2), None, 0] for n in (8, 9)), fixed=[2])


@pytest.mark.parametrize(
    ("parts", "onesided", "inverse"), [(1, 1, 0), (1, 0, 0), (2, 0, 0), (2, 0, 1), (2, 1, 1)]
)
def test_dft_of_any_length_takes_one_compile(parts, onesided, inverse, compiles):
    settings = {"onesided": onesided, "inverse": inverse, "against": standard}
    check("DFT", *([noise(2, n, parts)] for n in (9, 17, 2, 3, 64, 65, 400)), **settings)
    check("DFT", *([noise(2, 30, parts), n] for n in (9, 17, 2, 30, 64, 129)), **settings)
    check("DFT", *([noise(2, n, parts), 32] for n in (9, 17, 32, 50)), fixed=[1], **settings)
    assert compiles() == 6


def test_dft_of_a_run_time_length_keeps_silence_and_real_bins_exact():
    model = parse("g (float[2, T, 1] x) => (float[2, U, 2] y) { y = DFT <onesided = 1> (x) }")
    compiled, x = lw.compile(model), noise(2, 40, 1) * np.float32([0, 1])[:, None, None]
    compiled.warm({"x": noise(2, 7, 1)})
    y = compiled.run({"x": x})["y"]
    assert not y[0].any() and not y[1, [0, -1], 1].any() and not np.signbit(y[0]).any()


def test_a_long_dft_needs_no_square_basis():
    check("DFT", [noise(1, 1 << 17, 1)], onesided=1, against=standard)


@pytest.mark.parametrize("sizes", [(80, 400, 16000, 0, 8000), (40, 1024, 22050, 20, 7600)])
def test_mel_weight_matrix(sizes):
    operands = [*sizes[:3], *map(np.float32, sizes[3:])]
    check("MelWeightMatrix", operands, fixed=range(5))


def test_mel_edges_are_checked():
    with pytest.raises(lw.LoopwiseError, match="half of its sample rate"):
        run("MelWeightMatrix", [8, 16, 8000, np.float32(0), np.float32(6000)])


def test_stft_of_long_frames():
    sets = [[noise(2, n, 1), 700, noise(2048)] for n in (2048, 5000, 9000)]
    check("STFT", *sets, fixed=[1, 2])
