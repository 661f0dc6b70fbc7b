import pytest

import loopwise as lw
from loopwise.graph import Symbol, dims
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
    assert program_of(ATTENTION, shapes).arena_bytes < 1 << 20
    assert program_of(ATTENTION, shapes, skip="block").arena_bytes > 3 * 2000**2 * 4


def test_general_code_needs_scratch_in_proportion_to_the_length():
    length = Symbol("T")
    program = program_of(ATTENTION, {"q": (1, 3, length, 16), "mask": (length,)}, {length: 20})
    assert dims.evaluate(program.arena_bytes, {length: 10_000}) < 10_000 * 2048


@pytest.mark.parametrize("lengths", [(512, 1, 333), (701, 64, 1000)])
def test_blocks_give_the_same_result(lengths):
    compiled = lw.compile(ATTENTION)
    for length in lengths:
        feeds = {"q": noise(1, 3, length, 16), "mask": noise(length)}
        assert_close(compiled.run(feeds), reference(ATTENTION, feeds))
