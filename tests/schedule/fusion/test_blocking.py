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
