import warnings

import numpy as np
import onnx
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference

X = noise(4, 3)
LISTS = parse(
    """g (float[4, 3] x, int64 i) => (float[4, 3] y, float[4, 3] e) {
        e = Exp(x)
        t = Tanh(x)
        s = SequenceConstruct(e, t, w)
        r = SequenceErase(s, i)
        a = SequenceAt(r, i)
        y = Mul(a, w)
    }""",
    w=noise(4, 3, seed=1),
)


def mixed(model, names, **options):
    with pytest.warns(lw.ReferenceWarning, match=names):
        return lw.compile(model, **options)


def test_arithmetic_around_a_sequence_stays_native():
    model = mixed(LISTS, "SequenceErase")
    for i in (0, 1):
        feeds = {"x": X, "i": np.array(i)}
        assert_close(model.run(feeds), reference(LISTS, feeds))
    plan = lw.plan(LISTS)
    (slow,) = plan.reference_stages
    assert plan.kernels and "onnx.reference" in str(plan)
    assert not any(name in slow for name in ("Exp", "Tanh", "Mul"))
    with pytest.raises(lw.FeedError, match="SequenceErase"):
        model.run({"x": X, "i": 7})


def test_strings_and_sequences_as_feeds():
    text = """g (string[N] s, seq(float[3]) q) => (string[N] t, float[K] y) {
        t = StringConcat(s, s) y = ConcatFromSequence<axis=0>(q) }"""
    model = mixed(parse(text, 20), "StringConcat")
    results = model.run({"s": ["a", "bc"], "q": list(X)})
    assert results["t"].tolist() == ["aa", "bcbc"]
    np.testing.assert_array_equal(results["y"], X.ravel())
    assert "StringConcat" in str(lw.plan(parse(text, 20)))
    for wrong in ({"s": ["a"], "q": X}, {"s": ["a"], "q": [X.astype(float)]}, {"s": [1], "q": []}):
        with pytest.raises(lw.FeedError, match="The feed for"):
            model.run(wrong)


def test_weights_of_a_rare_type_are_converted_at_load():
    model = parse("g (float[4, 3] x) => (float[4, 3] y) { v = Cast<to=1>(w) y = Mul(x, v) }")
    weights = onnx.helper.make_tensor("w", onnx.TensorProto.BFLOAT16, [3], [1, 2, 0.5])
    model.graph.initializer.append(weights)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(lw.compile(model).run({"x": X})["y"], X * [1, 2, 0.5])


def test_an_old_opset_broadcasts_along_its_axis():
    text = "g (float[3, 3] x, float[3] b) => (float[3, 3] y) { y = Add<broadcast=1, axis=0>(x, b) }"
    y = lw.compile(parse(text, 6)).run({"x": X[:3], "b": X[3]})["y"]
    np.testing.assert_array_equal(y, X[:3] + X[3, :, None])


def test_only_what_neither_side_knows_is_named():
    text = "g (float[3] x) => (y) { s = SequenceConstruct(x) a = Foo(s) y = my.Bar(a) }"
    with pytest.raises(lw.UnsupportedError, match=r"(?s)Foo.*my\.Bar") as caught:
        lw.compile(parse(text))
    assert "Sequence" not in str(caught.value)


@pytest.mark.parametrize("made", ["Optional(x)", "Optional<type=float[4, 3]>()"])
def test_optionals(made):
    model = parse(f"""g (float[4, 3] x) => (float[4, 3] y) {{
        o = {made}
        has = OptionalHasElement(o)
        y = If(has) <then_branch=t () => (float[4, 3] u) {{ u = OptionalGetElement(o) }},
                     else_branch=e () => (float[4, 3] v) {{ v = Neg(x) }}>
    }}""")
    assert_close(mixed(model, "Optional").run({"x": X}), reference(model, {"x": X}))
