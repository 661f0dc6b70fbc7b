"""Whole models with ONNX Runtime's operators. tests/frontends/onnx/vendor has each on its own."""

import numpy as np
import pytest

import loopwise as lw
from tests.frontends.onnx.vendor.draws import Draw, Fed, vendor_node
from tests.rewrite.checks import operators
from tests.streaming.driver import Streamed
from tests.support import assert_close, noise, parse, reference

W, V = noise(16, 16) / 4, noise(16)


def vendor_model(text, opset=12, **weights):
    model = parse(text.replace("ms.", "com.microsoft."), opset, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def frames(opset):
    draw = Draw(0, 1, 1)
    text = """g (float[1, 16, T] x) => (float[1, T, 16] y) {
        a = ms.FusedConv<pads=[2, 0], activation="Relu">(x, taps, v)
        b = ms.FusedMatMul<transA=1, alpha=0.5>(a, w)
        c = ms.BiasGelu(b, v)
        d = ms.SkipLayerNormalization(c, b, v, v)
        e = ms.MatMulNBits<K=16, N=16, block_size=16>(d, nibbles, scales)
        f, "", "", total = ms.SkipSimplifiedLayerNormalization(e, d, v)
        g = LayerNormalization(f, v)
        mean = ReduceMean<axes=[-1]>(total)
        y = Add(g, mean)
    }"""
    packed = {"nibbles": draw.steps(np.uint8, 16, 1, 8), "scales": draw.scale(16)}
    return vendor_model(text, opset, taps=noise(16, 16, 3) / 7, w=W, v=V, **packed)


@pytest.mark.parametrize("opset", [11, 16])
def test_it_streams(opset):
    model, feeds = frames(opset), {"x": noise(1, 16, 11)}
    expected = reference(model, feeds)
    stream = lw.stream(model, chunk=4)
    parts = stream.push(feeds), stream.flush()
    assert_close({"y": np.concatenate([part["y"] for part in parts], 1)}, expected)
    calls = Streamed(model, chunk=4).calls(feeds)
    assert_close({"y": np.concatenate([call["y"] for call in calls], 1)}, expected)


def test_bytes_stream():
    text = """g (float[1, T, 16] x) => (float[1, T, 16] y) {
        q = ms.QuantizeLinear(x, s, z)
        a = ms.QLinearConv<channels_last=1, pads=[1, 0]>(q, s, z, w, s, none, s, z)
        b = ms.QLinearSigmoid(a, s, z, s, z)
        c = ms.QLinearAdd(b, s, z, q, s, z, s, z)
        y = ms.DequantizeLinear(c, s, z)
    }"""
    weights = Draw(0, 1, 1).steps(np.int8, 16, 16, 2, reach=9)
    model = vendor_model(text, w=weights, s=np.float32(1 / 32), z=np.uint8(121), none=np.int8(0))
    feeds = {"x": noise(1, 8, 16)}
    assert_close(lw.stream(model, chunk=4).push(feeds), reference(model, feeds))


def test_optimize_keeps_the_operators_and_sees_through_them():
    text = """g (float[2, 16] x) => (int64[2] y, float[2, 16] b) {
        a = ms.FusedMatMul(x, w)  b = LayerNormalization(a, v)  y = Shape(b)
    }"""
    smaller = lw.optimize(vendor_model(text, w=W, v=V))
    assert "Shape" not in operators(smaller)
    assert {"FusedMatMul", "LayerNormalization"} <= {node.op_type for node in smaller.graph.node}
    assert smaller.opset_import[0].version == 12


def test_a_projection_leaves_its_loop():
    text = """g (float[16] h0, float[9, 16] x) => (float[16] h, float[9, 16] y) {
        h, y = Scan<num_scan_inputs=1, body=step (float[16] old, float[16] frame) => (new, shown) {
            projected = ms.FusedMatMul<transB=1>(frame, w)
            total = Add(old, projected)
            new = ms.QuickGelu(total)
            shown = Identity(new)
        }>(h0, x)
    }"""
    model, feeds = vendor_model(text, w=W), {"h0": V, "x": noise(9, 16)}
    assert_close(lw.compile(model).run(feeds), reference(model, feeds))
    (line,) = (line for line in str(lw.plan(model)).splitlines() if "FusedMatMul/MatMul" in line)
    assert not line.startswith(" ")


def test_in_a_function_and_beside_a_reference_stage():
    text = """g (float[3, 16] x, int64 at) => (float[3, 16] y) {
        a = my.Act(x)  rows = SequenceConstruct(a, x)  b = SequenceAt(rows, at)  y = ms.Gelu(b)
    }
    <domain: "my", opset_import: ["": 12, "com.microsoft": 1]> Act (p) => (q) { q = ms.FastGelu(p) }
    """
    model = vendor_model(text)
    model.opset_import.add(domain="my", version=1)
    feeds = {"x": noise(3, 16), "at": np.array(0)}
    with pytest.warns(lw.ReferenceWarning, match="SequenceAt"):
        assert_close(lw.compile(model).run(feeds), reference(model, feeds))


X = Fed(noise(1, 4, 16))
HEADS = {"num_heads": 2}
REFUSED = [
    ('attribute "shape"', "Gelu", [X], {"shape": 1}),
    ('input 1, "x1"', "Gelu", [X, V], {}),
    ('output 1, "y1"', "Gelu", [X], {"outputs": 2}),
    ('activation "Swirl"', "FusedConv", [X, noise(2, 4, 1)], {"activation": "Swirl"}),
    ("attribute do_rotary=1", "Attention", [X, noise(16, 48)], {"do_rotary": 1, **HEADS}),
    ('"cache_indirection"', "MultiHeadAttention", [X, X, X, *[None] * 6, V], HEADS),
    ("bits=3", "MatMulNBits", [X, V, V], {"K": 16, "N": 1, "block_size": 16, "bits": 3}),
]
MALFORMED = [
    ('input "bias" is missing', "BiasGelu", [X], {}),
    ('"num_heads" is missing', "Attention", [X, noise(16, 48)], {}),
    ('"alpha" must be FLOAT', "QuickGelu", [X], {"alpha": "big"}),
    ("must be positive", "Attention", [X, noise(16, 48)], {"num_heads": 0}),
    ("FusedGemm.*malformed", "FusedGemm", [Fed(W), np.int32(W)], {}),
]


@pytest.mark.parametrize(("words", "op", "operands", "attributes"), REFUSED + MALFORMED)
def test_what_is_not_handled_is_named(words, op, operands, attributes):
    model, _ = vendor_node(op, operands, **attributes)
    is_refused = words in [each[0] for each in REFUSED]
    with pytest.raises(lw.UnsupportedError if is_refused else lw.ModelError, match=words):
        lw.compile(model)
    assert [node.op_type for node in lw.optimize(model).graph.node] == [op]


def test_a_file_for_one_processor_is_refused_with_the_way_out():
    model = vendor_model("g (float[1, 8, 4, 4] x) => (y) { y = ms.nchwc.ReorderInput(x) }")
    with pytest.raises(lw.UnsupportedError, match=r"(?s)processor.*ORT_ENABLE_EXTENDED"):
        lw.compile(model)


def decoder():
    """One layer's attention, with the lengths taken from the mask as onnxruntime-genai does."""
    text = """g (float[1, S, 128] x, int64[1, T] mask, float[1, 2, P, 16] k, float[1, 2, P, 16] v)
        => (float[1, S, 64] y, float[1, 2, Q, 16] keys, float[1, 2, Q, 16] values) {
        count = ReduceSum<keepdims=0>(mask, ones)  last = Sub(count, ones)  at = Cast<to=6>(last)
        shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to=6>(length)
        y, keys, values = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1,
            local_window_size=5>(x, "", "", k, v, at, total, cos, sin)
    }"""
    tables = {"cos": np.cos(noise(16, 8)), "sin": np.sin(noise(16, 8))}
    return vendor_model(text, 21, one=np.array(1), ones=np.array([1]), **tables)


@pytest.mark.parametrize(("capacity", "is_mask_fixed"), [(0, False), (12, False), (12, True)])
def test_a_decoder_carries_its_cache(capacity, is_mask_fixed):
    compiled, total = lw.compile(model := decoder()), 0
    cache = dict.fromkeys("kv", np.zeros((1, 2, capacity, 16), np.float32))
    for tokens in (4, 1, 3, 1):
        total += tokens
        mask = np.int64(np.arange(capacity if is_mask_fixed else total) < total)[None]
        feeds = {"x": noise(1, tokens, 128, seed=total), "mask": mask, **cache}
        assert_close(results := compiled.run(feeds), reference(model, feeds))
        cache = {"k": results["keys"], "v": results["values"]}


def test_a_cache_of_fixed_length_is_a_state():
    shapes = {"x": (1, 1, 128), "mask": (1, 8), "k": (1, 2, 8, 16), "v": (1, 2, 8, 16)}
    stream = lw.stream(model := decoder(), state={"k": "keys", "v": "values"}, shapes=shapes)
    cache = dict.fromkeys("kv", np.zeros(shapes["k"], np.float32))
    for step in range(8):
        feeds = {"x": noise(1, 1, 128, seed=step), "mask": np.int64(np.arange(8) <= step)[None]}
        expected = reference(model, feeds | cache)
        steps = {name: array[None] for name, array in feeds.items()}
        assert_close(stream.push(steps), {"y": expected["y"][None]})
        cache = {"k": expected["keys"], "v": expected["values"]}
