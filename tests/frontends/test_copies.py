import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.frontends.copies import private_copies
from loopwise.frontends.snapshot import Snapshot
from loopwise.runtime.fingerprint import digest
from loopwise.runtime.mapping import PIECE, release_sources
from tests.support import assert_close, needs_posix, noise, parse, reference

DATA = np.random.default_rng(0).bytes(PIECE + 1000)


def large():
    text = "g (float[N, 1100] x) => (float[N, 1000] y) { y = MatMul(x, w) }"
    return parse(text, w=noise(1100, 1000) / 32)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


@pytest.mark.parametrize("has_folder", [True, False])
def test_copies_outlive_their_file_and_leave_none(path, tmp_path, monkeypatch, has_folder):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("" if has_folder else "absent")))
    copies = private_copies([(path, 7, 3), (path, 5, 0), (path, 1, PIECE + 9)])
    path.write_bytes(b"")
    release_sources()
    assert copies == [DATA[7:10], b"", DATA[1 : PIECE + 10]]
    assert {type(each) for each in copies} == {memoryview if has_folder else bytes}
    assert digest(copies[2]) == digest(bytes(copies[2]))
    if sys.platform == "win32":  # There, a file has its name for as long as it is open.
        del copies
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_is_cut_meanwhile_is_an_error(path):
    with pytest.raises(OSError, match="cut off"):
        private_copies([(path, 0, len(DATA) + 1)])


def test_the_mark_of_external_data_is_found_between_two_pieces(path):
    assert not Snapshot.of(path).may_have_external_data
    path.write_bytes(DATA[: PIECE - 3] + b"location")
    assert Snapshot.of(path).may_have_external_data


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_large_model_outlives_its_files_and_pickles(tmp_path, external, is_warm):
    path, feeds = tmp_path / "model.onnx", {"x": noise(2, 1100)}
    onnx.save(large(), path, save_as_external_data=external)
    if is_warm:
        lw.compile(path, cache=tmp_path / "cache").run(feeds)
    compiled = lw.compile(path, cache=tmp_path / "cache")
    compiled.run(feeds)
    for file in tmp_path.rglob("*"):
        if file.is_file():
            file.write_bytes(b"")
    source = compiled.__reduce__()[1][0]["source"]
    assert {type(each) for each in (source["content"], *source["external"].values())} == {bytes}
    for model in (compiled, pickle.loads(pickle.dumps(compiled))):
        for fed in (feeds, {"x": noise(9, 1100)}):
            assert_close(model.run(fed), reference(large(), fed))


RUN = """
import sys, numpy as np, loopwise as lw
if sys.argv[1] == "full":
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
print(lw.compile("model.onnx", cache="cache").run({"x": np.ones((2, 1100), "f")})["y"].sum())
print("onnx" in sys.modules)
"""


@pytest.fixture
def start(tmp_path):
    onnx.save(large(), tmp_path / "model.onnx")

    def start(disk, maps="off"):
        source = os.path.dirname(lw.__path__[0])
        environment = os.environ | {"PYTHONPATH": source, "LOOPWISE_CACHE_MAP": maps}
        command = [sys.executable, "-c", RUN, disk]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    return start


def test_a_large_model_starts_warm_without_onnx(start):
    total, _ = start("free")
    assert start("free") == start("free", "on") == [total, "False"]


@needs_posix("limit on the size of files")
def test_a_large_model_runs_on_a_full_disk(start, tmp_path):
    total, _ = start("full")
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".entry"}
    assert start("free") == [total, "True"]
    assert start("full") == [total, "False"]
