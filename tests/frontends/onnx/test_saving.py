"""Files are written whole or not at all, with weights inside or beside them."""

import os

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.frontends.onnx import saving
from tests.support import assert_close, noise, parse, reference

FEEDS = {"x": noise(2, 64)}


def model():
    text = """g (float[N,64] x) => (float[N,32] y) <float two = {2}> {
        t = Transpose(w)  a = MatMul(x, t)  b = Mul(a, two)  y = MatMul(b, v) }"""
    return parse(text, w=noise(33, 64), v=noise(33, 32))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_large_weights_go_outside_by_themselves(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "INLINE_LIMIT", 1000)
    path, data = lw.optimize_file(model(), tmp_path / "m.onnx")
    assert path.stat().st_size < 1000 < data.stat().st_size
    onnx.checker.check_model(path)
    assert_close(reference(path, FEEDS), reference(model(), FEEDS))
    first = files(tmp_path)
    lw.optimize_file(model(), path)
    assert files(tmp_path) == first


def test_out_may_be_in_with_external_data(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(model(), path, save_as_external_data=True, location="m.onnx.data")
    path.chmod(0o640)
    old, mode = (tmp_path / "m.onnx.data").read_bytes(), path.stat().st_mode
    lw.optimize_file(path, path, external_data=True)
    assert (tmp_path / "m.onnx.data").read_bytes() == old
    assert path.stat().st_mode == mode
    assert_close(reference(path, FEEDS), reference(model(), FEEDS))
    assert_close(reference(lw.optimize(path), FEEDS), reference(model(), FEEDS))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "m.onnx"
    onnx.save(model(), path)
    before = files(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    for external in (False, True):
        with pytest.raises(lw.OptionError, match="No space left"):
            lw.optimize_file(path, path, external_data=external)
        assert files(tmp_path) == before


def test_bad_targets(tmp_path):
    for target in (tmp_path, tmp_path / "missing" / "m.onnx"):
        with pytest.raises(lw.OptionError, match="Cannot write"):
            lw.optimize_file(model(), target)


def test_text_is_written_by_suffix(tmp_path):
    (path,) = lw.optimize_file(model(), tmp_path / "m.onnxtxt")
    assert_close(reference(lw.optimize(path), FEEDS), reference(model(), FEEDS))


@pytest.mark.parametrize("name", ["INT4", "BFLOAT16", "FLOAT8E4M3FN", "BOOL", "STRING"])
def test_unusual_types_survive_a_fold_and_the_data_file(tmp_path, name):
    code = getattr(onnx.TensorProto, name)
    array = (np.arange(41 * 51).reshape(41, 51) % 7).astype(str if name == "STRING" else int)
    array = array.astype(onnx.helper.tensor_dtype_to_np_dtype(code))
    source = parse(f"g () => ({name.lower()}[51,41] y) {{ y = Transpose(w) }}", 21, w=array)
    path = lw.optimize_file(source, tmp_path / "m.onnx", external_data=True)[0]
    (stored,) = onnx.load(path).graph.initializer
    assert onnx.numpy_helper.to_array(stored).tolist() == array.T.tolist()
