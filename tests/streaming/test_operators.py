"""The spellings of time that the random networks do not reach."""

import numpy as np
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed
from tests.support import noise, parse

END = np.iinfo(np.int64).max
LENGTHS = [1, 2, 3, 4, 7, 8, 12, 23, 24]
POSITIONS = "s = Shape(x)  n = Gather(s, one)  p = Range(zero, n, one)"
GAP = f"{POSITIONS}  q = Unsqueeze(p, second)  gap = Sub(q, p)"
SCORES = "k = Transpose<perm=[0,2,1]>(x)  scores = MatMul(x, k)"
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "three": 3,
    "four": 4,
    "first": [0],
    "second": [1],
    "third": [2],
    "end": [END],
    "low": np.float32(-np.inf),
    "nought": np.float32(0),
}


def model(body, inputs="float[1,T,2] x", outputs="float[?,?,?] y", opset=18, **weights):
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **CONSTANTS, **weights)


def attention(mask, **weights):
    return model(f"{SCORES} {mask} w = Softmax(masked)  y = MatMul(w, x)", **weights)


CASES = {
    "convolution in two dimensions": model(
        'y = Conv<auto_pad="SAME_LOWER", strides=[1,2]>(x, w)',
        "float[2,2,T,7] x",
        "float[?,?,?,?] y",
        w=noise(3, 2, 4, 2),
    ),
    "transposed in two dimensions": model(
        'y = ConvTranspose<auto_pad="SAME_UPPER", strides=[3,2]>(x, w)',
        "float[1,2,4,T] x",
        "float[?,?,?,?] y",
        w=noise(2, 3, 4, 5),
    ),
    "average in two dimensions": model(
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2], ceil_mode=1>(x)",
        "float[1,2,T,6] x",
        "float[?,?,?,?] y",
    ),
    "time as the batch of a convolution": model(
        "t = Transpose<perm=[1,0,2]>(x)  y = Conv<pads=[1,1]>(t, w)", w=noise(3, 1, 3)
    ),
    "padding of both time and channels": model(
        'y = Pad<mode="reflect">(x, pads)', pads=[0, 2, 1, 0, 3, 1]
    ),
    "padding to a multiple": model(
        "s = Shape<start=1, end=2>(x)  r = Mod(s, four)  d = Sub(four, r)  e = Mod(d, four)"
        " pads = Concat<axis=0>(zeros, e, first)  z = Pad(x, pads)  y = Reshape(z, shape)",
        zeros=[0] * 4,
        shape=[1, -1, 8],
    ),
    "zeros up to a multiple, by Concat": model(
        "s = Shape<start=1, end=2>(x)  r = Neg(s)  e = Mod(r, four)"
        " size = Concat<axis=0>(second, e, third)  t = ConstantOfShape(size)"
        " z = Concat<axis=1>(x, t)  y = Reshape(z, shape)",
        shape=[1, -1, 8],
    ),
    "the last frame up to a multiple": model(
        "s = Shape<start=1, end=2>(x)  r = Neg(s)  e = Mod(r, four)"
        " size = Concat<axis=0>(second, e, third)  a = Slice(x, back, end, second)"
        " t = Expand(a, size)  z = Concat<axis=1>(x, t)  y = Reshape(z, shape)",
        shape=[1, -1, 8],
        back=[-1],
    ),
    "the whole receptive field padded at once": model(
        "z = Pad(x, pads)  a = Conv(z, w)  b = Tanh(a)  c = Conv<dilations=[3]>(b, w)  y = Relu(c)",
        "float[1,2,T] x",
        pads=[0, 0, 8, 0, 0, 0],
        w=noise(2, 2, 3),
    ),
    "a cubic resize to given sizes": model(
        's = Shape(x)  z = Mul(s, by)  y = Resize<mode="cubic">(x, , , z)',
        "float[1,1,T,3] x",
        "float[?,?,?,?] y",
        by=[1, 1, 3, 2],
    ),
    "a resize of another axis": model(
        'y = Resize<mode="linear">(x, , by)',
        "float[1,1,T,3] x",
        "float[?,?,?,?] y",
        by=np.float32([1, 1, 1, 2]),
    ),
    "an antialiased resize": model(
        'y = Resize<mode="linear", antialias=1, exclude_outside=0>(x, , by)',
        "float[1,1,3,T] x",
        "float[?,?,?,?] y",
        by=np.float32([1, 1, 1, 0.5]),
    ),
    "the first and last frames repeated": model(
        "a = Slice(x, first, second, second)  h = Tile(a, times)  g = Gather<axis=1>(x, last)"
        " t = Unsqueeze(g, second)  y = Concat<axis=1>(h, x, t, t)",
        times=[1, 3, 1],
        last=-1,
    ),
    "a reflection spelled with slices": model(
        "a = Slice(x, second, stop, second)  h = Slice(a, back, far, second, back)"
        " t = Slice(x, near, away, second, back)  y = Concat<axis=1>(h, x, t)",
        stop=[3],
        back=[-1],
        far=[-END],
        near=[-2],
        away=[-5],
    ),
    "frames unfolded by Gather": model(
        "s = Shape(x)  n = Gather(s, one)  m = Sub(n, two)  p = Range(zero, m, two)"
        " q = Unsqueeze(p, second)  i = Add(q, taps)  f = Gather<axis=1>(x, i)  y = Tanh(f)",
        outputs="float[?,?,?,?] y",
        taps=[0, 1, 2],
    ),
    "frames repeated by Gather": model(
        "s = Shape(x)  n = Gather(s, one)  m = Mul(n, three)  p = Range(zero, m, one)"
        " i = Div(p, three)  y = Gather<axis=1>(x, i)"
    ),
    "a stride after a table of positions": model(
        "s = Shape<start=2>(x)  e = Slice(table, first, s, third)  a = Add(e, x)"
        " y = MaxPool<kernel_shape=[2], strides=[2]>(a)",
        "float[1,2,T] x",
        table=noise(1, 2, 100),
    ),
    "a split along time": model(
        "s = Shape<start=1, end=2>(x)  r = Sub(s, second)  parts = Concat<axis=0>(second, r)"
        " a, y = Split<axis=1>(x, parts)"
    ),
    "both ways over frequency, with time in the batch": model(
        "r = Reshape(x, rows)  t = Transpose<perm=[1,0,2]>(r)  s = Shape<start=1, end=2>(t)"
        " z = Concat<axis=0>(third, s, third)  h = ConstantOfShape(z)"
        ' g = GRU<direction="bidirectional", hidden_size=2>(t, w, u, , , h)'
        " b = Transpose<perm=[2,0,1,3]>(g)  c = Reshape(b, back)  y = Pad(c, pads)",
        "float[3,T,4,2] x",
        rows=[-1, 4, 2],
        back=[3, -1, 16],
        pads=[0, 1, 0, 0, 1, 0],
        w=noise(2, 6, 2),
        u=noise(2, 6, 2, seed=1),
    ),
    "a recurrence told its own length": model(
        "z = Slice(x, second, end, first)  s = Shape<end=1>(z)  l = Cast<to=6>(s)"
        " y = LSTM<hidden_size=2>(z, w, w, , l)",
        "float[T,1,2] x",
        "float[?,?,?,?] y",
        w=noise(1, 8, 2),
    ),
    "a recurrence that stops at fed lengths": model(
        "y = GRU<hidden_size=2>(x, w, w, , lengths)",
        "float[T,3,2] x, int32[3] lengths",
        "float[?,?,?,?] y",
        w=noise(1, 6, 2),
    ),
    "a shift whose first frame is overwritten": model(
        "z = Pad(x, pads)  s = ScatterElements<axis=1>(z, at, start)  y = Add(s, x)",
        pads=[0, 1, 0, 0, -1, 0],
        at=[[[0, 0]]],
        start=noise(1, 1, 2),
    ),
    "one number of the third frame overwritten": model(
        "y = ScatterND(x, at, new)", at=[[0, 2, 1]], new=noise(1)
    ),
    "a stride shorter than the padding at the end": model(
        "s = Shape<start=2>(x)  r = Neg(s)  e = Mod(r, four)  pads = Concat<axis=0>(zeros, e)"
        " z = Pad(x, pads)  y = Conv<strides=[2]>(z, w)",
        "float[1,2,T] x",
        zeros=[0] * 5,
        w=noise(2, 2, 4),
    ),
    "each frame less the first": model("a = Gather<axis=1>(x, zero)  y = Sub(x, a)"),
    "a gain from the first frames, into a sum": model(
        "a = Slice(x, second, stop, second)  m = ReduceMean(a, second)  z = Mul(x, m)"
        " y = CumSum(z, one)",
        stop=[4],
    ),
    "a scan after a shift": model(
        "z = Slice(x, third, end, second)"
        " last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],"
        " body=b (float[1,2] h, float[1,2] f) => (float[1,2] a, float[1,2] o)"
        " { m = Mul(h, gain)  a = Add(m, f)  o = Tanh(a) }>(start, z)",
        start=noise(1, 2),
        gain=np.float32(0.5),
    ),
    "tokens looked up in a table": model(
        "e = Gather(table, x)  y = Pad(e, pads)",
        "int64[1,T] x",
        table=noise(4, 3),
        pads=[0, 1, 0, 0, 2, 0],
    ),
    "integers and booleans": model(
        "a = Slice(x, second, end, second)  b = Slice(x, first, back, second)  d = Div(a, b)"
        " g = Greater(d, zero)  y = Pad(g, pads)",
        "int64[1,T] x",
        "bool[?,?] y",
        back=[-1],
        pads=[0, 2, 0, 1],
    ),
    "a table of positions": model(
        "s = Shape<start=1, end=2>(x)  e = Slice(table, first, s, second)  y = Add(x, e)",
        table=noise(1, 500, 2),
    ),
    "sines of positions": model(
        f"{POSITIONS}  f = Cast<to=1>(p)  c = Unsqueeze(f, second)  a = Mul(c, rates)  e = Sin(a)"
        " y = Add(x, e)",
        rates=np.float32([1, 0.1]),
    ),
    "a speaker, two inputs and two rates": model(
        "s = Shape(x)  v = Expand(speaker, s)  a = Concat<axis=1>(x, v)  t = Transpose(z)"
        " b = Mul(a, t)  y = Conv<strides=[2], pads=[1,1]>(b, w)  fast = ConvTranspose(b, u)",
        "float[1,2,T] x, float[T,4] z, float[1,2,1] speaker",
        "float[?,?,?] y, float[?,?,?] fast",
        w=noise(1, 4, 3),
        u=noise(4, 1, 3),
    ),
    "a part of a list, and a type taken from it": model(
        "parts = SplitToSequence<axis=2>(x, one)  a = SequenceAt(parts, one)"
        " b = CastLike(three, a)  y = Mul(a, b)"
    ),
    "frames stacked by clamped indexes": model(
        f"{POSITIONS}  column = Unsqueeze(p, second)  near = Add(column, context)"
        " last = Sub(n, one)  at = Clip(near, zero, last)  frames = Gather<axis=1>(x, at)"
        " y = ReduceSum<keepdims=0>(frames, third)",
        context=[-2, 0, 2],
    ),
    "an old opset": model(
        'z = Pad<pads=[0,0,2,0,0,1], mode="edge">(x)  c = Conv(z, w)'
        " y = Slice<starts=[1], ends=[-1], axes=[2]>(c)",
        "float[1,2,T] x",
        opset=9,
        w=noise(2, 2, 3),
    ),
    "a centred STFT": model(
        'p = Pad<mode="reflect">(x, pads)  u = Unsqueeze(p, third)  y = STFT(u, two, window)',
        "float[1,T] x",
        "float[?,?,?,?] y",
        pads=[0, 4, 0, 4],
        window=noise(8),
    ),
    "attention under triangles": attention(
        "s = Shape<start=1>(scores)  ones = ConstantOfShape<value=float[1] {1}>(s)"
        " a = Trilu<upper=0>(ones, one)  b = Trilu(a, back)  seen = Cast<to=9>(b)"
        " masked = Where(seen, scores, low)",
        back=-3,
    ),
    "attention under a stored mask": attention(
        "s = Shape<start=1>(scores)  seen = Slice(table, corner, s)"
        " masked = Where(seen, scores, low)",
        corner=[0, 0],
        table=np.tril(np.triu(np.ones((64, 64), bool), -3), 1),
    ),
    "attention with heads in the batch": model(
        f"{GAP}  far = Abs(gap)  near = Less(far, three)  bias = Where(near, nought, low)"
        " h = Transpose<perm=[2,1,0]>(x)  k = Transpose<perm=[2,0,1]>(x)  flat = MatMul(h, k)"
        " scores = Unsqueeze(flat, first)  masked = Add(scores, bias)  w = Softmax(masked)"
        " bad = IsNaN(w)  safe = Where(bad, nought, w)  u = Squeeze(safe, first)  y = MatMul(u, h)"
    ),
    "quantized, with dropout": model(
        "q = QuantizeLinear(x, scale)  r = DequantizeLinear(q, scale)  d = Dropout(r)"
        " w = DequantizeLinear(bytes, scale)  y = Conv<pads=[1,1]>(d, w)",
        "float[1,2,T] x",
        scale=np.float32(0.125),
        bytes=np.arange(12, dtype=np.uint8).reshape(2, 2, 3),
    ),
    "attention both ways": attention(
        f"{GAP}  far = Abs(gap)  out = Greater(far, two)  masked = Where(out, low, scores)"
    ),
    "attention with a mask by arithmetic": attention(
        f"{GAP}  a = Less(gap, zero)  b = Greater(gap, three)  o = Or(a, b)  f = Cast<to=1>(o)"
        " m = Mul(f, huge)  masked = Sub(scores, m)",
        huge=np.float32(1e9),
    ),
    "attention with two masks and a relative bias": attention(
        f"{GAP}  c = Clip(gap, zero, three)  bias = Gather(table, c)  biased = Add(scores, bias)"
        " a = Less(gap, zero)  past = Where(a, low, biased)  b = Less(gap, four)"
        " masked = Where(b, past, low)",
        table=noise(4),
    ),
    "attention with its softmax written out": model(
        f"{SCORES} {GAP}  far = Abs(gap)  near = Less(far, three)  m = Where(near, scores, low)"
        " top = ReduceMax(m, third)  d = Sub(m, top)  e = Exp(d)  t = ReduceSum(e, third)"
        " w = Div(e, t)  y = MatMul(w, x)"
    ),
    "attention with a bias by GatherND, from one of two heads": model(
        f"{SCORES} {GAP}  c = Clip(gap, zero, three)  i = Unsqueeze(c, third)"
        " bias = GatherND(table, i)  b = Add(scores, bias)  heads = Mul(b, gains)"
        " far = Abs(gap)  near = Less(far, three)  m = Where(near, heads, low)  all = Softmax(m)"
        " w = Slice(all, second, third, first)  y = MatMul(w, x)",
        table=noise(4),
        gains=noise(2, 1, 1),
    ),
    "attention up to an end that is clipped to the length, under a fed mask": model(
        f"{SCORES} {GAP}  ahead = Add(q, two)  stop = Min(ahead, n)  a = Less(p, stop)"
        " b = Less(gap, three)  band = And(a, b)  lots = Mul(length, hundred)"
        " real = Less(p, lots)  seen = And(band, real)"
        " i = Cast<to=7>(seen)  out = Equal(i, zero)  masked = Where(out, low, scores)"
        " w = Softmax(masked)  y = MatMul(w, x)",
        "float[1,T,2] x, int64[1] length",
        hundred=100,
    ),
    "attention that gives zeros where every key is hidden": model(
        f"{SCORES} {GAP}  far = Abs(gap)  near = Less(far, two)  high = Greater(scores, level)"
        " seen = And(near, high)  m = Where(seen, scores, low)  out = Equal(m, low)"
        " i = Cast<to=7>(out)  least = ReduceMin(i, third)  none = Cast<to=9>(least)"
        " s2 = Where(near, scores, low)  w = Softmax(s2)  v = Where(none, nought, w)"
        " y = MatMul(v, x)",
        level=np.float32(1),
    ),
    "attention without a softmax": model(
        f"{SCORES} {GAP}  far = Abs(gap)  near = Less(far, three)  f = Cast<to=1>(near)"
        " w = Mul(scores, f)  y = MatMul(w, x)"
    ),
    "attention to keys at half the rate": model(
        f"k = Slice(x, first, end, second, third)  t = Transpose<perm=[0,2,1]>(k) {POSITIONS}"
        " h = Slice(p, first, end, first, third)  q = Unsqueeze(p, second)  gap = Sub(q, h)"
        " far = Abs(gap)  near = Less(far, four)  scores = MatMul(x, t)"
        " masked = Where(near, scores, low)  w = Softmax(masked)  y = MatMul(w, k)"
    ),
}
NOT_FOR_SHORT_INPUTS = (
    "an old opset",
    "a scan after a shift",
    "a recurrence that stops at fed lengths",
)


@pytest.mark.parametrize("name", CASES)
def test_it_streams_exactly(name):
    least = Streamed(CASES[name])
    lengths = LENGTHS[2:] if name in NOT_FOR_SHORT_INPUTS else LENGTHS
    lengths = [n for n in lengths if least.chunks.output_length("y", n)]
    least.check_lengths(lengths)
    Streamed(CASES[name], chunk=5 * least.chunks.chunk).check_lengths(lengths)


def test_dynamic_quantization_is_refused_with_the_way_out():
    rounded = model("q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)")
    with pytest.raises(lw.UnsupportedError, match=r"(?s)all the frames of \"x\".*lw\.quantize"):
        lw.stream(rounded)
