import numpy as np
import pytest

import loopwise as lw
from loopwise.graph import Symbol, dims
from loopwise.kernel.builder import AxisTile
from loopwise.kernel.program import Loop, kernels
from loopwise.ops import winograd_plan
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
        ((17,), {0: (4, 5)}, {"pads": [8, 8], "strides": [4]}),
        ((13,), {0: (3, 3)}, {"pads": [2, 0], "strides": [2]}),
        ((4, 5), {0: (3, 2), 1: (4, 2)}, {"pads": [1, 2, 1, 0], "strides": [2, 3]}),
    ],
)
def test_each_kind_of_tile_at_fixed_and_run_time_lengths(kernel, tiles, attributes, monkeypatch):
    chosen = {axis: AxisTile(*tile) for axis, tile in tiles.items()}
    monkeypatch.setattr(winograd_plan._Candidate, "cheapest", lambda *_: chosen)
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


@pytest.mark.parametrize("outside", [np.nan, 1e9])
def test_a_strided_window_ignores_the_taps_that_fill_up_its_phases(outside):
    x, w = noise(1, 32, 2000), noise(32, 32, 17)
    model = convolution_model(x.shape, w, strides=[4])
    assert program_of(model).weight_bytes > w.nbytes
    expected = reference(model, {"x": x})["y"][..., :101]
    x[..., 417:420] = outside  # Just past the window of output 100.
    assert_close({"y": lw.compile(model).run({"x": x})["y"][..., :101]}, {"y": expected})


def own_terms(x, w, pads):
    """In float64: each output, and the sum of the magnitudes of its terms."""
    axes = tuple(range(2, x.ndim))
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *[pads] * len(axes)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], axes)
    summed = (1, *range(x.ndim, windows.ndim)), (1, *axes)
    with np.errstate(invalid="ignore"):
        pair = np.tensordot(windows, w, summed), np.tensordot(abs(windows), abs(w), summed)
    return [np.moveaxis(each, -1, 1) for each in pair]


def assert_own_windows(model, x, w, pads, **options):
    y, (exact, terms) = lw.compile(model, **options).run({"x": x})["y"], own_terms(x, w, pads)
    finite = np.isfinite(terms)
    np.testing.assert_array_equal(y[~finite], exact[~finite])
    rounding = 96 * 2.0**-24  # What a plain sum of half as many terms as the fewest here may lose.
    assert (abs(y[finite] - exact[finite]) <= rounding * terms[finite]).all()


def uses_tiles(model):
    return any(kernel.guard for kernel in kernels(program_of(model).commands))


def eventful(*shape):
    """Noise with each kind of event, at every phase of a tile."""
    x = noise(*shape)
    for at, value in enumerate((1e9, np.nan, np.inf, -np.inf, 3e37, 1e4, 200)):
        x[0, at, ..., 10 + 21 * at] = value
    for at, gain in enumerate((0, 1e-3, 1e6, 0, 1e-20)):
        x[-1, ..., 170 + 41 * at : 190 + 41 * at] *= gain
    x[-1, ..., -9:] = np.nan
    return x


@pytest.mark.parametrize(
    ("leading", "kernel", "pads"),
    [
        ((1, 64), (3,), (1, 1)),
        ((2, 48), (7,), (6, 0)),
        ((1, 32), (11,), (0, 0)),
        ((2, 32, 9), (3, 3), (1, 1)),
    ],
)
def test_an_output_depends_only_on_its_own_window(leading, kernel, pads, target):
    x, w = eventful(*leading, 403), noise(40, leading[1], *kernel) / 16
    model = convolution_model(x.shape, w, pads=np.repeat(pads, len(kernel)).tolist())
    assert uses_tiles(model)
    assert_own_windows(model, x, w, pads)


def test_blocks_and_threads_repair_their_own_tiles():
    x, w = np.tile(eventful(1, 64, 401), 20), noise(64, 64, 3) / 16
    model = convolution_model(x.shape, w, pads=[1, 1])
    commands = program_of(model).commands
    assert any(k.guard for loop in commands if isinstance(loop, Loop) for k in kernels(loop.body))
    assert_own_windows(model, x, w, (1, 1), threads=2)


def test_sparse_activations_keep_to_their_windows():
    x, w = noise(1, 32, 40, 41), noise(32, 32, 3, 3)
    x *= (noise(40, 41) > 0.3) & (x > 0)
    model = convolution_model(x.shape, w, pads=[1] * 4)
    assert uses_tiles(model)
    assert_own_windows(model, x, w, (1, 1))


def test_a_loud_channel_with_faint_weights_hides_no_silence():
    x, w = noise(1, 64, 403), noise(64, 64, 3)
    x[:, 1:, 201:], x[:, 0], w[:, 0] = 0, 1e6, w[:, 0] * 1e-12
    model = convolution_model(x.shape, w)
    assert uses_tiles(model)
    assert_own_windows(model, x, w, (0, 0))


