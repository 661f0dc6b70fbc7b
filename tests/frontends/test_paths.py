"""Models as people store them: behind links, and as text from other editors."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.frontends.paths import external_file
from tests.frontends.kaldi_files import write
from tests.support import assert_close, noise, only_windows, parse, symlink

X, W = noise(5, 3), noise(3, 99)
ROUTES = {
    "compile": lambda path: lw.compile(path).run({"x": X})["y"],
    "session": lambda path: lw.InferenceSession(path).run(None, {"x": X})[0],
    "optimize": lambda path: lw.compile(lw.optimize(path)).run({"x": X})["y"],
    "stream": lambda path: lw.stream(path, time={"x": 0}).push({"x": X})["y"],
}


def cached(root, location="m.data"):
    """Lays a model out as Hugging Face's cache does, and gives its path."""
    blobs, snapshot = root / "blobs", root / "snapshots" / "main"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    model = parse("g (float[T, 3] x) => (float[T, 99] y) { y = MatMul(x, w) }", w=W)
    [weights] = model.graph.initializer
    (blobs / "data").write_bytes(weights.raw_data)
    weights.ClearField("raw_data")
    weights.data_location = onnx.TensorProto.EXTERNAL
    weights.external_data.add(key="location", value=location)
    (blobs / "model").write_bytes(model.SerializeToString())
    symlink(snapshot / "m.onnx", Path("../../blobs/model"))
    symlink(snapshot / "m.data", Path("../../blobs/data"))
    return snapshot / "m.onnx"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("location", ["m.data", "data"])
def test_data_may_lie_beside_the_linked_model(tmp_path, route, location):
    assert_close({"y": ROUTES[route](cached(tmp_path, location))}, {"y": X @ W})


def test_the_cache_notices_new_data_behind_a_link(tmp_path):
    path = cached(tmp_path)
    for factor in (1, 2):
        (tmp_path / "blobs" / "data").write_bytes((W * factor).tobytes())
        results = lw.compile(path, cache=tmp_path / "cache").run({"x": X})
        assert_close(results, {"y": X @ W * factor})


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("location", ["../../blobs/data", "{}/blobs/data", "outside", "below"])
def test_other_escapes_are_refused(tmp_path, route, location):
    path = cached(tmp_path, location.format(tmp_path))
    (tmp_path / "blobs" / "deeper").mkdir()
    for link, target in {"outside": "other", "below": "blobs/deeper/other"}.items():
        (tmp_path / target).write_bytes(W.tobytes())
        symlink(path.with_name(link), tmp_path / target)
    with pytest.raises(lw.ModelError, match="must lie inside"):
        ROUTES[route](path)


@only_windows
@pytest.mark.parametrize("location", ["Q:/data", "Q:data"])
def test_another_drive_is_refused_without_a_look(tmp_path, monkeypatch, location):
    looked_at = []
    for name in ("exists", "resolve"):
        monkeypatch.setattr(Path, name, lambda path: looked_at.append(path.drive) or path)
    with pytest.raises(lw.ModelError, match="must lie inside"):
        external_file(tmp_path / "m.onnx", location)
    assert "Q:" not in looked_at


AFFINE = {"c": ("Affine", {"LinearParams": np.eye(3) * 2, "BiasParams": np.zeros(3)})}
NODES = """input-node name=input dim=3
component-node name=a component=c input=input
output-node name=output input=a"""
KALDI = write(NODES, AFFINE, binary=False)
ONNX = b"""<ir_version: 8, opset_import: ["": 17]>  # Doubles its input.
g (float[T, 3] input) => (float[T, 3] output) {
  output = Add(input, input) }"""


@pytest.mark.parametrize("name", ["final.mdl", "final.txt", "final.mdl:subsampling=1", "m.onnxtxt"])
def test_text_from_windows(tmp_path, name):
    text = b"\xef\xbb\xbf" + (ONNX if "onnx" in name else KALDI).replace(b"\n", b"\r\n")
    (tmp_path / name.partition(":")[0]).write_bytes(text)
    in_memory = text.decode() if "onnx" in name else text
    for model in (tmp_path / name, lw.optimize(tmp_path / name), in_memory):
        assert_close(lw.compile(model).run({"input": X}), {"output": 2 * X})
