import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopwise as lw
from loopwise.runtime import arenas
from loopwise.runtime.memory import aligned_bytes
from tests.support import assert_close, noise, parse

MODEL = parse(
    "g (float[N, 8] x) => (float[N, 8] y) { a = MatMul(x, u)  b = Tanh(a)  y = MatMul(b, v) }",
    u=(U := noise(8, 512) / 4),
    v=(V := noise(512, 8, seed=1) / 16),
)


@pytest.fixture
def made(monkeypatch):
    """Weak references to the arenas that are lent. They start out as rubbish."""
    references = []

    def allocate(size):
        (arena := aligned_bytes(size)).fill(0xFF)
        references.append(weakref.ref(arena))
        return arena

    monkeypatch.setattr(arenas, "aligned_bytes", allocate)
    return references


@pytest.fixture
def model():
    compiled = lw.compile(MODEL, skip="block", cache=False)
    check(compiled, 20, 30)
    return compiled


def check(model, *lengths):
    for length in lengths:
        x = noise(length, 8, seed=length)
        assert_close(model.run({"x": x}), {"y": np.tanh(x @ U) @ V})


def test_new_sizes_use_the_same_arena_until_it_is_too_small(model, made):
    check(model, 900, 700, 800, 3000, 700)
    assert len(made) == 1
    check(model, 9000, 900, 11000, 700, 1000)
    assert [each() is not None for each in made] == [False, True]


def test_an_arena_that_is_far_too_large_is_let_go(model, made, monkeypatch):
    monkeypatch.setattr(arenas, "_MOST_EXCESS", 1 << 20)
    check(model, 3000, 700, 3000, 701)
    (kept,) = (each() for each in made if each() is not None)
    assert kept.size // arenas._ROOM_TO_GROW < 2 << 20


def test_arenas_end_with_their_bindings(model, made):
    check(model, 900, *range(31, 50))
    gc.collect()
    assert made[0]() is None


def test_threads_never_run_in_the_same_arena(model, made):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda turn: check(model, 700 + turn % 3 * 200), range(120)))
