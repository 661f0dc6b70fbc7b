"""A cache that attention reads is stored once, in its output."""

import numpy as np
import pytest

import loopwise as lw
from loopwise.graph import Symbol, dims
from loopwise.kernel.program import Branch, Kernel, Loop, kernels
from loopwise.kernel.tensors import extent, reductions
from loopwise.runtime.executable import Executable
from loopwise.targets.catalog import TARGETS
from tests import decoders
from tests.decoders import GROUPS, HEADS, UPDATES, WIDTH, step_feeds
from tests.programs import program_of
from tests.support import assert_close, reference

HELD = 1000
CACHES = 2 * GROUPS * HELD * WIDTH
MODELS = {
    **{update: decoders.decoder(update) for update in UPDATES},
    "standard": decoders.standard_decoder(),
    "cross": decoders.cross_decoder(),
    "stacked": decoders.stacked_decoder(),
    "stacked scatters": decoders.stacked_decoder("TensorScatter"),
    "branching": decoders.branching_decoder(),
}


def planned(model, tokens=1, held=None, example=4, **keywords):
    """The program for a cache of `held` keys, or of a run-time number of them."""
    length = held or Symbol("held")
    shapes = {"q": (1, HEADS, tokens, WIDTH)}
    shapes |= dict.fromkeys("kv", (1, GROUPS, tokens, WIDTH))
    shapes |= {f"past_{x}": (1, GROUPS, length, WIDTH) for x in "kv"}
    sizes = {size: example for size in (length, tokens) if isinstance(size, Symbol)}
    return program_of(model, shapes, sizes, threads=1, **keywords)


def stores(commands, sizes):
    """The most elements that a run stores."""
    total = 0
    for command in commands:
        if isinstance(command, Kernel):
            positions = dims.evaluate(dims.product(map(extent, command.loops)), sizes)
            total += positions * len(command.targets)
        elif isinstance(command, Branch):
            total += max(stores(command.if_true, sizes), stores(command.if_false, sizes))
        elif isinstance(command, Loop):
            trips = dims.evaluate(extent(command.counter), sizes)
            total += trips * stores(command.body, sizes | {command.counter: 0})
    return total


@pytest.mark.parametrize("held", [HELD, None])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_copies_the_cache_once(name, held):
    program = planned(MODELS[name], held=held)
    assert CACHES < stores(program.commands, dict.fromkeys(program.sizes, HELD)) < 1.15 * CACHES


@pytest.mark.parametrize("name", MODELS)
def test_results(name):
    model = MODELS[name]
    compiled = lw.compile(model)
    for held, at, sign in ((20, 3, 1), (37, 36, 1), (41, 0, -1)):
        feeds = step_feeds(1, held, at)
        feeds["q"] *= sign * np.sign(feeds["q"].sum())
        assert_close(compiled.run(feeds), reference(model, feeds))


def test_a_cache_may_be_two_outputs():
    model = decoders.decoder("TensorScatter")
    model.graph.node.add(op_type="Identity", input=["present_k"], output=["again"])
    model.graph.output.add().CopyFrom(model.graph.output[1])
    model.graph.output[-1].name = "again"
    feeds = step_feeds(2, 9, 4)
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
def test_one_row_fills_its_vectors_although_the_first_cache_was_short(target):
    program = planned(decoders.decoder(), target=TARGETS[target])
    for kernel in kernels(program.commands):
        axes = [*kernel.loops, *(a for fold in reductions(kernel.values) for a in fold.axes)]
        if any(dims.symbols(extent(axis)) for axis in axes):
            assert kernel.tiling.lanes >= max(TARGETS[target].vector_bytes // 8, 4)
            assert not dims.at_most(extent(kernel.tiling.vector), HEADS) or target == "neon"


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("first", [1, 5])
def test_a_growing_cache_is_compiled_three_times(is_merged, first):
    model = decoders.merged_decoder() if is_merged else decoders.decoder()
    compiled = lw.compile(model, cache=False)
    for prompt in (first, 7, 3):
        held = 0
        for tokens in (prompt, 1, 1, 1, 1):
            feeds = step_feeds(tokens, held)
            feeds |= {"use_cache": np.array([held > 0])} if is_merged else {}
            assert_close(compiled.run(feeds), reference(model, feeds))
            held += tokens
    assert [type(each) for each, _ in compiled._variants.compiled] == [Executable] * 3