def test_silence_in_a_stream_gives_exactly_the_bias():
    x, w = noise(1, 64, 512), noise(64, 64, 3)
    x[..., 301:] = 0
    stream = lw.stream(convolution_model((1, 64, "T"), w, pads=[2, 0]), chunk=128)
    y = stream.push({"x": x})["y"]
    assert y[..., 302].all()
    assert not y[..., 303:].any()


@pytest.mark.parametrize(
    ("mask", "pads"),
    [
        (np.array([1, 1, 0]), [1, 1]),  # A causal filter, written as a centred one.
        (np.kron(np.eye(2), np.ones((32, 32)))[..., None], [1, 1]),  # Two groups, written as one.
        (np.ones(1), [3, 3]),  # The outer windows are all padding.
    ],
)
def test_it_is_declined_where_a_filter_misses_part_of_a_tile(mask, pads):
    w = (noise(64, 64, 3) * mask).astype(np.float32)
    assert not uses_tiles(convolution_model((1, 64, 400), w, pads=pads))


def test_sums_of_small_integers_are_exact():
    x, w = (noise(1, 64, 400) * 4).round(), noise(64, 64, 3)
    w[7] = (w[7] * 3).round() / 4
    y = lw.compile(convolution_model(x.shape, w)).run({"x": x})["y"]
    np.testing.assert_array_equal(y[:, 7], own_terms(x, w, (0, 0))[0][:, 7])


@pytest.mark.parametrize(
    ("source", "is_used"),
    [
        ("a = Relu(x)", True),
        ("h = Hardmax<axis=2>(x)  a = Identity(h)", False),
        ("b = Greater(x, zero)  a = Cast<to=1>(b)", False),
    ],
)
def test_a_lookup_by_zeros_and_ones_stays_exact(source, is_used):
    text = f"g (float[1, 64, 400] x) => (float[1, 64, ?] y) {{ {source}  y = Conv(a, w) }}"
    assert uses_tiles(parse(text, w=noise(64, 64, 5), zero=np.float32(0))) == is_used


def test_equal_windows_keep_their_tie():
    x, w = np.repeat(noise(1, 64, 1), 400, axis=2), noise(64, 64, 3)
    model = parse(
        """g (float[1, 64, 400] x) => (int64[1, 64, 1] y) {
            a = Conv (x, w)  b = Tanh (a)  y = ArgMax <axis = 2> (b)
        }""",
        w=w / 16,
    )
    assert not lw.compile(model).run({"x": x})["y"].any()


def test_a_tie_in_a_later_stage_is_kept_too():
    x, w = np.repeat(noise(1, 64, 1), 400, axis=2), noise(64, 64, 3)
    model = parse(
        """g (float[1, 64, 400] x, int64[2] parts) => (int64[1, 64, 1] y) {
            a = Conv (x, w)  end = ReduceSum (parts)  b = Slice (a, start, end, axis)
            y = ArgMax <axis = 2> (b)
        }""",
        w=w,
        start=[0],
        axis=[2],
    )
    assert not lw.compile(model).run({"x": x, "parts": np.array([100, 200])})["y"].any()


def test_transformed_weights_share_a_budget(monkeypatch):
    budget, count = 2 << 20, 12
    monkeypatch.setattr(winograd_plan, "_BUDGET", budget)
    weights = {f"w{at}": noise(64, 64, 3, 3, seed=at) for at in range(count)}
    layers = "".join(
        f"x{at + 1} = Conv <pads = [1, 1, 1, 1]> (x{at}, w{at})\n" for at in range(count)
    )
    text = f"g (float[1, 64, 32, 32] x0) => (float[1, 64, 32, 32] x{count}) {{ {layers} }}"
    extra = program_of(parse(text, **weights)).weight_bytes - count * weights["w0"].nbytes
    assert weights["w0"].nbytes < extra <= budget


@pytest.mark.parametrize("length", [400, Symbol("T")])
def test_the_budget_goes_to_the_layers_that_save_most(length, monkeypatch):
    w = noise(64, 64, 3)
    monkeypatch.setattr(winograd_plan, "_BUDGET", 2 * w.nbytes)
    monkeypatch.setattr(winograd_plan, "_LARGEST_SHARE", 1)
    model = parse(
        f"""g (float[1, 64, {length}] x) => (float[1, 64, ?] y) {{
            short = Conv <pads = [1, 1]> (x, w)  more = Concat <axis = 2> (short, x, x, x)
            y = Conv <pads = [1, 1]> (more, w)
        }}""",
        w=w,
    )
    program = program_of(model, {"x": (1, 64, length)}, dict.fromkeys(dims.symbols(length), 400))
    repairs = [kernel for kernel in kernels(program.commands) if kernel.guard is not None]
    assert [each.origins for each in repairs] == [['Conv (giving "y")']]
