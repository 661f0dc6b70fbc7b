"""Recurrent cells in the ways that people write them, and ways to run and inspect them."""

from collections import Counter

import numpy as np
import onnx

from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.sources import load_graph
from loopwise.graph import verify
from loopwise.options import Options
from loopwise.recurrence import optimize_loops
from tests.support import noise, parse


def weights(rows, columns, seed=0):
    return noise(rows, columns, seed=seed) / np.float32(2 * np.sqrt(rows))


def hoisted(model, native=False, **options):
    graph = load_graph(model)
    chosen = Options.of(**options)
    graph.context.preserve = chosen.preserve
    optimize_loops(graph, chosen, native=native)
    verify(graph)
    written = write_model(graph)
    onnx.checker.check_model(written, full_check=True)
    return written


def bodies(model):
    """For each loop of the main graph, how often each operator is in its body."""
    loops = [node for node in model.graph.node if node.op_type in ("Scan", "Loop")]
    graphs = [next(a.g for a in node.attribute if a.name == "body") for node in loops]
    return [Counter(n.op_type for n in g.node if n.op_type != "Identity") for g in graphs]


def cell(text, opset=18, width=8):
    """A model with the usual weights at hand. All take `x`, of shape [T, 2, width]."""
    n = width
    return parse(
        text.replace("#", str(n)),
        opset,
        W=weights(n, n),
        U=weights(n, n, 1),
        V=weights(n, n, 2),
        R=weights(n, n, 3),
        WU=weights(2 * n, n),
        G=weights(2 * n, 4 * n),
        K=noise(2, 4, 3) / 8,
        bias=noise(n),
        gate_bias=noise(4 * n),
        h0=noise(2, n),
        zero=np.int64(0),
        one=np.int64(1),
        first=np.array([0]),
        yes=np.array(True),
    )


HEAD = "g (float[T,2,#] x) => (float[2,#] last, float[T,2,#] y)"
STEP = "step (float[2,#] h, float[2,#] xt) => (float[2,#] next, float[2,#] out)"
TURN = "step (int64 i, bool go, float[2,#] h) => (bool more, float[2,#] next, float[2,#] out)"
ELMAN = """p = MatMul(xt, W)  q = MatMul(h, U)  s = Add(p, q)  b = Add(s, bias)  next = Tanh(b)
    out = MatMul(next, V)"""


def scan(body, attributes=""):
    call = f"Scan <num_scan_inputs = 1, {attributes} body = {STEP} {{ {body} }}> (h0, x)"
    return f"{HEAD} {{ last, y = {call} }}"


def counted(body):
    return f"""{HEAD} {{ shape = Shape(x)  n = Gather(shape, zero)
        last, y = Loop <body = {TURN} {{ more = Identity(go)  {body} }}> (n, yes, h0) }}"""


