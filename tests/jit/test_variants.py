import os

import numpy as np
import pytest

import loopwise as lw
from tests.jit.test_cache import STAGED, with_positives
from tests.networks import Network
from tests.support import assert_close, noise, parse, reference

pytestmark = pytest.mark.filterwarnings("error::loopwise.RecompileWarning")

DECODER = parse(
    """g (float[B, T, 8] x, float[B, P, 8] past) => (float[B, T, 8] y, float[B, S, 8] present) {
        k = MatMul(x, w)  present = Concat <axis = 1> (past, k)
        t = Transpose <perm = [0, 2, 1]> (present)
        s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, present) }""",
    w=noise(8, 8) / 4,
)
# What `n` reaches, and how.
SIZED = {
    "Slice": "e = Add(n, three)  y = Slice(x, n, e)",
    "Slice from the end": "s = Neg(n)  y = Slice(x, s, end)",
    "Slice to the end": "y = Slice(x, n, end)",
    "Reshape": "h = Slice(x, zero, n)  s = Concat <axis = 0> (two, n)  y = Reshape(h, s)",
    "Pad": "p = Concat <axis = 0> (n, zero, three, zero)  y = Pad(x, p)",
    "reflecting Pad": 'p = Concat <axis = 0> (n, zero, n, zero)  y = Pad <mode = "reflect"> (x, p)',
    "Tile": "r = Concat <axis = 0> (n, two)  y = Tile(x, r)",
    "Range": "z = Squeeze(zero)  e = Squeeze(n)  d = Squeeze(two)  y = Range(z, e, d)",
    "Range's step": "z = Squeeze(zero)  d = Squeeze(n)  e = Size(x)  y = Range(z, e, d)",
    "Range of floats": "f = Cast <to = 1> (n)  e = Squeeze(f)  y = Range(tenth, e, tenth)",
    "TopK": "y, i = TopK <axis = 0> (x, n)",
    "Resize": 's = Concat <axis = 0> (n, two)  y = Resize <mode = "linear"> (x, "", "", s)',
    "Resize by": 'f = Cast <to = 1> (n)  s = Concat <axis = 0> (f, one)  y = Resize(x, "", s)',
    "Ceil": """f = Cast <to = 1> (n)  q = Mul(f, tenth)  c = Ceil(q)  e = Cast <to = 7> (c)
        y = Slice(x, zero, e)""",
    "ConstantOfShape": "z = ConstantOfShape(n)  y = Add(z, tenth)",
}


def sized(body):
    model = parse(
        f"g (float[200, 2] x, int64[1] n) => (y) {{ {body} }}",
        **{name: np.int64([n]) for name, n in (("zero", 0), ("two", 2), ("three", 3))},
        end=np.int64([2**63 - 1]),
        one=np.float32([1]),
        tenth=np.float32(0.1),
    )
    model.graph.output[0].ClearField("type")
    return model


def stalls(compiled, model, runs, compiles):
    """How many of the runs compile. Each is checked."""
    count, _ = 0, compiles()
    for feeds in runs:
        assert_close(compiled.run(feeds), reference(model, feeds))
        count += compiles() > 0
    return count


def decoding(batch, prompt, tokens):
    steps = [(prompt, 0), *((1, prompt + n) for n in range(tokens))]
    return [{"x": noise(batch, t, 8), "past": noise(batch, p, 8)} for t, p in steps]


@pytest.mark.parametrize("name", SIZED)
def test_a_fed_integer_becomes_a_run_time_size(name, compiles):
    model = sized(SIZED[name])
    runs = [{"x": noise(200, 2), "n": np.int64([n])} for n in (5, 9, 2, 64, 65, 150, 31)]
    assert stalls(lw.compile(model), model, runs, compiles) <= 2
    compiled = lw.compile(model)
    compiled.warm(runs[0])
    assert stalls(compiled, model, runs, compiles) == 0


def test_fed_integers_may_change_sign_and_reach_the_end(compiles):
    model = sized("y = Slice(x, zero, n)")
    ends = (5, 9, -3, -7, 0, 2**63 - 1, 300, -300, -(2**63), 11)
    runs = [{"x": noise(200, 2), "n": np.int64([n])} for n in ends]
    with pytest.warns(lw.RecompileWarning):
        stalls(lw.compile(model), model, runs, compiles)


@pytest.mark.parametrize("sizes", [(2**31, 2**31, 4), (2**61, 1, 1), (2**21, 2**21, 2**22)])
def test_fed_sizes_whose_product_overflows_are_refused(sizes):
    model = parse(
        """g (int64[3] n, float[1] x) => (float y) {
            e = Expand(x, n)  z = Constant <value_int = 0> ()  c = CumSum(e, z)
            y = ReduceMax <keepdims = 0> (c) }"""
    )
    compiled = lw.compile(model)
    compiled.warm({"n": np.int64([2, 3, 4]), "x": noise(1)})
    with pytest.raises(lw.LoopwiseError, match=r"memory|elements"):
        compiled.run({"n": np.int64(sizes), "x": noise(1)})


