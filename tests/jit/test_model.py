import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import loopwise as lw
from tests.support import assert_close, noise, parse, reference

LAYER = parse(
    "g (float[N, 8] x, float gain) => (float[N, 5] y, float[N, 8] echo) {"
    "  a = MatMul(x, w)  y = Mul(a, gain)  echo = Identity(x) }",
    w=noise(8, 5),
)
FEEDS = {"x": noise(6, 8), "gain": np.array(2, np.float32)}


@pytest.fixture(scope="module")
def layer():
    return lw.compile(LAYER)


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    onnx.save(LAYER, tmp_path / "binary.onnx")
    text = onnx.printer.to_text(LAYER)
    (tmp_path / "text.onnxtxt").write_text(text, encoding="utf-8-sig")
    paths = [tmp_path / "binary.onnx", str(tmp_path / "text.onnxtxt")]
    for source in (*paths, LAYER.SerializeToString(), text):
        assert_close(lw.compile(source).run(FEEDS), reference(LAYER, FEEDS))


def test_later_changes_to_the_source_do_not_reach_the_model():
    source = onnx.ModelProto.FromString(LAYER.SerializeToString())
    compiled = lw.compile(source)
    assert source == LAYER
    source.graph.initializer[0].raw_data = bytes(160)
    assert_close(compiled.run(FEEDS), reference(LAYER, FEEDS))


def unaligned(array):
    shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        unaligned,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: x.astype(">f4"),
        lambda x: pickle.loads(pickle.dumps(x)),
        np.ma.masked_array,
        np.ndarray.tolist,
    ],
)
def test_feeds_in_any_form_just_work(layer, form):
    layer.run(FEEDS)
    assert_close(layer.run({"gain": 2, "x": form(FEEDS["x"])}), reference(LAYER, FEEDS))


def test_results_belong_to_the_caller(layer):
    first = layer.run(FEEDS)
    layer.run({**FEEDS, "x": noise(6, 8, seed=1)})
    assert_close(first, reference(LAYER, FEEDS))
    assert first["echo"].flags.owndata
    assert not np.shares_memory(first["echo"], FEEDS["x"])


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": FEEDS["x"]}, 'No feed was given for "gain"'),
        ({"xx": FEEDS["x"], "gain": 1}, 'no input "xx". Did you mean "x"'),
        ({**FEEDS, "extra": 1}, 'no input "extra"'),
        ({**FEEDS, "x": noise(6, 7)}, "Axis 1 must have size 8, not 7"),
        ({**FEEDS, "x": noise(48)}, "needs 2 dimensions"),
        ({**FEEDS, "x": FEEDS["x"].astype(np.float64)}, r"astype\(np.float32\)"),
        ({**FEEDS, "x": FEEDS["x"].view(np.int32)}, "is int32"),
        ({**FEEDS, "x": [[1], [1, 2]]}, "not an array"),
        ({**FEEDS, "x": None}, "is object"),
        ([FEEDS["x"]], "must be a dictionary"),
    ],
)
def test_bad_feeds_are_named(layer, feeds, message):
    layer.run(FEEDS)
    with pytest.raises(lw.FeedError, match=message):
        layer.run(feeds)


def test_new_lengths_cost_no_compile_and_bounded_memory():
    compiled = lw.compile(LAYER)
    for rows in (3, *range(40)):
        feeds = {**FEEDS, "x": noise(rows, 8)}
        assert_close(compiled.run(feeds), reference(LAYER, feeds))
    assert len(compiled._variants.compiled) == 2
    assert len(compiled._bindings) <= 8


def test_general_code_checks_what_it_assumed():
    model = parse("g (float[N] a, float[M] b) => (float[K] y) { y = Add(a, b) }")
    compiled = lw.compile(model)
    for left, right in ((2, 2), (5, 5), (1, 4), (7, 1), (9, 9)):
        feeds = {"a": noise(left), "b": noise(right, seed=1)}
        assert_close(compiled.run(feeds), {"y": feeds["a"] + feeds["b"]})
    with pytest.raises(lw.LoopwiseError, match="sizes 3 and 4 do not broadcast"):
        compiled.run({"a": noise(3), "b": noise(4)})


def test_an_input_that_is_too_short_is_an_error():
    model = parse("g (float[1, 1, T] x) => (float[1, 1, U] y) { y = Conv(x, w) }", w=noise(1, 1, 9))
    compiled = lw.compile(model)
    for length in (20, 30):
        compiled.run({"x": noise(1, 1, length)})
    with pytest.raises(lw.LoopwiseError, match="too short"):
        compiled.run({"x": noise(1, 1, 4)})


