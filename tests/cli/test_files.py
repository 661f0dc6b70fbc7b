"""What commands may read, and what they may write over."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

import loopwise as lw
from loopwise.cli.main import main
from tests.frontends.kaldi_files import write
from tests.support import alias, needs_posix, noise, only_windows, parse, symlink

KALDI = write("input-node name=input dim=3\noutput-node name=output input=input", {})


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs a command that must fail and change no file. Gives its message."""
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[T, 3] x) => (float[T, 99] y) { y = MatMul(x, w) }", w=noise(3, 99))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights.npy")
    Path("final.mdl").write_bytes(KALDI)
    np.save("x.npy", noise(5, 3))
    np.savez("feeds.npz", x=noise(5, 3))
    Path("folder").mkdir()
    for link, target in {"m.npy": "m.onnx", "m.html": "m.onnx", "x.html": "x.npy"}.items():
        alias(target, link)
    os.link("m.onnx", "hard.onnx")

    def call(line):
        before = contents()
        monkeypatch.setattr(sys, "argv", ["loopwise", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        assert (stop.value.code, contents()) == (1, before)
        return capsys.readouterr().err

    return call


@pytest.mark.parametrize(
    ("line", "role"),
    [
        ("run m.onnx x.npy -o x.npy", "feed"),
        ("run m.onnx x=feeds.npz -o folder/../feeds.npz", "feed"),
        ("run m.onnx x.npy -o m.npy", "model"),
        ("run m.onnx x.npy -o weights.npy", "external data"),
        ("stream m.onnx m.onnx --time x:0", "model"),
        ("stream m.npy hard.onnx --time x:0", "model"),
        ("stream m.onnx weights.npy --time x:0", "external data"),
        ("stream final.mdl:subsampling=3 final.mdl", "Kaldi model"),
        ("optimize final.mdl final.mdl", "Kaldi model"),
        ("optimize final.mdl:subsampling=3 ./final.mdl", "Kaldi model"),
        ("optimize m.onnx weights.npy", "external data"),
        ("explain m.onnx --html m.html", "model"),
        ("explain m.onnx x=x.npy --html x.html", "feed"),
    ],
)
def test_no_command_replaces_its_input(refusal, line, role):
    assert f'it is the {role} "' in refusal(line)


def test_export_replaces_no_input(refusal):
    symlink("folder/m.o", "../m.onnx")
    assert "it is a file" in refusal("export m.onnx -o m.onnx")
    assert "not from an export" in refusal("export m.onnx -o folder")


@pytest.mark.parametrize(("model", "out"), [("final.mdl", "final.mdl"), ("m.onnx", "weights.npy")])
def test_optimize_file_replaces_only_onnx(refusal, model, out):
    before = contents()
    with pytest.raises(lw.OptionError, match="being read"):
        lw.optimize_file(model, out)
    assert contents() == before


@pytest.mark.parametrize("kind", [pytest.param("pipe", marks=needs_posix("FIFOs")), "directory"])
@pytest.mark.parametrize(
    "line",
    [
        *("run odd.onnx", "optimize odd.onnx out.onnx", "stream odd.onnx out.onnx"),
        *("export odd.onnx -o out", "bench odd.onnx", "explain odd.onnx:subsampling=3"),
        *("run m.onnx odd.npy", "run m.onnx x=odd.wav", "run m.onnx odd.npy --hop 5"),
        *("bench m.onnx odd.npy", "explain m.onnx odd.npy"),
    ],
)
def test_only_regular_files_are_read(refusal, line, kind):
    for name in ("odd.onnx", "odd.npy", "odd.wav"):
        (os.mkfifo if kind == "pipe" else os.mkdir)(name)
    assert f"it is a {kind}" in refusal(line)


@only_windows
@pytest.mark.parametrize("name", ["nul.npy", "COM1.npy", "aux.b.npy", "x.npy:hidden.npy"])
def test_reserved_names_are_not_written(refusal, name):
    assert "reserves that name" in refusal(f"run m.onnx x.npy -o {name}")


@only_windows
def test_a_file_that_is_open_is_kept(refusal):
    Path("out.npy").write_bytes(b"old")
    with open("out.npy", "rb"):
        assert 'Cannot write "out.npy"' in refusal("run m.onnx x.npy -o out.npy")
    assert not list(Path().glob(".loopwise-*"))


def test_names_that_the_encoding_of_a_pipe_lacks(tmp_path):
    (folder := tmp_path / "模型 é").mkdir()
    model = parse("g (float[T] x) => (float[T] y) { y = Neg(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "出力"
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with (folder / "in.wav").open("wb") as file:
        soundfile.write(file, np.full(99, 0.5), 8000)
    files = [folder / "m.onnx", f"x={folder / 'in.wav'}", "-o", folder / "音.wav"]
    settings = {"PYTHONIOENCODING": "cp1252", "LOOPWISE_CACHE": str(folder / "cache")}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "loopwise", "run", *files]
    assert rb"\u51fa\u529b" in subprocess.check_output(command, env=environment, timeout=120)
    with (folder / "音.wav").open("rb") as file:
        assert (soundfile.read(file)[0] == -0.5).all()
    assert list((folder / "cache").iterdir())
