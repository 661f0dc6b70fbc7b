"""Declarations are hints: equal names and stale sizes change no result."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest

import loopwise as lw
from tests.rewrite.checks import operators
from tests.support import assert_close, noise, parse, reference

SIZES = "p = Shape(a) q = Shape(b) y = Concat<axis=0>(p, q)"


def run(model, feeds, level="ORT_DISABLE_ALL"):
    """ONNX Runtime would share one buffer between tensors whose dimensions have one name."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.enable_mem_reuse, options.log_severity_level, options.intra_op_num_threads = False, 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def declared(info):
    return [dim.dim_param or dim.dim_value or None for dim in info.type.tensor_type.shape.dim]


@pytest.mark.parametrize("name", ["seq", "batch", "?"])
@pytest.mark.parametrize("through_shapes", [False, True])
def test_one_name_proves_nothing(name, through_shapes):
    given = "?,?" if through_shapes else f"{name},{name}"
    model = parse(f"g (float[{given}] a, float[{given}] b) => (int64[4] y) {{ {SIZES} }}")
    shapes = dict.fromkeys("ab", (name, name)) if through_shapes else None
    feeds, wanted = {"a": noise(2, 3), "b": noise(4, 5)}, {"y": np.arange(2, 6)}
    assert_close(reference(lw.optimize(model, shapes=shapes), feeds), wanted)
    assert_close(lw.compile(model, shapes=shapes).run(feeds), wanted)


def test_a_built_graph_is_no_different():
    b = lw.Builder()
    sizes = [b.op("Shape", b.input(name, ["T"])) for name in "ab"]
    result = lw.optimize(b.build(y=b.op("Concat", *sizes, axis=0)))
    assert reference(result, {"a": noise(2), "b": noise(3)})["y"].tolist() == [2, 3]


def test_a_broadcast_that_repeats_is_seen_through():
    text = """g (float[N] a, float[N] b) => (float[?] y) {
        c = Add(a, b) d = Mul(b, c) s = Shape(c) e = Expand(d, s) y = Neg(e) }"""
    assert operators(lw.optimize(parse(text))) == "Add Mul Neg"


@pytest.mark.parametrize(
    ("outputs", "hints"), [("float[?] t", "<float[3] u>"), ("float[3] u, float[?] t", "")]
)
def test_a_stale_size_gains_no_reader(outputs, hints):
    text = f"""g (float[T] x) => ({outputs}, int64[2] y) {hints} {{ k = Relu(x)
        m = Less(x, k) u = Compress(x, m) t = Neg(u)
        v = Compress(x, m) s = Shape(v) y = Concat<axis=0>(s, s) }}"""
    model, feeds = parse(text), {"x": -abs(noise(5))}
    result = lw.optimize(model)
    assert operators(result).count("Compress") == 1
    assert result.graph.output == model.graph.output
    assert run(result, feeds, "ORT_ENABLE_ALL")["y"].tolist() == [5, 5]


def test_a_folded_output_may_be_declared_wrongly():
    model = parse("g (float[2,4] x) => (int64[3] y) { y = Shape(x) }")
    assert reference(lw.optimize(model), {"x": noise(2, 4)})["y"].tolist() == [2, 4]


def test_only_proved_sizes_are_declared_inside():
    text = """g (float[N,4] x, float[M,4] z) => (float[N,4] y) <float[N,4] a, float[N,7] b> {
        a = Sin(x) b = Cos(z) y = Add(a, b) }"""
    assert list(map(declared, lw.optimize(parse(text)).graph.value_info)) == [["N", 4], [None] * 2]


def test_a_name_that_moves_claims_nothing_new():
    text = "g (float[N] x, float[T] z) => (float[N] y, float[T] w) { y = Neg(x) w = Neg(z) }"
    result = lw.optimize(parse(text), shapes={"x": ["T"], "z": ["U"]})
    assert list(map(declared, result.graph.output)) == [["T"], ["U"]]


