"""Small forms of what PyTorch's two exporters write for common streaming layers."""

import numpy as np
import pytest

import loopwise as lw
from tests.streaming.driver import Streamed
from tests.streaming.test_operators import END, GAP, POSITIONS, attention, model
from tests.support import noise

IMAGE = "float[?,?,?,?] y"
BYTES = np.arange(12, dtype=np.uint8) * 20
QUANTIZED = {"scale": np.float32(0.05), "wide": np.float32(4), "middle": np.uint8(100)}


def folded(taps, stride, dilation=1, pads=(0, 0)):
    return model(
        "s = Shape<start=2>(x)  a = Mul(s, stride)  b = Add(a, rest)"
        f" image = Concat<axis=0>(third, b)  y = Col2Im<strides=[1,{stride}],"
        f" dilations=[1,{dilation}], pads=[0,{pads[0]},0,{pads[1]}]>(x, image, block)",
        f"float[2,{4 * taps},T] x",
        IMAGE,
        stride=stride,
        rest=(taps - 1) * dilation + 1 - stride - sum(pads),
        block=[2, taps],
    )


def padded_to(rounding):
    return model(
        f"s = Shape(x)  n = Gather(s, one)  f = Cast<to=1>(n)  {rounding}  c = Cast<to=7>(r)"
        " m = Mul(c, three)  d = Sub(m, n)  e = Unsqueeze(d, first)"
        ' pads = Concat<axis=0>(zeros, e, first)  z = Pad<mode="edge">(x, pads)'
        " y = Reshape(z, shape)",
        zeros=[0] * 4,
        shape=[1, -1, 6],
        hop=np.float32(3),
        unit=np.float32(1),
    )


def assigned(frames):
    return model(
        f"{POSITIONS}  {frames}  u = Slice(x, first, second, third)  v = Neg(u)  size = Shape(v)"
        " c = Unsqueeze(i, second)  t = Expand(c, size)  j = Unsqueeze(t, last)"
        " b = Expand(zero, size)  h = Unsqueeze(b, last)  o = Expand(one, size)"
        " k = Unsqueeze(o, last)  places = Concat<axis=-1>(h, j, k)  y = ScatterND(x, places, v)",
        last=[-1],
    )


def relative(padding):
    return attention(
        f"{GAP}  far = Abs(gap)  near = Less(far, three)  t = Shape<start=1, end=2>(x)"
        " a = Sub(middle, t)  b = Add(middle, t)  c = Sub(b, second)"
        " rows = Slice(table, a, c, second)  m = MatMul(rows, weights)  r = Add(bias, m)"
        f" u = Transpose<perm=[0,2,1]>(r)  all = MatMul(x, u)  {padding}"
        " turned = Concat<axis=0>(second, back, t)  tall = Reshape(padded, turned)"
        " rest = Slice(tall, second, end, second)  whole = Shape(all)"
        " wide = Reshape(rest, whole)  own = Slice(wide, first, t, third)"
        " both = Add(scores, own)  masked = Where(near, both, low)",
        middle=[20],
        back=[-1],
        front=[0, 0, 1, 0, 0, 0],
        behind=[0, 0, 0, 0, 0, 1],
        table=noise(1, 39, 3),
        weights=noise(3, 2),
        bias=noise(2),
    )


def interpolated(factor):
    return model(
        "s = Shape(x)  n = Gather(s, two)  m = Mul(n, factor)  p = Range(zero, m, one)"
        " f = Cast<to=1>(p)  a = Add(f, half)  b = Mul(a, step)  c = Sub(b, half)"
        " at = Clip(c, nought)  i = Cast<to=7>(at)  j = Add(i, one)  top = Sub(n, one)"
        " k = Clip(j, , top)  t = Transpose<perm=[2,0,1]>(x)  ii = Unsqueeze(i, last)"
        " kk = Unsqueeze(k, last)  g = GatherND(t, ii)  h = GatherND(t, kk)"
        " u = Transpose<perm=[1,2,0]>(g)  v = Transpose<perm=[1,2,0]>(h)  e = Cast<to=1>(i)"
        " d = Sub(at, e)  share = Clip(d, nought, unit)  w = Sub(v, u)  z = Mul(w, share)"
        " y = Add(u, z)",
        "float[1,2,T] x",
        factor=factor,
        step=np.float32(1 / factor),
        half=np.float32(0.5),
        unit=np.float32(1),
        last=[-1],
    )


