import numpy as np
import pytest

import loopwise as lw
from loopwise.graph import Symbol
from loopwise.kernel.program import Loop, kernels
from loopwise.kernel.tensors import extent
from loopwise.schedule.checker import check_program
from tests.networks import Network
from tests.programs import program_of
from tests.support import assert_close, noise, parse, reference

LAYER = parse(
    """g (float[8, 32] x) => (float[8, 64] y) {
        a = MatMul(x, w)  b = Add(a, bias)  c = Sigmoid(b)  y = Mul(b, c)
    }""",
    w=noise(32, 64),
    bias=noise(64),
)


def test_a_contraction_takes_in_what_follows_it():
    program = program_of(LAYER)
    assert len(kernels(program.commands)) == 1
    assert program.arena_bytes == 0


def test_fusion_can_be_skipped():
    assert len(kernels(program_of(LAYER, skip="all").commands)) >= 4


def test_views_and_concatenation_cost_no_pass():
    model = parse(
        """g (float[4, 6, 8] x) => (float[12, 8] y) {
            t = Transpose <perm = [1, 0, 2]> (x)  r = Reshape(t, shape)  s = Slice(r, zero, six)
            a = Exp(s)  b = Tanh(s)  y = Concat <axis = 0> (a, b)
        }""",
        shape=[24, 8],
        zero=[0],
        six=[6],
    )
    assert program_of(model).arena_bytes == 0


def test_taps_that_meet_only_padding_are_not_stored():
    model = parse(
        "g (float[1, 16, 1] x) => (float[1, 16, 1] y) { y = Conv <pads = [2, 2]> (x, w) }",
        w=noise(16, 16, 5),
    )
    assert program_of(model).weight_bytes == 16 * 16 * 4


def test_what_a_filter_bank_ignores_is_not_computed():
    bank = noise(256, 16)
    bank[32:] = 0
    model = parse(
        "g (float[4, 64] x) => (float[4, 16] y) { a = MatMul(x, w) b = Abs(a) y = MatMul(b, f) }",
        w=noise(64, 256),
        f=bank,
    )
    assert program_of(model).weight_bytes == (64 * 32 + 32 * 16) * 4
    feeds = {"x": noise(4, 64)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))


def test_a_recurrent_layer_of_any_length_runs_in_blocks_with_one_kernel_a_step():
    steps = Symbol("T")
    model = parse(
        "g (float[T, 1, 8] x) => (float[T, 1, 1, 32] y) { y = LSTM <hidden_size = 32> (x, w, r) }",
        w=noise(1, 128, 8),
        r=noise(1, 128, 32),
    )
    program = program_of(model, {"x": (steps, 1, 8)}, {steps: 20})
    blocks, rest = [command for command in program.commands if isinstance(command, Loop)]
    (block,) = [command for command in blocks.body if isinstance(command, Loop)]
    assert extent(blocks.counter) * extent(block.counter) + extent(rest.counter) == steps
    assert len(kernels(block.body)) == len(kernels(rest.body)) == 1


def test_the_arena_is_reused_along_a_chain():
    layers = "".join(f"v{i + 1} = MatMul(v{i}, w)\n" for i in range(20))
    model = parse(f"g (float[16, 64] v0) => (float[16, 64] v20) {{ {layers} }}", w=noise(64, 64))
    program = program_of(model)
    assert program.arena_bytes == 2 * 16 * 64 * 4
    assert program.weight_bytes == 64 * 64 * 4


@pytest.mark.parametrize("seed", range(10))
def test_live_buffers_never_overlap(seed):
    network, length = Network(seed, steps=12), Symbol("T")
    shape = network.feeds[0]["x"].shape
    program = program_of(network.model, {"x": (*shape[:-1], length)}, {length: shape[-1]})
    check_program(program, {length: shape[-1]})


def test_a_very_long_chain_compiles():
    steps = "".join(f"v{i + 1} = Add(v{i}, v0)\n" for i in range(3000))
    compiled = lw.compile(parse(f"g (float[4] v0) => (float[4] v3000) {{ {steps} }}"))
    assert compiled.run({"v0": np.ones(4, np.float32)})["v3000"].tolist() == [3001] * 4