def test_shapes_and_constants():
    compiled = lw.compile(LAYER, shapes={"x": [6, None]}, constants={"gain": 2})
    assert [each.name for each in compiled.inputs] == ["x"]
    assert_close(compiled.run({"x": FEEDS["x"]}), reference(LAYER, FEEDS))
    with pytest.raises(lw.FeedError, match="fixed by `constants`"):
        compiled.run(FEEDS)
    with pytest.raises(lw.FeedError, match="must have size 6"):
        compiled.run({"x": noise(5, 8)})


@pytest.mark.parametrize(
    "options",
    [
        {"shapes": {"z": [1]}},
        {"shapes": {"x": [1]}},
        {"shapes": {"x": [1, 9]}},
        {"shapes": {"x": [-1, 8]}},
        {"shapes": [1, 8]},
        {"constants": {"gain": [1, 2]}},
        {"constants": {"gain": "loud"}},
        {"skip": {"fuze"}},
        {"threads": 0},
    ],
)
def test_bad_options(options):
    with pytest.raises(lw.OptionError):
        lw.compile(LAYER, **options)


def test_an_initializer_that_is_an_input_can_be_overridden():
    model = parse(
        "g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=np.float32([2, 3])
    )
    compiled, x = lw.compile(model), np.float32([1, 1])
    assert compiled.run({"x": x})["y"].tolist() == [2, 3]
    assert compiled.run({"x": x, "w": np.float32([5, 6])})["y"].tolist() == [5, 6]
    assert compiled.run({"x": x})["y"].tolist() == [2, 3]


def test_a_shape_may_come_from_a_feed():
    compiled = lw.compile(
        parse("g (float[6] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }")
    )
    for shape in ((2, 3), (3, 2), (2, 3)):
        assert compiled.run({"x": noise(6), "s": np.array(shape)})["y"].shape == shape


def test_all_unsupported_operators_are_named_at_load():
    model = parse("g (float[N] x) => (float[N] y) { a = acme.Warp(x)  y = acme.Fold(a) }")
    with pytest.raises(lw.UnsupportedError, match=r"(?s)acme\.Warp.*acme\.Fold"):
        lw.compile(model)


@pytest.mark.parametrize("index", [4, -5, 2**62])
@pytest.mark.parametrize("body", ["y = Gather(x, i)", "j = Reshape(i, s)  y = ScatterND(x, j, u)"])
def test_indexes_from_data_are_checked(body, index):
    model = parse(f"g (float[4] x, int64[2] i) => (float[N] y) {{ {body} }}", s=[2, 1], u=noise(2))
    compiled, good = lw.compile(model), {"x": noise(4), "i": np.array([3, -4])}
    with pytest.raises(lw.FeedError, match=r'out of range: "[ij]"'):
        compiled.run({**good, "i": np.array([0, index])})
    assert_close(compiled.run(good), reference(model, good))


@pytest.mark.parametrize("size", [0, 4])
def test_a_constant_index_into_a_constant_is_checked(size):
    model = parse("g () => (float[2] y) { y = Gather(table, i) }", table=noise(size), i=[0, 9])
    with pytest.raises(lw.FeedError, match="out of range"):
        lw.compile(model).run({})


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_by_zero_is_an_error(op):
    model = parse(f"g (int64[3] a, int64[3] b) => (int64[3] y) {{ y = {op}(a, b) }}")
    with pytest.raises(lw.FeedError, match="by zero"):
        lw.compile(model).run({"a": [1, 2, 3], "b": [1, 0, 1]})
    with pytest.raises(lw.FeedError, match="by zero"):
        lw.compile(model, constants={"a": [1, 2, 3], "b": [1, 0, 1]}).run({})


@pytest.mark.parametrize(("size", "reason"), [(2**20, "memory"), (2**40, "the limit is")])
def test_a_result_too_large_for_memory_is_refused(size, reason):
    model = parse("g (float[1] x) => (float[A, B] y) { y = Expand(x, s) }", s=[size, size])
    with pytest.raises(lw.LoopwiseError, match=reason):
        lw.compile(model).run({"x": noise(1)})


def test_threads_share_one_model():
    layers = "".join(f"a{i} = MatMul(v{i}, w)  v{i + 1} = Tanh(a{i})\n" for i in range(4))
    model = parse(
        f"g (float[N, 128] v0) => (float[N, 128] v4) {{ {layers} }}", w=noise(128, 128) / 12
    )
    compiled = lw.compile(model)
    feeds = [{"v0": noise(200 + seed % 3, 128, seed=seed)} for seed in range(12)] * 20
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled.run, feeds))
    for index, each in enumerate(feeds[:12]):
        expected = reference(model, each)
        for result in results[index::12]:
            assert_close(result, expected)


def test_runs_leak_no_objects(layer):
    layer.run(FEEDS)
    before = len(gc.get_objects())
    for _ in range(5000):
        layer.run(FEEDS)
    assert len(gc.get_objects()) < before + 100


def test_names_stay_text():
    name = 'y"\\00 } @x %0 [bold]é\n'
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = name
    assert list(lw.compile(model).run({"x": noise(2)})) == [name]