# Each takes two matrices of any sizes, of which `b` may have to broadcast, and gives a matrix.
STEPS = [
    "y = Neg(a)",
    "y = Transpose(a)",
    "y = Add(a, b)",
    "y = Concat<axis=0>(a, b)",
    "s = Shape(b) y = Expand(a, s)",
    "s = Shape(b) e = Expand(a, s) y = Mul(e, a)",
    "s = Shape(b) y = ConstantOfShape(s)",
    "s = Shape(b) y = Slice(a, zeros, s)",
    "t = Transpose(a) s = Shape(t) y = Reshape(a, s)",
    "s = Shape<end=1>(b) t = Concat<axis=0>(s, rest) y = Reshape(a, t)",
    "s = Size(b) t = Cast<to=1>(s) y = Div(a, t)",
    "r = ReduceMean(b, rest) y = Sub(a, r)",
    """s = Size(a) t = Size(b) e = Equal(s, t) y = If(e) <
        then_branch = g1 () => (float[?,?] u) { u = Sin(a) },
        else_branch = g2 () => (float[?,?] v) { v = Cos(b) }>""",
    """y = Loop(twice, "", a) <body = g3 (int64 i, bool c, float[?,?] h) =>
        (bool d, float[?,?] k) { d = Identity(c) s = Shape(h) e = ConstantOfShape(s)
        k = Concat<axis=0>(h, e) }>""",
]


def lying_model(seed):
    """A random model, with declarations that mean nothing, and the same without them."""
    choose, values, nodes = random.Random(seed), ["x0", "x1"], []
    for number in range(choose.randint(2, 5)):
        step = parse(f"g () => () {{ {choose.choice(STEPS)} }}").graph
        names = {"a": values[-1], "b": choose.choice(values), "": ""}
        _rename(step, names | {name: name for name in ("zeros", "rest", "twice")}, number)
        nodes += step.node
        values.append(f"y{number}")
    text = f"g (float[?,?] x0, float[?,?] x1) => (float[?,?] {values[-1]}) {{}}"
    honest = parse(text, zeros=[0, 0], rest=[-1], twice=2)
    honest.graph.node.extend(nodes)
    lying = onnx.ModelProto.FromString(honest.SerializeToString())
    graph = lying.graph
    for name in values[2:-1]:
        graph.value_info.add().CopyFrom(onnx.helper.make_tensor_value_info(name, 1, [None] * 2))
    inner = [info for node in graph.node for item in node.attribute for info in item.g.input]
    for infos, lies in (
        ([*graph.input, *graph.output], "nnm"),
        ([*graph.value_info, *inner], "n3"),
    ):
        for dim in (dim for info in infos for dim in info.type.tensor_type.shape.dim):
            lie = choose.choice(lies)
            setattr(dim, *(("dim_value", 3) if lie == "3" else ("dim_param", lie)))
    return honest, lying


def _rename(graph, names, number):
    for info in (*graph.input, *graph.output):
        info.name += str(number)
    for node in graph.node:
        for field in (node.input, node.output):
            field[:] = [names.get(name, f"{name}{number}") for name in field]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names, number)


@pytest.mark.parametrize("seed", range(60))
def test_random_declarations_change_no_result(seed):
    honest, lying = lying_model(seed)
    result, runs = lw.optimize(lying), []
    for first in ((2, 2), (2, 4), (1, 4)):
        for second in ((2, 2), (4, 2), (1, 4), (2, 1), (5, 4), (2, 6)):
            feeds = {"x0": noise(*first), "x1": noise(*second, seed=1)}
            try:
                runs.append((feeds, run(honest, feeds)))
            except Exception as error:
                assert "ONNXRuntimeError" in str(error)  # The operators forbid these sizes.
    for feeds, wanted in runs:
        assert_close(run(result, feeds), wanted)
    if seed % 6 == 0:
        session = lw.InferenceSession(lying.SerializeToString())
        for feeds, wanted in runs[::2]:
            assert_close(dict(zip(wanted, session.run(None, feeds), strict=True)), wanted)