@pytest.mark.parametrize("scale", [0.7, 1 / 7, 1.1, 1 / 300, 300, 22050 / 16000, 0.9])
def test_a_scale_rounds_as_in_float32_at_every_length(scale, compiles):
    model = parse(
        'g (float[1, T] x) => (float[1, U] y) { y = Resize(x, "", s) }', s=np.float32([1, scale])
    )
    lengths = [*range(300, 341), *(m * 10**k for m in (3, 7, 16, 21) for k in (2, 3))]
    compiled = lw.compile(model)
    compiled.warm({"x": noise(1, 300)})
    assert stalls(compiled, model, [{"x": noise(1, n)} for n in lengths], compiles) == 0


def test_a_range_of_fed_floats_is_counted_at_run_time(compiles):
    model = parse("g (float a, float b, float c) => (float[N] y) { y = Range(a, b, c) }")
    operands = ((0, 1, 0.25), (0.5, 7.1, 0.3), (3, -2, -0.7), (0, 100, 1))
    runs = [dict(zip("abc", map(np.asarray, np.float32(each)), strict=True)) for each in operands]
    compiled = lw.compile(model)
    assert stalls(compiled, model, runs, compiles) == 1
    assert compiled.run({"a": 1.0, "b": 0.0, "c": 1.0})["y"].shape == (0,)
    for step in (0.0, np.nan, np.inf):
        with pytest.raises(lw.FeedError, match=r'Range \(giving "y"\) would never end'):
            compiled.run({"a": 0.0, "b": 1.0, "c": step})


def test_a_size_that_a_rewrite_brings_out_is_inferred(compiles):
    """The Slice takes all of the window, which only a rule sees."""
    model = parse(
        """g (float[T] x) => (int64[1, N] y) <int64[1] zero = {0}, int64[1] four = {4}> {
            t = Shape(x)  e = Add(t, four)  part = Slice(window, zero, e)  y = NonZero(part) }""",
        window=np.float32([0, 1, 2, 0]),
    )
    assert stalls(lw.compile(model), model, [{"x": noise(n)} for n in range(2, 9)], compiles) <= 2


def test_the_first_and_the_last_frame_broadcast_at_any_length(compiles):
    model = parse(
        """g (float[T, 2] x) => (float[T, 2] y)
            <int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}> {
            a = Slice(x, zero, one)  t = Shape <end = 1> (x)  b = Slice(x, last, t)
            c = Sub(x, a)  y = Mul(c, b) }"""
    )
    runs = [{"x": noise(n, 2)} for n in (4, 9, 1, 30, 2)]
    assert stalls(lw.compile(model), model, runs, compiles) == 2


def specialised(compiled):
    """The shape of `x` in the code of the latest run, with None for run-time sizes."""
    feeds = decoding(1, 4, 9)[-1]
    order = next(order for variant, order in compiled._variants.compiled if variant.bind(feeds))
    return tuple(n if n >= 0 else None for n in order.shapes["x"])


@pytest.mark.parametrize("prompts", [1, 3])
def test_single_tokens_get_code_of_their_own(prompts, compiles):
    runs = [decoding(1, 5 + n, 0)[0] for n in range(prompts)]
    runs += decoding(1, 4, 9)[1:] + decoding(1, 11, 5) + decoding(1, 2, 5)
    compiled = lw.compile(DECODER)
    assert stalls(compiled, DECODER, runs, compiles) == 3
    assert specialised(compiled) == (1, 1, 8)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_batch_of_one_gets_code_of_its_own(is_warm, tmp_path, compiles):
    model = parse("g (float[B, 8] x) => (float[B, 3] y) { y = MatMul(x, w) }", w=noise(8, 3))
    if is_warm:
        lw.compile(model, cache=tmp_path).warm({"x": noise(1, 8)})
    compiled, runs = lw.compile(model, cache=tmp_path), [5, 1, 1, 1, 1, 7, 1]
    count = stalls(compiled, model, [{"x": noise(n, 8)} for n in runs], compiles)
    assert count == (0 if is_warm else 3)
    assert compiled._variants.compiled[0].order.shapes == {"x": (1, 8)}


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_decoder_with_a_fed_offset_settles(is_warm, compiles):
    """As in Whisper, the mask fits only a prompt at offset 0, or a single token."""
    model = parse(
        """g (float[T, 8] x, float[32, 8] cache, int64[1] offset) => (float[T, 8] y)
            <int64[1] zero = {0}, int64[2] corner = {0, 0}> {
            n = Shape <end = 1> (x)  e = Add(offset, n)  p = Slice(table, offset, e)  q = Add(x, p)
            k = Slice(cache, zero, e)  t = Transpose(k)  s = MatMul(q, t)
            box = Concat <axis = 0> (n, n)  m = Slice(mask, corner, box)  a = Add(s, m)
            w = Softmax(a)  y = MatMul(w, k) }""",
        table=noise(32, 8),
        mask=np.triu(np.full((32, 32), -np.inf, np.float32), 1),
    )
    steps = [step for n in (3, 6, 2) for step in [(n, 0), *((1, n + at) for at in range(5))]]
    runs = [{"x": noise(n, 8), "cache": noise(32, 8), "offset": np.int64([at])} for n, at in steps]
    compiled = lw.compile(model)
    if is_warm:
        compiled.warm(runs[0])
    assert stalls(compiled, model, runs, compiles) == (0 if is_warm else 3)


