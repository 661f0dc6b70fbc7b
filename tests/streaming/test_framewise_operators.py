"""Operators that stream because they leave the time axis alone."""

import pytest

import loopwise as lw
from tests.streaming.driver import Streamed
from tests.streaming.test_native import Compiled
from tests.streaming.test_operators import GAP, model
from tests.support import noise

FOUR = {"outputs": "float[?,?,?,?] y"}
CASES = {
    "Einsum": model('y = Einsum<equation="btc,dc->bdt">(x, w)', w=noise(3, 2)),
    "attention by Einsum": model(
        f'{GAP}  scores = Einsum<equation="bqc,bkc->bqk">(x, x)  far = Abs(gap)'
        "  near = Less(far, three)  masked = Where(near, scores, low)  w = Softmax(masked)"
        '  y = Einsum<equation="bqk,bkc->bqc">(w, x)'
    ),
    "DFT": model("y = DFT<axis=2, onesided=1>(x)", "float[1,T,8,1] x", **FOUR),
    "DFT with its axis as an operand": model(
        "y = DFT<inverse=1>(x, , one)", "float[1,6,T,2] x", opset=20, **FOUR
    ),
    "TopK": model("y, places = TopK(x, third)", "float[1,T,5] x"),
    "DepthToSpace": model("y = DepthToSpace<blocksize=2>(x)", "float[T,8,1,3] x", **FOUR),
    "LpPool": model("y = LpPool<kernel_shape=[3], pads=[1,1]>(x)", "float[1,2,T] x"),
    "LpNormalization": model("y = LpNormalization(x)"),
}
MIXING = {
    "Einsum": model('y = Einsum<equation="btc,btd->bcd">(x, x)'),
    "DFT": model("y = DFT<axis=1>(x)"),
    "TopK": model("y, places = TopK<axis=1>(x, second)"),
}


@pytest.mark.parametrize("name", CASES)
def test_streams(name):
    streamed = Streamed(CASES[name], chunk=4)
    streamed.check_lengths([3, 8, 23])
    streamed.general = Compiled(streamed.chunks.general)
    streamed.steady = Compiled(streamed.chunks.steady)
    streamed.check_lengths([23])


@pytest.mark.parametrize("name", MIXING)
def test_work_along_time_is_refused(name):
    with pytest.raises(lw.LoopwiseError, match=name):
        Streamed(MIXING[name], chunk=4)
