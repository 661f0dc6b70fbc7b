"""Grouped heads and scales cost no pass over the keys, however they are spelled."""

import numpy as np
import pytest

import loopwise as lw
from loopwise import pipeline
from loopwise.graph import Symbol, verify
from loopwise.options import Options
from tests.rewrite.checks import checked, feeds_for, operators
from tests.rewrite.test_rules import model_of
from tests.support import assert_close, noise, reference

INPUTS = "[B,6,Q,4] q, [B,2,T,4] key, [B,2,T,4] value, [B,1,Q,T] mask"
_JOIN = """{x}s = Shape({x})  {x}b = Slice({x}s, [0], [1])  {x}t = Slice({x}s, [2], [4])
    {x}j = Concat<axis=0>({x}b, [6], {x}t)  {x}r = Reshape({x}e, {x}j)"""
REPEATS = {
    "expand": "{x}u = Unsqueeze({x}, [2])  {x}e = Expand({x}u, [1,1,3,1,1]) " + _JOIN,
    "expand whole": "{x}u = Unsqueeze({x}, [1])  {x}e = Expand({x}u, [1,3,1,1,1]) " + _JOIN,
    "interleave": "{x}u = Unsqueeze({x}, [2])  {x}e = Tile({x}u, [1,1,3,1,1]) " + _JOIN,
    "stack": "{x}u = Unsqueeze({x}, [2])  {x}e = Concat<axis=2>({x}u, {x}u, {x}u) " + _JOIN,
    "tile": "{x}r = Tile({x}, [1,3,1,1])",
    "concat": "{x}r = Concat<axis=1>({x}, {x}, {x})",
    "gather": "{x}r = Gather<axis=1>({x}, [0,0,0,1,1,1])",
    "gather whole": "{x}r = Gather<axis=1>({x}, [0,1,0,1,0,1])",
    "tokens first": """{x}p = Transpose<perm=[0,2,1,3]>({x})  {x}u = Unsqueeze({x}p, [3])
        {x}e = Expand({x}u, [1,1,1,3,1])  {x}j = Reshape({x}e, [0,0,6,4])
        {x}r = Transpose<perm=[0,2,1,3]>({x}j)""",
}
SDPA = """t = Transpose<perm=[0,1,3,2]>(keyr)  a = Mul(q, 0.7)  b = Mul(t, 0.7)  s = MatMul(a, b)
    masked = Add(s, mask)  p = Softmax<axis=3>(masked)  bad = IsNaN(p)  safe = Where(bad, 0.0, p)
    o = MatMul(safe, valuer)"""
COPYING = {"Expand", "Tile", "Gather", "Concat"}


def attention(repeat, body=SDPA + " y = Relu(o)", opset=18, inputs=INPUTS):
    return model_of(
        inputs, " ".join([repeat.format(x="key"), repeat.format(x="value"), body]), opset
    )


def simplified(model):
    """The nodes that handle floats, when every named size is a run-time one."""
    symbols = {name: Symbol(name) for name in "BQT"}
    shapes = {
        info.name: tuple(
            symbols.get(d.dim_param, d.dim_value) for d in info.type.tensor_type.shape.dim
        )
        for info in model.graph.input
    }
    example = {symbol: size for size, symbol in enumerate(symbols.values(), 7)}
    graph = pipeline.specialize(pipeline.prepare(model, Options()), Options(), shapes, {}, example)
    verify(graph)
    return [node for node in graph.nodes() if node.outputs[0].dtype == np.float32]


def assert_runs(model, sizes=(1, 3, 5)):
    compiled = lw.compile(model)
    for size in sizes:
        feeds = feeds_for(model, size)
        assert_close(compiled.run(feeds), reference(model, feeds))