def test_slices_at_a_fed_offset_may_still_run_off_the_end(compiles):
    model = sized("e = Add(n, three)  a = Slice(x, n, e)  b = Slice(x, zero, three)  y = Add(a, b)")
    runs = [{"x": noise(200, 2), "n": np.int64([n])} for n in (5, 9, 197, 199, 50)]
    assert stalls(lw.compile(model), model, runs, compiles) == 3


def test_a_size_that_the_model_forces_is_compiled_in(compiles):
    model = parse("g (float[T, C] x) => (float[T, 3] y) { y = MatMul(x, w) }", w=noise(8, 3))
    compiled = lw.compile(model)
    assert stalls(compiled, model, [{"x": noise(n, 8)} for n in (2, 3, 4)], compiles) == 2
    assert compiled._variants.compiled[-1].variant.inputs[0].shape == (-1, 8)


def test_after_warm_no_run_compiles_in_any_process(tmp_path, compiles):
    runs = decoding(1, 7, 6) + decoding(3, 2, 6) + decoding(1, 40, 2)
    first = lw.compile(DECODER, cache=tmp_path)
    first.warm(decoding(1, 5, 0)[0])
    for compiled in (first, lw.compile(DECODER, cache=tmp_path)):
        assert stalls(compiled, DECODER, runs, compiles) == 0
        assert specialised(compiled) == (1, 1, 8)


def test_warm_opens_the_sizes_of_an_input_of_unknown_rank(compiles):
    model = parse("g (float[] x) => (float[] y) { y = MatMul(x, w) }", w=noise(8, 3))
    compiled = lw.compile(model)
    compiled.warm({"x": noise(1, 5, 8)})
    assert stalls(compiled, model, [{"x": noise(b, 7 * b, 8)} for b in (1, 2, 3)], compiles) == 0


def test_warm_reaches_later_stages_and_sessions(tmp_path, compiles):
    lw.InferenceSession(STAGED, cache=tmp_path).warm(with_positives(4))
    runs = [with_positives(count) for count in (8, 1, 5, 0, 2)]
    assert stalls(lw.compile(STAGED, cache=tmp_path), STAGED, runs, compiles) == 0


@pytest.mark.filterwarnings("ignore::loopwise.ReferenceWarning")
def test_warm_reaches_native_sections_and_draws_nothing(compiles):
    model = parse(
        "g (float[N] x, string[1] s) => (float[N] y, string[1] t) "
        "{ y = RandomNormalLike(x)  t = Identity(s) }"
    )
    runs = [{"x": noise(n), "s": np.array(["a"])} for n in (3, 4, 9)]
    cold = lw.compile(model, seed=1)
    expected, warm = [cold.run(feeds) for feeds in runs], lw.compile(model, seed=1)
    warm.warm(runs[0])
    compiles()
    for feeds, results in zip(runs, expected, strict=True):
        assert_close(warm.run(feeds), results)
    assert compiles() == 0


@pytest.mark.parametrize(
    ("text", "values", "message"),
    [
        ("int64[1] n) => (y) { y = ReduceSum(x, n) }", np.int64([[0], [1], [2]]), "ReduceSum"),
        (
            'float[3] n) => (y) { y = Resize(x, "", n) }',
            np.float32([[1, 1, scale] for scale in (1.5, 2, 2.5, 3, 3.5)]),
            r'"n" are compiled into Resize \(giving "y"\)',
        ),
    ],
)
def test_a_compile_for_each_value_is_warned_of_once(text, values, message, compiles):
    model = parse(f"g (float[2, 3, 4] x, {text}")
    model.graph.output[0].ClearField("type")
    runs = [{"x": noise(2, 3, 4), "n": value} for value in values]
    with pytest.warns(lw.RecompileWarning, match=message) as caught:
        assert stalls(lw.compile(model), model, runs, compiles) == len(runs)
    assert len(caught) == 1


class ManySizes(Network):
    def inputs(self, seed):
        channels, sizes = self.random.choice(self.sizes), range(6, 90)
        shapes = [(self.random.randint(1, 3), channels, n) for n in self.random.sample(sizes, 8)]
        return [{"x": noise(*shape)} for shape in shapes], {"x": ["B", channels, "T"]}


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPWISE_SEEDS", 25))))
def test_random_graphs_settle_on_random_sizes(seed, compiles):
    network = ManySizes(seed)
    model, runs = network.model, network.feeds
    assert stalls(lw.compile(model), model, runs, compiles) <= 3
    compiled = lw.compile(model)
    compiled.warm(runs[0])
    assert stalls(compiled, model, runs, compiles) == 0
