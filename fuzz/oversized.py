"""Small models that ask for huge things, and models at the stated limits, under a memory cap."""

import argparse
import sys
import time
from functools import partial

import numpy as np
from onnx import helper

import loopwise as lw
from fuzz.campaign import FAULTS, headline
from fuzz.worker import Verdict, Worker, raw_error
from loopwise import limits
from tests.support import parse

_TURN = "(int64 i, bool go, float[1,1,T] h) => (bool more, float[1,1,T] next"
# In each, # stands for a large number, and `n` is a list of that number alone.
GREEDY = {
    "ConstantOfShape": "y = ConstantOfShape(n)",
    "Expand": "a = Unsqueeze(x, three)  y = Expand(a, n)",
    "Tile": "r = Concat<axis = 0>(one, one, n)  y = Tile(x, r)",
    "Range": "r = Range(zero, count, unit)  y = Cast<to = 1>(r)",
    "Pad": 'r = Concat<axis = 0>(n, n)  y = Pad(x, r, "", two)',
    "reflecting Pad": 'r = Concat<axis = 0>(n, n)  y = Pad<mode = "reflect">(x, r, "", two)',
    "wrapping Pad": 'r = Concat<axis = 0>(n, n)  y = Pad<mode = "wrap">(x, r, "", two)',
    "Resize": 'r = Concat<axis = 0>(one, one, n)  y = Resize<mode = "linear">(x, "", "", r)',
    "OneHot": "i = Cast<to = 7>(x)  v = Constant<value_floats = [0.0, 1.0]>()"
    "  y = OneHot(i, count, v)",
    "pool": "y = MaxPool<kernel_shape = [#], pads = [#, 0]>(x)",
    "average": 'y = AveragePool<kernel_shape = [#], auto_pad = "SAME_UPPER">(x)',
    "dilation": "y = Conv<dilations = [#], pads = [#, #]>(x, w)",
    "stride": "y = Conv<strides = [#]>(x, w)",
    "upsampling": "y = ConvTranspose<strides = [#]>(x, w)",
    "LRN": "y = LRN<size = #>(x)",
    "DFT": "a = Unsqueeze(x, three)  y = DFT(a, count)",
    "window": "y = HannWindow(count)",
    "mel": "y = MelWeightMatrix(count, count, count, real, real)",
    "Split": "y, z = Split<axis = 2, num_outputs = #>(x)",
    "filled weights": "s = Concat<axis = 0>(n, one, one)  k = ConstantOfShape(s)  y = Conv(x, k)",
    "outer product": "r = Range(zero, count, unit)  f = Cast<to = 1>(r)  c = Unsqueeze(f, one)"
    "  y = Mul(c, f)",
    "doubling": "a0 = Identity(w)  "
    + "".join(f"a{at + 1} = Concat<axis = 0>(a{at}, a{at})  " for at in range(70))
    + "y = Add(x, a70)",
    "scanned trips": f"""last, y = Loop<body = b {_TURN}, float[1,1,T] out) {{
        more = Identity(go)  next = Sin(h)  out = Cos(h) }}>(count, "", x)""",
}
# These need little memory, and for the largest numbers would take years.
ENDLESS = {
    "trips": f"""y = Loop<body = b {_TURN}) {{ more = Identity(go)  next = Sin(h) }}>
        (count, "", x)""",
    "constant trips": f"""z = Loop<body = b {_TURN}) {{ more = Identity(go)  next = Sin(h) }}>
        (count, "", w)  y = Conv(x, z)""",
}


# What comes before and after the level # within the level @.
_LEVELS = {
    "If": (
        "y@ = If<then_branch = a () => (y#) {",
        "}, else_branch = b () => (z#) { z# = Abs(x) }>(p)",
    ),
    "Loop": (
        "y@ = Loop<body = b (int64 i#, bool go#, float[1,1,T] h#) => (go#, z#) {",
        'z# = Add(h#, y#) }>(once, "", x)',
    ),
}


def greedy(body, number):
    constants = {"n": [number], "count": number, "zero": 0, "unit": 1, "one": [1], "two": [2]}
    constants |= {"three": [3], "real": np.float32(8), "w": np.ones((1, 1, 3), np.float32)}
    text = f"g (float[1,1,T] x) => (y) {{ {body.replace('#', str(number))} }}"
    return parse(text, 20, **constants)


