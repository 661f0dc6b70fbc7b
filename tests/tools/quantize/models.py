"""Small models and real-looking signals for the tests of `quantize`."""

from dataclasses import replace

import numpy as np
import onnxruntime

from loopwise.frontends.onnx.saving import stored_bytes
from loopwise.targets.x86 import AVX512
from loopwise.tools.quantize import search
from tests.support import noise, parse

VNNI = replace(AVX512, features="+avx512vnni")


def time_by_size(monkeypatch, sign=1):
    """Replaces the clock: a model takes as long as its weights are large, on any machine."""

    def seconds(candidates, sample, usage):
        for each in candidates:
            usage.workload(each.graph, sample, each.run)[0]()
        return [float(stored_bytes(each.graph)) ** sign for each in candidates]

    monkeypatch.setattr(search, "native_target", lambda: VNNI)
    monkeypatch.setattr(search, "seconds_per_call", seconds)


def weights(*shape, seed=0):
    return noise(*shape, seed=seed) / 10


def signal(*shape, seed=0, axis=0):
    """Noise whose loudness drifts along `axis`, with a silence in it."""
    loudness = np.abs(np.sin(np.arange(shape[axis]) / 5 + seed)).astype(np.float32)
    loudness[3:5] = 0
    return noise(*shape, seed=seed) * loudness.reshape(-1, *[1] * (len(shape) - 1 - axis))


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def in_onnxruntime(model, feeds):
    """With its optimizer on, as users run it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def dense():
    return parse(
        "g (float[N,96] x) => (float[N,64] y) {"
        "[first] a = MatMul(x, w)  b = Tanh(a)  [second] y = Gemm<transB=1>(b, v, c) }",
        w=weights(96, 128),
        v=weights(64, 128),
        c=weights(64),
    )


def step():
    """One step of an LSTM over 96 samples, with its state as inputs."""
    return parse(
        "g (float[1,1,96] x, float[1,1,64] h, float[1,1,64] c)"
        " => (float[1,1,96] y, float[1,1,64] h2, float[1,1,64] c2) {"
        "[cell] s, h2, c2 = LSTM<hidden_size=64>(x, w, r, b, , h, c)  [out] y = MatMul(h2, v) }",
        opset=14,
        w=weights(1, 256, 96),
        r=weights(1, 256, 64),
        b=weights(1, 512),
        v=weights(64, 96),
    )


STATE = {"h": "h2", "c": "c2"}


def filters():
    return parse(
        "g (float[1,1,T] x) => (float[1,64,?] y) {"
        "a = Conv<strides=[4], pads=[92,0]>(x, w)  b = Relu(a)  c = Conv<pads=[2,0]>(b, v, bias)"
        "d = Tanh(c)  y = Conv(d, u) }",
        w=weights(64, 1, 96),
        v=weights(64, 64, 3),
        bias=weights(64),
        u=weights(64, 64, 1),
    )
