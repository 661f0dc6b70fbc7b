"""ONNX's backend node cases, run through `loopwise.backend` at their own tolerances."""

import re
import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import loopwise as lw
from loopwise import backend

# The cases that may fail, and why. docs/operators.md lists the same.
EXCEPTIONS = {
    r"bernoulli.*|training_dropout(_default)?(_mask)?": "expects the draws of NumPy's generator",
    r"logsoftmax_small_log_probability_.*_expanded.*": "its graph rounds 1 + tiny before the Log",
    r"image_decoder_.*": "onnx.reference needs Pillow",
    r"attention_4d_causal_fp16(_expanded)?": "a last digit of float16 differs",
    r"dft_inverse(_opset19)?": "expects rounding noise where the result is 0",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "divides by taps beyond the padding"
    ),
    r"loop16_seq_none": "the runner cannot compare a sequence that holds a scalar",
}


@cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def excuse(case):
    name = case.name.removeprefix("test_")
    return next((why for names, why in EXCEPTIONS.items() if re.fullmatch(names, name)), None)


def as_array(item):
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.generic) else item


def check(case):
    """Raises if the case fails. Returns whether all of it was native."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        expected = list(map(as_array, outputs))
        Runner.assert_similar_outputs(expected, prepared.run(inputs), case.rtol, case.atol)
    return not any(each.category is lw.ReferenceWarning for each in caught)
