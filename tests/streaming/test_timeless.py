"""What depends only on inputs without time is computed when they change."""

import pickle

import numpy as np
import pytest

import loopwise as lw
from loopwise.frontends.sources import load_graph
from loopwise.options import Options
from loopwise.streaming import Request, to_chunks
from loopwise.streaming.timeless import split_prelude
from tests.streaming.test_operators import model
from tests.support import assert_close, noise, reference


def cross_attention(rows):
    return model(
        "k = MatMul(memory, w)  t = Transpose<perm=[0,2,1]>(k)  e = Gather(table, x)"
        " s = MatMul(e, t)  p = Softmax(s)  y = MatMul(p, memory)",
        f"int64[1,T] x, float[1,{rows},2] memory",
        w=noise(2, 2),
        table=noise(4, 2),
    )


def test_the_keys_leave_the_chunks():
    chunks = to_chunks(load_graph(cross_attention(5)), Request(), Options())
    prelude = split_prelude(chunks.graphs, 2, ["memory"])
    assert {node.op_type for node in prelude.graph.members} == {"MatMul", "Transpose"}
    assert [node.op_type for node in chunks.steady.members].count("MatMul") == 2


@pytest.mark.parametrize("rows", [5, 2000])
def test_a_change_shows_at_once_also_after_a_failed_push(rows):
    source, x = cross_attention(rows), np.array([[1, 3]])
    stream, memory = lw.stream(source), np.zeros((1, rows, 2), np.float32)
    for turn in range(12):
        if turn % 3 == 1:
            memory[0, -1] = noise(2, seed=turn) * 9  # In place, so the array stays the same object.
        if turn % 2:
            with pytest.raises(lw.FeedError):
                stream.push({"x": x + 9, "memory": memory + turn % 4 // 2})
        if turn in (5, 8):
            stream = stream.fork() if turn == 5 else pickle.loads(pickle.dumps(stream))
        feeds = {"x": x, "memory": memory}
        assert_close(stream.push(feeds), reference(source, feeds))
