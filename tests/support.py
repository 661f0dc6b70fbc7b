"""Helpers for building small models and comparing results with ONNX Runtime."""

import ctypes
import os
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

DATA = Path(os.environ.get("LOOPWISE_DATA", Path(__file__).parents[2] / "shared")).resolve()
needs_data = pytest.mark.skipif(
    not (DATA / "models").is_dir(), reason="set LOOPWISE_DATA to the folder of published models"
)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")
only_windows = pytest.mark.skipif(sys.platform != "win32", reason="it is about Windows")


def needs_posix(what):
    return pytest.mark.skipif(os.name != "posix", reason=f"Windows has no {what}")


def symlink(link, target):
    """Makes a symbolic link, or skips the test. Windows needs a privilege, and wine makes none."""
    with suppress(OSError) if sys.platform == "win32" else nullcontext():
        os.symlink(target, link, (Path(link).parent / target).is_dir())
    if not os.path.islink(link):
        pytest.skip("this account cannot make symbolic links")


# Gives a file a second name, in the way that any user can.
alias = os.link if sys.platform == "win32" else os.symlink
# How the system says that a file is missing.
ABSENT = ctypes.FormatError(2).rstrip(".") if sys.platform == "win32" else "No such file"


def parse(text, opset=18, **weights):
    """A model from a graph in ONNX text, with `weights` as its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def reference_session(model):
    """ONNX Runtime with its graph optimizer off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def reference(model, feeds):
    session = reference_session(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def assert_close(actual, expected):
    """The promised bound: 1e-4 of the largest magnitude, or of 1. Integers are exact."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)
