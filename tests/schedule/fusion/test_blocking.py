import numpy as np
import pytest

import loopwise as lw
from loopwise.graph import Symbol, dims
from loopwise.targets.host import available_cores
from tests.programs import program_of
from tests.support import assert_close, noise, parse, reference

ATTENTION = parse(
    """g (float[1, 3, T, 16] q, float[T] mask) => (float[1, 3, T, 16] y) {
        k = Transpose <perm = [0, 1, 3, 2]> (q)
        raw = MatMul(q, k)  scaled = Div(raw, four)  scores = Add(scaled, mask)
        weights = Softmax(scores)
        y = MatMul(weights, q)
    }""",
    four=noise() * 0 + 4,
)


def test_attention_keeps_no_full_matrix_of_scores():
    shapes = {"q": (1, 3, 2000, 16), "mask": (2000,)}
    assert program_of(ATTENTION, shapes, threads=1).arena_bytes < 1 << 20
    assert program_of(ATTENTION, shapes, skip="block").arena_bytes > 3 * 2000**2 * 4


def test_general_code_needs_scratch_in_proportion_to_the_length():
    length = Symbol("T")
    program = program_of(
        ATTENTION, {"q": (1, 3, length, 16), "mask": (length,)}, {length: 20}, threads=1
    )
    assert dims.evaluate(program.arena_bytes, {length: 10_000}) < 10_000 * 2048


@pytest.mark.parametrize("lengths", [(512, 1, 333), (701, 64, 1000)])
def test_blocks_give_the_same_result(lengths):
    compiled = lw.compile(ATTENTION)
    for length in lengths:
        feeds = {"q": noise(1, 3, length, 16), "mask": noise(length)}
        assert_close(compiled.run(feeds), reference(ATTENTION, feeds))


LAYERS = parse(
    """g (float[1, 32, H, 96] x) => (float[1, 32, U, 48] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, wide)  b = Relu(a)  c = Conv(b, mix)
        y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
    }""",
    wide=noise(48, 32, 3, 3) / 17,
    mix=noise(32, 48, 1, 1) / 7,
)


def test_transforms_products_and_pooling_pass_only_blocks():
    blocked, whole = (program_of(LAYERS, {"x": (1, 32, 200, 96)}, skip=s) for s in ("", "block"))
    assert blocked.live_bytes < whole.live_bytes / 2


@pytest.mark.parametrize("threads", [1, 2])
def test_blocks_of_layers_give_the_same_result(threads):
    compiled = lw.compile(LAYERS, threads=threads)
    for height in (200, 174, 2, 93):
        feeds = {"x": noise(1, 32, height, 96)}
        assert_close(compiled.run(feeds), reference(LAYERS, feeds))


@pytest.mark.skipif(available_cores() < 2, reason="needs two cores")
def test_threads_take_whole_blocks_with_scratch_of_their_own():
    program = program_of(ATTENTION, {"q": (1, 3, 2000, 16), "mask": (2000,)})
    assert program.own
    assert program.arena_bytes >= 2 * available_cores() * program.own_bytes


def residual_branches(layers, channels=32):
    """Branches of two convolutions each, with their nodes interleaved as some exporters do."""
    weights, steps = {}, []
    for at, (taps, dilation) in enumerate(layers):
        weights[f"w{at}"] = noise(channels, channels, taps, seed=at) / (channels * taps) ** 0.5
        pad = taps // 2 * dilation
        conv = f"Conv <pads = [{pad}, {pad}], dilations = [{dilation}]>"
        steps.append(
            [
                f"a{at} = LeakyRelu(x)",
                f"b{at} = {conv} (a{at}, w{at})",
                f"c{at} = Add(b{at}, x)",
                f"d{at} = LeakyRelu(c{at})",
                f"e{at} = {conv} (d{at}, w{at})",
                f"f{at} = Add(e{at}, c{at})",
            ]
        )
    body = " ".join(node for row in zip(*steps, strict=True) for node in row)
    total = f"y = Sum({', '.join(f'f{at}' for at in range(len(layers)))})"
    shape = f"float[1, {channels}, T]"
    return parse(f"g ({shape} x) => ({shape} y) {{ {body} {total} }}", **weights)


@pytest.mark.parametrize("length", [30_000, 30_001, Symbol("T")])
def test_interleaved_branches_keep_no_transformed_tensor_whole(length):
    model = residual_branches([(5, 2), (7, 3), (11, 1)])
    example = dict.fromkeys(dims.symbols(length), 30_000)
    program = program_of(model, {"x": (1, 32, length)}, example, threads=1)
    assert dims.evaluate(program.arena_bytes, example) < 5.5 * 30_000 * 32 * 4


@pytest.mark.parametrize("seed", range(4))
def test_blocks_that_overlap_or_end_early_give_the_same_result(seed):
    random = np.random.default_rng(seed)
    layers = [random.choice([(3, 1), (5, 2), (7, 3), (7, 1), (11, 5)]).tolist() for _ in range(2)]
    model = residual_branches(layers)
    compiled = lw.compile(model, threads=1 + seed % 2)
    for length in (*random.integers(9000, 9500, 3), *range(1, 40), *range(570, 620), 2304):
        x = noise(1, 32, length)
        x[..., random.integers(length) :][..., :30] = 0  # Some tiles then need their repair.
        assert_close(compiled.run({"x": x}), reference(model, {"x": x}))
