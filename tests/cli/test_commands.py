import sys

import numpy as np
import onnx
import pytest

from loopwise.cli.main import main
from tests.support import assert_close, noise, parse, reference

MODEL = parse(
    "g (float[N, 4] x, float[4] b) => (float[N, 4] file, float[N, 4] z) {"
    "  file = Add(x, b)  z = Tanh(file) }"
)
FEEDS = {"x": noise(3, 4), "b": noise(4)}


@pytest.fixture
def loopwise(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a model and its feeds. Gives the status and the output."""
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.savez("feeds.npz", **FEEDS)
    for name, array in FEEDS.items():
        np.save(f"{name}.npy", array)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["loopwise", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


@pytest.mark.parametrize(
    "feeds", ["feeds.npz", "x.npy b.npy", "b=b.npy x=x.npy", "b.npy x=feeds.npz"]
)
def test_run_takes_feeds_in_each_form(loopwise, feeds):
    status, output = loopwise(f"run model.onnx {feeds} --out out.npz")
    assert (status, "float32[3, 4]" in output) == (0, True)
    assert_close(dict(np.load("out.npz")), reference(MODEL, FEEDS))


def test_run_writes_one_output_as_npy(loopwise):
    onnx.save(parse("g (float[N, 4] x, float k) => (float[N, 4] y) { y = Mul(x, k) }"), "one.onnx")
    assert (
        loopwise("run one.onnx x.npy --constants k=3 --shapes x=3,4 --skip fuse -o y.npy")[0] == 0
    )
    np.testing.assert_array_equal(np.load("y.npy"), FEEDS["x"] * 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "No such file"),
        ("run x.npy", "as an ONNX model"),
        ("run model.onnx x.npy", 'No feed was given for "b"'),
        ("run model.onnx b.npy x.npy", "needs 2 dimensions"),
        ("run model.onnx model.onnx", "not a whole .npy"),
        ("run model.onnx feeds.npz x=x.npy", "fed twice"),
        ("run model.onnx feeds.npz -o out.npy", "Write an .npz"),
        ("run model.onnx feeds.npz -o missing/out.npz", "Cannot write"),
        ("run model.onnx feeds.npz --shapes x", "Write it like"),
        ("bench model.onnx", "--shapes x=1,4"),
    ],
)
def test_errors_are_short_and_leave_nothing(loopwise, tmp_path, line, message):
    before = set(tmp_path.iterdir())
    status, output = loopwise(line)
    assert status == 1
    assert message in output
    assert len(output.splitlines()) <= 3
    assert set(tmp_path.iterdir()) == before


def test_bench_compares_with_installed_peers(loopwise):
    status, output = loopwise("bench model.onnx --shapes x=2,4 --constants b=[1,2,3,4] --seconds 0")
    assert status == 0
    assert "failed" not in next(line for line in output.splitlines() if "ONNX Runtime" in line)


def test_demo(loopwise):
    status, output = loopwise("demo")
    assert (status, "largest error" in output) == (0, True)