def _model(nodes, functions=(), shape=(1, 1, "T")):
    x, y = (helper.make_tensor_value_info(name, 1, shape) for name in "xy")
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("own", 1)]
    graph = helper.make_graph(nodes, "g", [x], [y])
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)


def chain(count):
    model = _model([])
    names = ["x", *map(str, range(count - 1)), "y"]
    for at in range(count):
        model.graph.node.add(op_type="Neg", input=[names[at]], output=[names[at + 1]])
    return model


def nested(depth, op="If"):
    """As text, which unlike protobuf has no limit of its own."""
    opening, closing = _LEVELS[op]
    parts = [opening.replace("#", str(at)).replace("@", str(at + 1)) for at in range(depth)]
    parts = [*parts[::-1], "y0 = Neg(x)", *(closing.replace("#", str(at)) for at in range(depth))]
    body = " ".join(parts)
    return f"""<ir_version: 10, opset_import: ["": 20]> g (float[1,1,T] x) => (y{depth}) {{
        s = ReduceSum<keepdims = 0>(x)  p = Cast<to = 9>(s)  once = Cast<to = 7>(p)  {body} }}"""


def calls(depth, width=1, last="Neg"):
    """Each function calls the next one `width` times. The last one calls `last`."""

    def call(op, source, result):
        return helper.make_node(op, [source], [result], domain="" if op == "Neg" else "own")

    opsets, functions = [helper.make_opsetid("", 20), helper.make_opsetid("own", 1)], []
    for at in range(depth):
        callee = last if at == depth - 1 else f"f{at + 1}"
        nodes = [call(callee, f"v{n}", f"v{n + 1}") for n in range(width)]
        functions.append(
            helper.make_function("own", f"f{at}", ["v0"], [f"v{width}"], nodes, opsets)
        )
    return _model([call("f0", "x", "y")], functions)


def of_rank(rank):
    axes = f"axes = Constant<value_ints = {list(range(rank - 3))}>()"
    return greedy(f"{axes}  a = Unsqueeze(x, axes)  b = Transpose(a)  y = Add(a, b)", 1)


def of_elements(count):
    return greedy("a = ConstantOfShape(n)  b = Slice(a, one, two)  y = Add(x, b)", count)


# For each limit: a model with a given figure, and the largest figure that is allowed.
AT_LIMIT = {
    "nested If": (nested, limits.NESTING.most),
    "nested Loop": (partial(nested, op="Loop"), limits.LOOP_NESTING.most),
    "calls": (calls, limits.CALL_DEPTH.most),
    "rank": (of_rank, limits.RANK.most),
    "elements": (of_elements, limits.ELEMENTS.most),
}
_FEEDS = {"x": np.ones((1, 1, 8), np.float32)}


def _stream(model):
    stream = lw.stream(model, time={"x": 2})
    return stream.push(_FEEDS), stream.flush()


WAYS = {
    "optimize": lw.optimize,
    "compile": lambda model: lw.compile(model).run(_FEEDS),
    "stream": _stream,
    "to_streaming": partial(lw.to_streaming, time={"x": 2}),
}


def outcome(way, make, *arguments):
    try:
        WAYS[way](make(*arguments))
    except lw.LoopwiseError as error:
        return Verdict("past a limit" if "the limit is" in str(error) else "rejected", str(error))
    except Exception as error:
        return raw_error(error)
    return Verdict("ran")


def _trials():
    for name, (make, most) in AT_LIMIT.items():
        for figure in (most, most + 1, most * 100):
            yield f"{name} {figure}", make, figure
    yield "too many nodes", chain, limits.NODES.most + 1
    yield "doubling calls", calls, 40, 2
    yield "recursion", calls, 2, 1, "f0"
    for name, body in GREEDY.items():
        for power in (31, 36, 62):
            yield f"{name} 2**{power}", greedy, body, 2**power - 1
    for name, body in ENDLESS.items():
        yield name, greedy, body, 2**62


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names to try")
    only, faults = parser.parse_args().only, 0
    with Worker(seconds=30, memory=2 << 30) as worker:
        for name, *recipe in _trials():
            for way in WAYS if only in name else ():
                start, verdict = time.monotonic(), worker.verdict(outcome, way, *recipe)
                faults += verdict.kind in FAULTS
                spent = time.monotonic() - start
                print(
                    f"{name:26}{way:13}{spent:5.1f} s  {verdict.kind}: {headline(verdict)[:90]}",
                    flush=True,
                )
    print(f"{faults} faults")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
