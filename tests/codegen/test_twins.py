from dataclasses import replace

import numpy as np
import pytest

import loopwise as lw
from loopwise.codegen import program
from loopwise.codegen.tiles import pointer_origins
from loopwise.codegen.twins import CellKey
from loopwise.graph import Symbol, dims
from loopwise.graph.types import FLOAT32, FLOAT64
from loopwise.kernel.program import Kernel, Sharing, Tiling
from loopwise.kernel.scalar import Reduce, apply, as_scalar
from loopwise.kernel.tensors import Access, Buffer, Role
from tests.support import assert_close, noise, parse, reference


def facts(
    rows=lambda n, m: n,
    address=lambda i, k, n, m: i * n + k,
    offset=0,
    other=lambda first: Buffer(first.dtype, (64,), Role.SCRATCH),
    dtype=FLOAT32,
    role=Role.SCRATCH,
    op="mul",
    fold="add",
    running=False,
    number=0.0,
    index=lambda i: i,
    change=lambda kernel, i, k: kernel,
    step=lambda m: None,
):
    n, m = Symbol("n"), Symbol("m")
    i, k = Symbol("i", rows(n, m)), Symbol("k", 8)
    source, result = Buffer(dtype, (64,), role), Buffer(dtype, (64,), Role.SCRATCH)
    total = Reduce(fold, (k,), (Access(source, (address(i, k, n, m) + offset,)),), running)
    value = apply(op, total, Access(other(source), (i,))) + number + as_scalar(index(i), dtype)
    kernel = change(Kernel((i,), [Access(result, (i,))], [value], []), i, k)
    counter = step(m)
    return CellKey([kernel], counter, pointer_origins([kernel], counter)).facts


def tiled(choose):
    return {"change": lambda kernel, i, k: replace(kernel, tiling=choose(i, k))}


def test_names_and_fixed_offsets_do_not_matter():
    assert facts() == facts(offset=3) == facts(offset=Symbol("start"))


def test_any_other_difference_gives_another_key():
    changes = [
        {},
        {"rows": lambda n, m: m},
        {"rows": lambda n, m: n + 1},
        {"rows": lambda n, m: 4},
        {"rows": lambda n, m: dims.minimum(n, 4)},
        {"rows": lambda n, m: dims.maximum(n, 4)},
        {"rows": lambda n, m: n // 4},
        {"rows": lambda n, m: n // 5},
        {"rows": lambda n, m: Symbol("bounded", 9)},
        {"address": lambda i, k, n, m: i * n + 2 * k},
        {"address": lambda i, k, n, m: k * n + i},
        {"other": lambda first: first},
        {"other": lambda first: first, "offset": 1},
        {"dtype": FLOAT64},
        {"role": Role.INPUT},
        {"role": Role.CONSTANT},
        {"op": "sub"},
        {"fold": "max"},
        {"running": True},
        {"number": -0.0},
        {"number": 1.0},
        {"index": lambda i: i + 1},
        {"step": lambda m: Symbol("t", m)},
        {"step": lambda m: Symbol("t", 3)},
        {"change": lambda kernel, i, k: replace(kernel, ordered=True)},
        {"change": lambda kernel, i, k: replace(kernel, sharing=Sharing(i, 2))},
        tiled(lambda i, k: Tiling(i, 4)),
        tiled(lambda i, k: Tiling(i, 8)),
        tiled(lambda i, k: Tiling(k, 8)),
        tiled(lambda i, k: Tiling(unroll={i: 2})),
        tiled(lambda i, k: Tiling(unroll={k: 2})),
        tiled(lambda i, k: Tiling(unroll={k: 4})),
        tiled(lambda i, k: Tiling(reverses_on=Symbol("turn"))),
        tiled(lambda i, k: Tiling(prefetches=True)),
        tiled(lambda i, k: Tiling(slides=True)),
        tiled(lambda i, k: Tiling(is_far=True)),
    ]
    assert len({facts(**change) for change in changes}) == len(changes)


@pytest.mark.parametrize("sizes", [(3, 5), (21, 2)])
def test_twins_are_generated_once_and_each_gets_its_own_sizes(monkeypatch, sizes):
    cells, generate = [], program.tile_function
    monkeypatch.setattr(program, "tile_function", lambda *a: cells.append(a) or generate(*a))
    model = parse(
        """g (float[A, B] x, float[B, A] z) => (float[B, A] y, float[A, B] w) {
            y = Transpose(x)  w = Transpose(z)
        }"""
    )
    compiled = lw.compile(model, cache=False)
    for shape in ((7, 9), sizes):
        cells.clear()
        feeds = {"x": noise(*shape), "z": np.negative(noise(*shape[::-1]))}
        assert_close(compiled.run(feeds), reference(model, feeds))
    assert len(cells) == 1
