import numpy as np
import pytest

import loopwise as lw
from loopwise.ops import convolution
from loopwise.ops.winograd import Tile
from tests.programs import program_of
from tests.support import assert_close, noise, parse, reference


def convolution_model(shape, weights, tail="Identity(a)", **attributes):
    listed = ", ".join(f"{name} = {values}" for name, values in attributes.items())
    sizes, free = ", ".join(map(str, shape)), ", ".join("?" * len(shape))
    body = f"a = Conv {f'<{listed}>' if listed else ''} (x, w)  y = {tail}"
    return parse(f"g (float[{sizes}] x) => (float[{free}] y) {{ {body} }}", w=weights)


@pytest.mark.parametrize(
    ("kernel", "tiles", "attributes"),
    [
        ((3,), {0: (4, 3)}, {"pads": [1, 1]}),
        ((2,), {0: (4, 2)}, {"pads": [0, 3], "dilations": [2]}),
        ((5,), {0: (4, 5)}, {"pads": [4, 0], "dilations": [3]}),
        ((7,), {0: (4, 4)}, {"pads": [3, 3]}),
        ((11,), {0: (3, 3)}, {"pads": [9, 9], "dilations": [2]}),
        ((3, 3), {0: (4, 3), 1: (2, 3)}, {"pads": [1, 0, 1, 2]}),
        ((3, 7), {0: (3, 3), 1: (4, 4)}, {"pads": [1, 3, 1, 3], "dilations": [2, 1]}),
        ((4, 3), {1: (4, 3)}, {"pads": [2, 1, 0, 1], "strides": [3, 1], "dilations": [2, 1]}),
        ((3, 2), {0: (4, 3)}, {"strides": [1, 2]}),
    ],
)
def test_each_kind_of_tile_at_fixed_and_run_time_lengths(kernel, tiles, attributes, monkeypatch):
    chosen = {axis: Tile(*tile) for axis, tile in tiles.items()}
    monkeypatch.setattr(convolution, "choose_tiles", lambda *_: chosen)
    leading = (2, 9, *[10] * (len(kernel) - 1))
    model = convolution_model((*leading, "T"), noise(19, 9, *kernel), "Relu(a)", **attributes)
    compiled = lw.compile(model)
    for length in (24, 13, 50, 14):
        feeds = {"x": noise(*leading, length)}
        assert_close(compiled.run(feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("shape", "kernel", "pays"),
    [
        ((1, 64, 402), (3,), True),
        ((1, 16, 806), (7,), True),
        ((1, 32, 30, 30), (3, 3), True),
        ((1, 256, 6), (3,), False),
        ((1, 2, 4000), (9,), False),
    ],
)
def test_it_is_used_where_it_pays(shape, kernel, pays):
    model = convolution_model(shape, noise(shape[1], shape[1], *kernel))
    tiled, plain = (program_of(model, skip=skip).weight_bytes for skip in ("", "winograd"))
    assert (tiled > plain) == pays


@pytest.mark.parametrize(("depth", "taps"), [(192, 3), (192, 5), (96, 11)])
def test_it_rounds_little_worse_than_adding_term_by_term(depth, taps):
    x, w = noise(1, depth, 199 + taps), noise(32, depth, taps)
    windows = np.lib.stride_tricks.sliding_window_view(x[0], taps, axis=1)
    exact = np.tensordot(w.astype(float), windows, ((1, 2), (0, 2)))
    terms = (w[:, c, k, None] * windows[c, :, k] for c, k in np.ndindex(depth, taps))
    model = convolution_model(x.shape, w)
    assert program_of(model).weight_bytes > w.nbytes
    assert (lw.compile(model).run({"x": x})["y"] - exact).std() < 1.5 * (sum(terms) - exact).std()