@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads_become_a_broadcast(name):
    model = attention(REPEATS[name])
    nodes = simplified(model)
    assert COPYING.isdisjoint(node.op_type for node in nodes)
    assert [n.outputs[0].rank for n in nodes if n.op_type in ("MatMul", "Softmax")] == [5, 5, 5]
    assert all(n.outputs[0].shape[-1] == 4 for n in nodes if n.op_type == "Mul")
    assert_runs(model, (3,))


@pytest.mark.parametrize("opset", [13, 18])
def test_sizes_may_change(opset):
    assert_runs(attention(REPEATS["expand"], opset=opset))


def test_one_key_for_all_heads():
    model = attention("{x}r = Expand({x}, [1,6,1,1])", inputs=INPUTS.replace("B,2", "B,1"))
    assert COPYING.isdisjoint(node.op_type for node in simplified(model))
    assert_runs(model, (3,))


def test_heads_that_share_an_axis_with_the_batch():
    body = """qs = Shape<start=2>(q)  qj = Concat<axis=0>([-1], qs)  a = Reshape(q, qj)
        kj = Concat<axis=0>([-1], keyt)  b = Reshape(keyr, kj)  t = Transpose<perm=[0,2,1]>(b)
        s = MatMul(a, t)  p = Softmax(s)  c = Reshape(valuer, kj)  y = MatMul(p, c)"""
    model = attention(REPEATS["expand"], body)
    assert COPYING.isdisjoint(node.op_type for node in simplified(model))
    assert_runs(model)


def test_the_weights_may_be_read_again():
    body = (
        SDPA
        + " total = ReduceSum(p, [1,3])  peak = ReduceMax(masked, [3])  y = Sum(o, total, peak)"
    )
    assert_runs(attention(REPEATS["gather"], body), (3,))


@pytest.mark.parametrize(
    ("repeat", "body"),
    [
        ("{x}r = Gather<axis=1>({x}, [0,0,1,0,1,1])", SDPA + " y = Relu(o)"),
        (REPEATS["tile"], SDPA.replace("axis=3", "axis=1") + " y = Relu(o)"),
        (
            REPEATS["tile"].replace("key", "value"),
            SDPA.replace("b = Mul(t,", "b = Div(t,") + " y = Relu(o)",
        ),
        (
            "{x}r = Tile({x}, [1,1,1,2])",
            "t = Transpose<perm=[0,1,3,2]>(keyr) y = MatMul(valuer, t)",
        ),
    ],
    ids=["irregular heads", "softmax over heads", "a gain", "repeated channels"],
)
def test_near_misses(repeat, body):
    assert_runs(attention(repeat, body), (3,))


def test_keys_and_values_may_be_repeated_in_different_orders():
    repeats = REPEATS["tile"].format(x="key") + REPEATS["gather"].format(x="value")
    assert_runs(model_of(INPUTS, f"{repeats} {SDPA} y = Relu(o)"), (3,))


def test_a_factor_stays_where_no_softmax_follows():
    model = model_of("[Q,4] q, [4,T] key", "b = Mul(key, 0.1)  s = MatMul(q, b)  y = Floor(s)")
    assert next(n for n in simplified(model) if n.op_type == "Mul").input(0).name == "key"


def test_the_standard_operator():
    model = model_of(INPUTS, "y = Attention(q, key, value, mask)", 23)
    assert COPYING.isdisjoint(
        n.op_type for n in simplified(model) if n.outputs[0].shape[-1:] == (4,)
    )
    assert_runs(model, (3,))


def test_hidden_rows_and_nan():
    model = attention(REPEATS["expand"])
    feeds = feeds_for(model, 3) | {"mask": noise(3, 1, 3, 3)}
    feeds["mask"][0, 0, 1] = -np.inf
    feeds["key"][1, 0, 2, 0] = feeds["value"][1, 0, 2, 1] = np.nan
    feeds["mask"][2, 0, 0, 0] = np.inf
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))


def test_files_keep_their_spelling():
    assert operators(checked(attention(REPEATS["tile"]))).count("Tile") == 2