CASES = {
    "relative positions, skewed with Pad": relative("padded = Pad(all, front)"),
    "relative positions, skewed with Concat": relative(
        "size = Concat<axis=0>(second, t, second)  z = ConstantOfShape(size)"
        " padded = Concat<axis=-1>(z, all)"
    ),
    "linear interpolation by indices": interpolated(4),
    "overlap and add": folded(8, 2),
    "overlap and add, cropped and dilated": folded(3, 2, 2, (1, 2)),
    "blocks with gaps between them": folded(2, 3),
    "padding to a length that is rounded up in floats": padded_to(
        "a = Sub(f, hop)  b = Div(a, hop)  g = Add(b, unit)  r = Ceil(g)"
    ),
    "padding to a length that is rounded down in floats": padded_to(
        "a = Div(f, hop)  b = Floor(a)  r = Add(unit, b)"
    ),
    "padding to a length that is truncated": padded_to("a = Add(f, hop)  r = Div(a, hop)"),
    "pixel shuffle": model(
        'y = DepthToSpace<blocksize=2, mode="CRD">(x)', "float[1,8,T,3] x", IMAGE
    ),
    "pixel unshuffle": model("y = SpaceToDepth<blocksize=2>(x)", "float[1,2,4,T] x", IMAGE),
    "pre-emphasis": model(
        "h = Slice(x, first, second, second)  a = Slice(x, second, end, second)"
        " b = Slice(x, first, back, second)  d = Sub(a, b)  y = Concat<axis=1>(h, d)",
        back=[-1],
    ),
    "the best channel of each frame": model(
        "i = ArgMax<axis=2>(x)  j = Pad(i, pads)  z = Pad(x, pads)"
        " y = GatherElements<axis=2>(z, j)",
        pads=[0, 1, 0, 0, 2, 0],
    ),
    "one hot": model(
        "i = ArgMax<axis=2, keepdims=0>(x)  y = OneHot<axis=1>(i, three, values)",
        values=np.float32([0, 1]),
    ),
    "a channel written by its index": model(
        "i = ArgMin<axis=2>(x)  m = ReduceMax(x, third)  y = ScatterElements<axis=2>(x, i, m)"
    ),
    "channels picked by GatherND": model(
        "y = GatherND(x, picks)", "float[3,T,2] x", picks=[[2], [0]]
    ),
    "tokens looked up by GatherND": model(
        "y = GatherND(table, x)", "int64[1,T,1] x", table=noise(4, 3)
    ),
    "channels assigned with constant indices": model(
        "u = Slice(x, first, second, first)  y = ScatterND(x, rows, u)",
        "float[3,T,2] x",
        rows=[[2]],
    ),
    "a channel assigned with a grid of indices": assigned("i = Identity(p)"),
    "a convolution of bytes": model(
        "q = QuantizeLinear(x, scale, middle)"
        " c = QLinearConv<pads=[2,1]>(q, scale, middle, w, scale, middle, wide, middle)"
        " y = DequantizeLinear(c, wide, middle)",
        "float[1,2,T] x",
        w=BYTES.reshape(2, 2, 3),
        **QUANTIZED,
    ),
    "a product of bytes": model(
        "q = QuantizeLinear(x, scale, middle)"
        " c = QLinearMatMul(q, scale, middle, w, scale, middle, wide, middle)"
        " y = DequantizeLinear(c, wide, middle)",
        w=BYTES.reshape(2, 6),
        **QUANTIZED,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_streams_exactly(name):
    least = Streamed(CASES[name])
    least.check_lengths([2, 3, 7, 12, 14])
    Streamed(CASES[name], chunk=5 * least.chunks.chunk).check_lengths([2, 3, 7, 12, 14])


REFUSED = {
    "a skew that pads the other side": relative("padded = Pad(all, behind)"),
    "interpolation by a step that is rounded": interpolated(3),
    "a constant stretched to the length": model(
        "s = Shape(x)  e = Resize(shape, , , s)  y = Add(x, e)", shape=noise(1, 3, 2)
    ),
    "a pattern that runs on from one sequence into the next": model(
        "s = Shape<start=1>(x)  z = Concat<axis=0>(s, third)  e = Expand(pair, z)"
        " f = Reshape(e, flat)  g = Reshape(x, flat)  a = Add(f, g)  y = Reshape(a, back)",
        "float[2,T] x",
        "float[?,?] y",
        pair=np.float32([1, 5]),
        flat=[-1],
        back=[2, -1],
    ),
    "frames assigned to other frames": assigned("i = Div(p, two)"),
    "an element of the first frame alone": model(
        "y = ScatterElements<axis=2>(x, at, u)", at=[[[1]]], u=noise(1, 1, 1)
    ),
    "a length whose rounding depends on the last bit": model(
        "s = Shape<start=1, end=2>(x)  f = Cast<to=1>(s)  a = Div(f, step)  b = Mul(a, step)"
        " c = Floor(b)  n = Cast<to=7>(c)  y = Slice(x, first, n, second)",
        step=np.float32(41),
    ),
    "first frames that run backwards": model(
        "h = Slice(x, second, far, second, back)  a = Slice(x, third, end, second)"
        " n = Neg(a)  y = Concat<axis=1>(h, n)",
        back=[-1],
        far=[-END],
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_near_miss_is_refused(name):
    with pytest.raises(lw.StreamError):
        lw.to_streaming(REFUSED[name], chunk=4)