CELLS = {
    "elman": scan(ELMAN),
    "reverse": scan(ELMAN, "scan_input_directions = [1], scan_output_directions = [1],"),
    "reads_backward": scan(ELMAN, "scan_input_directions = [1],"),
    "writes_backward": scan(ELMAN, "scan_output_directions = [1],"),
    "concat": scan(
        "c = Concat<axis = -1>(h, xt)  s = Gemm(c, WU, bias)  next = Tanh(s)  out = Relu(next)"
    ),
    "chained_gemms": scan(
        "q = Gemm(h, U, bias)  s = Gemm<transB = 1>(xt, W, q)  next = Tanh(s)  out = Neg(next)"
    ),
    "convolutional": scan(
        """a = Unsqueeze(xt, first)
        b = Unsqueeze(h, first)  j = Concat<axis = 1>(a, b)  v = Conv<pads = [1, 1]>(j, K)
        s = Squeeze(v, first)  next = Tanh(s)  out = Neg(next)"""
    ),
    "columns": scan(
        """a = Transpose(xt)  b = Transpose(h)  c = Concat<axis = 0>(a, b)  w = Transpose(WU)
        s = MatMul(w, c)  t = Transpose(s)  next = Tanh(t)  out = Softmax(next)"""
    ),
    "normalised": scan(
        """p = MatMul(xt, W)  n = LayerNormalization(p, bias, bias)  q = MatMul(h, U)
        s = Add(n, q)  m = LayerNormalization(s, bias)  next = Tanh(m)
        out = LayerNormalization(next, bias)"""
    ),
    "difference": scan("next = Identity(xt)  out = Sub(xt, h)"),
    "backward_difference": scan("next = Exp(xt)  out = Sub(xt, h)", "scan_input_directions = [1],"),
    "nested": scan(
        """p = MatMul(xt, W)  s = Add(p, h)
        total, next = Scan <num_scan_inputs = 1, body = row (float[#] a, float[#] r)
            => (float[#] a2, float[#] r2) {
            e = MatMul(r, V)  f = MatMul(a, U)  k = Add(e, f)  a2 = Tanh(k)  r2 = MatMul(a2, R)
        }> (bias, s)
        out = Add(next, total)"""
    ),
    "gathered": counted("xt = Gather(x, i) " + ELMAN),
    "gathered_backward": counted("m = Sub(n, one)  j = Sub(m, i)  xt = Gather(x, j) " + ELMAN),
    "sliced": counted(
        """a = Unsqueeze(i, first)  e = Add(a, one)  row = Slice(x, a, e, first)
        xt = Squeeze(row, first) """
        + ELMAN
    ),
    "counter_as_data": counted(
        """row = Gather(x, i)  t = Cast<to = 1>(i)  w = Sin(t)  xt = Mul(row, w) """ + ELMAN
    ),
    "lstm": """g (float[T,2,#] x) => (float[2,#] last, float[T,2,#] y) {
        last, memory, y = Scan <num_scan_inputs = 1, body = step
            (float[2,#] h, float[2,#] c, float[2,#] xt)
            => (float[2,#] h2, float[2,#] c2, float[2,#] out) {
            j = Concat<axis = 1>(xt, h)  p = MatMul(j, G)  s = Add(p, gate_bias)
            i, o, f, g = Split<axis = 1, num_outputs = 4>(s)
            si = Sigmoid(i)  so = Sigmoid(o)  sf = Sigmoid(f)  tg = Tanh(g)
            a = Mul(sf, c)  b = Mul(si, tg)  c2 = Add(a, b)  tc = Tanh(c2)  h2 = Mul(so, tc)
            out = Identity(h2)
        }> (h0, h0, x) }""",
    "stacked": """g (float[T,2,#] x) => (float[2,#] last, float[T,2,#] y) {
        low, last, y = Scan <num_scan_inputs = 1, body = step
            (float[2,#] a, float[2,#] b, float[2,#] xt)
            => (float[2,#] a2, float[2,#] b2, float[2,#] out) {
            p = MatMul(xt, W)  q = MatMul(a, U)  s = Add(p, q)  a2 = Tanh(s)
            r = MatMul(a2, V)  t = MatMul(b, R)  u = Add(r, t)  b2 = Tanh(u)  out = Add(b2, xt)
        }> (h0, h0, x) }""",
    "while": """g (float[T,2,#] x) => (float[2,#] last, int64 end, float[T,2,#] y)
        <int64 forever = {9223372036854775807}> {
        shape = Shape(x)  n = Gather(shape, zero)  enter = Less(zero, n)
        last, end, y = Loop <body = step (int64 i, bool go, float[2,#] h, int64 j)
            => (bool more, float[2,#] next, int64 j2, float[2,#] out) {
            xt = Gather(x, j)  j2 = Add(j, one)  more = Less(j2, n) """
    + ELMAN
    + "}> (forever, enter, h0, zero) }",
    "dilated": """g (float[T,2,#] x)
        => (float[2,#] l1, float[2,#] l2, float[2,#] l3, float[T,2,#] y) {
        h1 = Neg(h0)  h2 = Abs(h0)
        l1, l2, l3, y = Scan <num_scan_inputs = 1, body = step
            (float[2,#] a, float[2,#] b, float[2,#] c, float[2,#] xt)
            => (float[2,#] a2, float[2,#] b2, float[2,#] c2, float[2,#] out) {
            p = MatMul(xt, W)  q = MatMul(c, U)  s = Add(p, q)  a2 = Tanh(s)
            b2 = Identity(a)  c2 = Identity(b)  out = Identity(a2)
        }> (h0, h1, h2, x) }""",
}
