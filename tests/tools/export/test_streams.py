import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import loopwise as lw
from tests.platforms import STRICT, build, succeeds
from tests.runtime.step_models import Driven, cached_layers, tokens
from tests.streaming.networks import Network
from tests.streaming.test_capacity import DECODERS
from tests.streaming.test_fixed_room import ONE_TOKEN
from tests.support import DATA, assert_close, needs_data, noise, parse, reference
from tests.tools.export.tools import Instance, needs

pytestmark = needs("cc")

SEEDS = range(int(os.environ.get("LOOPWISE_SEEDS", 6)))
# Two inputs with time and one without, and outputs with different rates and delays.
MIXED = parse(
    """g (float[1,2,T] x, float[1,3,1] bias, float[T] gain) => (float[1,3,?] y, float[1,2,T] z) {
        c = Conv<pads=[3,5], strides=[2]>(x, w)  y = Add(c, bias)  z = Mul(x, gain) }""",
    w=noise(3, 2, 9),
)


class Driver(Instance):
    """For a stream from float32 x to y, each with time on axis 2 of 3."""

    def __init__(self, written):
        super().__init__(written)
        self.chunk, self.valid = self.macro("CHUNK"), np.zeros(2, np.uint64)
        self.y = np.empty((1, self.macro("OUT_Y_OUTER"), self.macro("OUT_Y_FRAMES")), np.float32)

    def result(self, function, *inputs):
        assert self(function, *inputs, self.y, self.valid) == 0
        first, count = self.valid.tolist()
        return self.y[..., first : first + count].copy()

    def processed(self, x):
        room = -(-x.shape[2] // self.macro("GRAIN")) * self.y.size + self.y.size
        y = np.empty(room, np.float32)
        assert self("process", x.shape[2], x.copy(), y, self.valid) == 0
        return y[: self.y.shape[1] * self.valid[0]].reshape(1, self.y.shape[1], -1)

    def whole(self, x):
        """None if the length is refused."""
        assert self("reset") == 0
        count, rest = divmod(x.shape[2], self.chunk)
        padded = np.pad(x, [(0, 0), (0, 0), (0, self.chunk - rest)], constant_values=np.nan)
        *chunks, last = (each.copy() for each in np.split(padded, count + 1, 2))
        parts = [self.result("push", each) for each in chunks]
        if status := self("end", rest, last if rest else None):
            assert status == self.macro("ERROR_LENGTH") and not self("pending")
            return None
        while self("pending"):
            parts.append(self.result("drain"))
        parts.append(self.result("drain"))
        assert not parts[-1].size
        return np.concatenate(parts, 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network_is_as_in_python_at_every_length(tmp_path, seed):
    model = Network(seed).model
    least = int({p.key: p.value for p in lw.to_streaming(model).metadata_props}["stream.chunk"])
    keywords = {"time": {"x": 2}, "chunk": least * (1 + seed % 3)}
    driver, native = Driver(lw.export(model, tmp_path, **keywords)), lw.stream(model, **keywords)
    accepted = []
    for length in [*range(14), *range(48, 49 + 2 * least)]:
        x, y = noise(1, 2, length), driver.whole(noise(1, 2, length))
        native.reset()
        try:
            expected = np.concatenate([native.push({"x": x})["y"], native.flush()["y"]], 2)
        except lw.FeedError:
            assert y is None
        else:
            assert_close({"y": y}, {"y": expected})
            accepted.append((x, y))
    x, y = accepted[-1]
    assert_close({"y": y}, reference(model, {"x": x}))


@pytest.mark.parametrize("seed", SEEDS)
def test_blocks_of_any_size_give_each_frame_as_soon_as_python_can(tmp_path, seed):
    model, random = Network(seed).model, np.random.default_rng(seed)
    native = lw.stream(model, time={"x": 2})
    chunk = [None, 4 * native.chunk, 5 * native.chunk][seed % 3]
    driver = Driver(lw.export(model, tmp_path, time={"x": 2}, chunk=chunk))
    assert driver.macro("GRAIN") == native.chunk
    sizes = [*random.integers(0, 9, 12), *random.integers(0, 300, 5), *[driver.chunk] * 3]
    for turn, size in enumerate([*sizes, -sum(sizes) % native.chunk]):
        x = noise(1, 2, int(size), seed=turn)
        y = driver.result("push", x) if size == driver.chunk else driver.processed(x)
        assert_close({"y": y}, native.push({"x": x}))
    parts = [y[..., :0]]
    assert driver("end", 0, None) == 0
    while driver("pending"):
        parts.append(driver.result("drain"))
    assert_close({"y": np.concatenate(parts, 2)}, native.flush())


def test_a_block_may_be_processed_in_place_only_where_the_header_says_so(tmp_path):
    text = "g (float[1,{0},T] x) => (float[1,{0},T] y) {{ y = Conv<pads=[2,1]>(x, w) }}"
    mono, stereo = (parse(text.format(n), w=noise(n, n, 4)) for n in (1, 2))
    driver, x = Driver(lw.export(mono, tmp_path / "mono", time={"x": 2})), noise(1, 1, 700)
    block = x.copy()
    assert driver.macro("IN_PLACE") and driver("process", 700, block, block, driver.valid) == 0
    assert_close({"y": block[..., :699]}, {"y": reference(mono, {"x": x})["y"][..., :699]})
    argument = driver.macro("ERROR_ARGUMENT")
    assert driver("process", 9, block, block[..., 1:], driver.valid) == argument
    assert driver("process", 2**63, block, block, driver.valid) == argument
    driver = Driver(lw.export(stereo, tmp_path / "stereo", time={"x": 2}))
    assert not driver.macro("IN_PLACE")
    assert driver("process", 9, block, block, driver.valid) == argument


def test_calls_out_of_order_or_past_the_limits_change_nothing(tmp_path):
    model = parse(
        """g (float[1,1,T] x) => (float[1,1,T] y) <int64[1] zero = {0}> {
            n = Shape<start=2>(x)  p = Slice(table, zero, n)  s = Add(x, p)
            y = Conv<pads=[0,2]>(s, w) }""",
        table=noise(22),
        w=noise(1, 1, 3),
    )
    driver, x = Driver(lw.export(model, tmp_path, chunk=4)), noise(1, 1, 24)
    order, length, argument = (driver.macro(f"ERROR_{e}") for e in ("ORDER", "LENGTH", "ARGUMENT"))
    results, last = (driver.y, driver.valid), x[..., 20:]
    assert driver("drain", *results) == order and not driver("pending")
    assert driver("push", None, *results) == driver("push", x, driver.y, None) == argument
    parts = [driver.result("push", x[..., at:]) for at in range(0, 20, 4)]
    assert driver("push", last, *results) == driver("end", 3, last) == length
    assert "up to 22" in driver.message(length)
    assert driver("end", 5, last) == driver("end", 2, None) == argument
    assert driver("end", 2, last) == 0
    assert driver("push", last, *results) == driver("end", 0, None) == order
    while driver("pending"):
        parts.append(driver.result("drain"))
    assert_close({"y": np.concatenate(parts, 2)}, reference(model, {"x": x[..., :22]}))


def test_a_refused_chunk_leaves_the_stream_as_it_was(tmp_path):
    model = parse(
        """g (int64[1,1,T] x) => (float[1,1,T] y) {
            e = Gather(table, x)  y = Conv<pads=[2,0]>(e, w) }""",
        table=noise(5),
        w=noise(1, 1, 3),
    )
    driver, x = Driver(lw.export(model, tmp_path, chunk=2)), np.array([[[1, 2, 3, 4, 0, 2]]])
    parts = []
    for at in (0, 2, 4):
        assert driver("push", np.array([3, 9]), driver.y, driver.valid) > 0
        parts.append(driver.result("push", x[..., at:]))
    assert_close({"y": np.concatenate(parts, 2)}, reference(model, {"x": x}))
    assert driver("process", 4, np.array([1, 1, 1, 9]), np.empty(4), driver.valid) > 0
    assert driver("push", x, driver.y, driver.valid) == driver.macro("ERROR_ORDER")
    assert driver("reset") == 0
    assert_close({"y": driver.result("push", x)}, {"y": parts[0]})


def test_the_example_runs_files_with_time_first(tmp_path):
    example = [build(lw.export(MIXED, tmp_path, chunk=4))]
    succeeds(*example)
    feeds = {"x": noise(1, 2, 27), "bias": noise(1, 3, 1), "gain": noise(27)}
    frames = np.column_stack([feeds["x"][0].T, feeds["gain"]])
    (tmp_path / "in").write_bytes(feeds["bias"].tobytes() + frames.tobytes())
    succeeds(*example, "in", "y", "z", cwd=tmp_path)
    results = {
        name: np.fromfile(tmp_path / name, np.float32).reshape(-1, channels).T[None]
        for name, channels in (("y", 3), ("z", 2))
    }
    assert_close(results, reference(MIXED, feeds))


def piped(written, x):
    program = build(written)
    succeeds(program)
    return np.frombuffer(succeeds(program, "/dev/stdin", "/dev/stdout", input=x.tobytes()), x.dtype)


def test_a_fixed_window(tmp_path):
    model = parse("g (float[1,6] x) => (float[1,6] y) { y = Softmax(x) }")
    x = noise(17)
    y = piped(lw.export(model, tmp_path, time={"x": 1}, hop=2), x)
    windows = [reference(model, {"x": x[None, at : at + 6]})["y"][0] for at in range(0, 12, 2)]
    assert_close({"y": y}, {"y": np.concatenate(windows)})


@pytest.mark.parametrize("chunk", [None, 4])
def test_a_step_model(tmp_path, chunk):
    model = parse(
        "g (float[2] x, float[2] h) => (float[2] y, float[2] n) { n = Add(h, x)  y = Tanh(n) }"
    )
    x = noise(11, 2)
    y = piped(lw.export(model, tmp_path, state={"h": "n"}, chunk=chunk), x)
    assert_close({"y": y}, {"y": np.tanh(x.cumsum(0)).ravel()})


def test_a_step_model_draws_as_in_python(tmp_path):
    model = parse(
        """g (float[2] x, float[2] h) => (float[2] y, float[2] n) {
            r = RandomUniformLike(x)  n = Add(h, r)  y = Add(n, x) }"""
    )
    x, keywords = noise(9, 2), {"state": {"h": "n"}, "seed": 7}
    y = piped(lw.export(model, tmp_path, chunk=2, **keywords), x)
    assert_close({"y": y}, {"y": lw.stream(model, **keywords).push({"x": x})["y"].ravel()})


@needs_data
def test_a_published_step_model(tmp_path):
    path, state = DATA / "models" / "dtln_1.onnx", {"input_3": "tf_op_layer_stack_2"}
    x = abs(noise(12, 1, 1, 257))
    (expected,) = lw.stream(path, state=state).push({"input_2": x}).values()
    assert_close({"y": piped(lw.export(path, tmp_path, state=state), x)}, {"y": expected.ravel()})


@pytest.mark.parametrize("chunk", [None, 64])
def test_the_callback_example(tmp_path, chunk):
    folder = Path(__file__).parents[3] / "examples" / "c"
    written = lw.export(folder / "gate.onnxtxt", tmp_path, time={"audio": 2}, chunk=chunk)
    sources = [folder / "callback.c", written.object]
    succeeds("cc", "-std=c99", *STRICT, *sources, "-I.", cwd=tmp_path)
    model = onnx.parser.parse_model((folder / "gate.onnxtxt").read_text())
    for length in (20, 640, 2001):
        x = noise(1, 1, length) * np.linspace(0, 0.2, length, dtype=np.float32)
        y = np.frombuffer(succeeds(tmp_path / "a.out", input=x.tobytes()), np.float32)
        expected = np.pad(reference(model, {"audio": x})["gated"].ravel(), (48, 0))
        assert_close({"y": y}, {"y": expected})


@pytest.mark.parametrize("update", ["Concat", "TensorScatter"])
def test_a_step_model_with_a_cache(tmp_path, update):
    model, pairs = cached_layers(update)
    options = {"state": pairs, "shapes": ONE_TOKEN, "capacity": 12}
    written = lw.export(model, tmp_path, constants={"pick": [1], "at": [0]}, **options)
    run = Driven(lw.stream(model, **options), model, pairs)
    steps = [tokens(1, at) | {"at": np.array([0])} for at in range(12)]
    expected = np.stack([run.expect(step)["y"] for step in steps])
    y = piped(written, np.stack([step["x"] for step in steps]))
    assert_close({"y": y.reshape(expected.shape)}, {"y": expected})


@pytest.mark.parametrize("name", ["causal", "a window and the first frame"])
def test_a_decoder_with_a_derived_cache(tmp_path, name):
    model, x = DECODERS[name], noise(1, 12, 2)
    written = lw.export(model, tmp_path, time={"x": 1}, capacity=12)
    assert_close({"y": piped(written, x).reshape(x.shape)}, reference(model, {"x": x}))
