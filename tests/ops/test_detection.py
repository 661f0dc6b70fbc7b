import numpy as np
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference

pytestmark = pytest.mark.filterwarnings("error")  # All of this is native.


def agrees(text, *feeds, opset=19):
    """With several feeds, sizes become run-time ones."""
    model = parse(text, opset)
    compiled = lw.compile(model)
    for each in feeds:
        assert_close(compiled.run(each), reference(model, each))
    return compiled


@pytest.mark.parametrize(("centered", "least"), [(0, ", t"), (1, "")])
def test_non_max_suppression(centered, least):
    text = f"""g (float[B, N, 4] b, float[B, C, N] s, int64[1] k, float[1] o, float[1] t)
        => (int64[K, 3] y) {{
        y = NonMaxSuppression<center_point_box={centered}>(b, s, k, o{least})
    }}"""
    sizes = [(2, 3, 150, 1000), (1, 2, 37, 5), (3, 1, 9, 0), (2, 2, 0, 3)]
    feeds = [
        {"b": np.abs(noise(b, n, 4)), "s": noise(b, c, n).round(1), "k": np.array([k])}
        | {"o": np.float32([0.3]), "t": np.float32([-0.5])}
        for b, c, n, k in sizes
    ]
    agrees(text, *feeds)


@pytest.mark.parametrize("form", ["sorted=1", "sorted=0", "axis=1", "axis=-1, sorted=0"])
def test_unique(form):
    text = f"""g (float[A, B, C] x) => (float[] y, int64[U] i, int64[V] j, int64[U] n) {{
        y, i, j, n = Unique<{form}>(x) }}"""
    shapes = [(2, 9, 2), (1, 3, 70), (2, 40, 2)]
    scale = 1 if "axis" in form else 30
    agrees(
        text, *({"x": (np.abs(noise(*shape)) * scale).astype(int).astype("f")} for shape in shapes)
    )


def test_unique_of_nothing_of_nan_and_of_booleans():
    for kind, x in [
        ("float", np.float32([])),
        ("float", np.float32([np.nan, 1, np.nan])),
        ("bool", np.array([True, False, True])),
    ]:
        y = lw.compile(parse(f"g ({kind}[N] x) => (y) {{ y = Unique(x) }}", 11)).run({"x": x})["y"]
        np.testing.assert_array_equal(y, np.unique(x), strict=True)


def regions(count):
    corners = noise(count, 2) * 8 + 6
    return np.hstack([corners, corners + np.abs(noise(count, 2, seed=1)) * 12])


@pytest.mark.parametrize(
    "form",
    [
        "sampling_ratio=0",
        'sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"',
        'sampling_ratio=1, mode="max"',
    ],
)
def test_roi_align(form):
    text = f"""g (float[2, 3, H, W] x, float[R, 4] r, int64[R] i) => (float[R, 3, 3, 2] y) {{
        y = RoiAlign<output_height=3, output_width=2, spatial_scale=0.5, {form}>(x, r, i) }}"""
    feeds = [
        {"x": noise(2, 3, h, 9), "r": regions(count), "i": np.arange(count) % 2}
        for h, count in [(7, 20), (11, 3)]
    ]
    compiled = agrees(text, *feeds)
    with pytest.raises(lw.FeedError, match="not in the batch"):
        compiled.run(feeds[1] | {"i": np.array([0, 2, 0])})


def test_max_roi_pool():
    text = """g (float[2, 3, 7, 9] x, float[R, 5] r) => (float[R, 3, 3, 2] y) {
        y = MaxRoiPool<pooled_shape=[3, 2], spatial_scale=0.5>(x, r) }"""
    images = np.arange(20, dtype=np.float32)[:, None] % 2
    agrees(text, {"x": noise(2, 3, 7, 9), "r": np.hstack([images, regions(20)])})


def test_deform_conv():
    text = """g (float[N, 6, 7, 8] x, float[4, 3, 3, 2] w, float[N, 36, 4, 7] o, float[4] b,
                 float[N, 18, 4, 7] m) => (float[N, 4, 4, 7] y) {
        y = DeformConv<group=2, offset_group=3, strides=[2, 1], dilations=[1, 2],
                       pads=[1, 0, 1, 1]>(x, w, o, b, m) }"""
    feeds = [
        {"x": noise(n, 6, 7, 8), "w": noise(4, 3, 3, 2), "o": noise(n, 36, 4, 7) * 2}
        | {"b": noise(4), "m": noise(n, 18, 4, 7)}
        for n in (2, 3)
    ]
    agrees(text, *feeds)
