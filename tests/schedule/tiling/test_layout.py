import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference


@pytest.mark.parametrize(("width", "gaps"), [(1024, 16), (1040, 0)])
def test_rows_that_would_share_a_cache_set_get_a_gap(width, gaps, target):
    text = "g (float[16, 8] x) => (float[16, 64] y) { a = MatMul(x, u)  y = MatMul(a, w) }"
    model, feeds = parse(text, u=noise(8, width), w=noise(width, 64)), {"x": noise(16, 8)}
    assert lw.plan(model, skip="block").arena_bytes == 16 * width * 4 + gaps * 64
    assert_close(lw.compile(model, skip="block").run(feeds), reference(model, feeds))


@pytest.mark.parametrize("rows", [5, 9, 13, 17])
def test_a_tile_with_more_rows_than_lanes_is_transposed(rows, target):
    text = (
        f"g (float[{rows}, 24] x) => (float[16, {rows}] y) {{ a = MatMul(x, w)  y = Transpose(a) }}"
    )
    model, feeds = parse(text, w=noise(24, 16)), {"x": noise(rows, 24)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))
