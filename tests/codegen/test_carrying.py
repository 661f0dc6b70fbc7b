import loopwise as lw
from tests.support import assert_close, noise, parse, reference


def test_a_last_unit_in_a_scalar_register_is_read_as_a_vector(target):
    units = target.vector_bytes // 4 + 1
    model = parse(
        f"""g (float[7, 1, 3] x, float[1, {units}, {units}] r) => (float[7, 1, 1, {units}] y) {{
            y = RNN <hidden_size = {units}> (x, w, r) }}""",
        w=noise(1, units, 3),
    )
    feeds = {"x": noise(7, 1, 3), "r": noise(1, units, units) / 4}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))
