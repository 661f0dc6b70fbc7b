import pytest

import loopwise as lw
from tests.support import noise, parse


def behind(producer, shape):
    text = f"""g (float[T, 1, 4] x) => (float[?, ?] y) {{
        h = {producer}
        active = Relu(h)
        [view] y = Reshape(active, shape)
    }}"""
    gates = 24 if "LSTM" in producer else 18
    return parse(text, w=noise(1, gates, 4), r=noise(1, gates, 6), shape=shape)


@pytest.mark.parametrize("op_type", ["GRU", "LSTM"])
@pytest.mark.parametrize(
    "use",
    [
        lambda model: lw.compile(model).run({"x": noise(7, 1, 4)}),
        lambda model: lw.compile(model, shapes={"x": (7, 1, 4)}),
        lambda model: lw.stream(model, time={"x": 0}, chunk=2),
    ],
)
def test_the_error_names_the_reshape_and_the_way_out(op_type, use):
    model = behind(f"{op_type} <hidden_size = 6> (x, w, r)", [5, 6])
    with pytest.raises(lw.LoopwiseError, match=rf'(?s)Reshape "view".*{op_type}.*lw\.from_torch'):
        use(model)


@pytest.mark.parametrize(
    ("producer", "shape"), [("Neg(x)", [5, 4]), ("GRU <hidden_size = 6> (x, w, r)", [-1, 5])]
)
def test_another_reshape_is_not_blamed_on_the_exporter(producer, shape):
    with pytest.raises(lw.ModelError, match="Check the shapes"):
        lw.compile(behind(producer, shape)).run({"x": noise(7, 1, 4)})


def test_a_length_that_is_baked_into_arithmetic():
    text = """g (float[T, 1, 4] x) => (float[?, ?] y) {
        h = GRU <hidden_size = 6> (x, w, r)  n = Shape <end = 1> (x)  width = Div(traced, n)
        shape = Concat <axis = 0> (n, width)  [view] y = Reshape <allowzero = 1> (h, shape) }"""
    model = parse(text, w=noise(1, 18, 4), r=noise(1, 18, 6), traced=[5 * 6])
    with pytest.raises(lw.UnsupportedError, match=r'(?s)Reshape "view".*GRU.*lw\.from_torch'):
        lw.stream(model, time={"x": 0})


def test_a_traced_length_with_no_recurrence():
    with pytest.raises(lw.UnsupportedError, match=r'(?s)Reshape "view".*tracing.*lw\.from_torch'):
        lw.stream(behind("Neg(x)", [5, 4]), time={"x": 0})
