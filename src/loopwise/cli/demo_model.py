"""The model that `loopwise demo` compiles, and its results according to ONNX itself."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator

from loopwise.graph import Array

SAMPLE_RATE = 16000

_TEXT = """
<ir_version: 10, opset_import: ["": 18]>
denoiser (float[1, 1, samples] audio) => (float[1, 1, length] clean)
<int64[1] direction_axis = {1}>
{
    bands = Conv <strides = [32]> (audio, analysis)
    level = Abs(bands)
    loudness = Softplus(level)
    smooth = Conv <group = 64, pads = [4, 0]> (loudness, smoothing)
    frames = Transpose <perm = [2, 0, 1]> (smooth)
    history = GRU <hidden_size = 48, linear_before_reset = 1> (frames, input_gates, state_gates)
    states = Squeeze(history, direction_axis)
    scores = MatMul(states, projection)
    gains = Sigmoid(scores)
    mask = Transpose <perm = [1, 2, 0]> (gains)
    kept = Mul(bands, mask)
    clean = ConvTranspose <strides = [32]> (kept, analysis)
}
"""
_WEIGHTS = {
    "analysis": (64, 1, 64),
    "smoothing": (64, 1, 5),
    "input_gates": (1, 144, 64),
    "state_gates": (1, 144, 48),
    "projection": (48, 64),
}


def denoiser() -> onnx.ModelProto:
    model = onnx.parser.parse_model(_TEXT)
    random = np.random.default_rng(0)
    for name, shape in _WEIGHTS.items():
        values = (random.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def reference_results(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> list[Array]:
    return [np.asarray(result) for result in ReferenceEvaluator(model).run(None, dict(feeds))]
