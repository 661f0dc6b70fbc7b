import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from loopwise.cli.main import main
from tests.support import ABSENT, assert_close, noise, parse, reference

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
        ("run absent.onnx", ABSENT),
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


def test_control_codes_in_names_do_not_reach_the_terminal(loopwise):
    model = parse("g (float[4] b) => (float[4] z) { z = Tanh(b) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "z\x1b[2J"
    onnx.save(model, "model.onnx")
    for line in ("run model.onnx b.npy", "run model.onnx b.npy --select other"):
        assert "z\\x1b[2J" in loopwise(line)[1]


def test_a_warm_run_imports_no_compiler(loopwise):
    script = "import sys; from loopwise.cli.main import app; app(standalone_mode=False); "
    command = [sys.executable, "-c", script + "print('onnx' in sys.modules)", "run", "model.onnx"]
    environment = os.environ | {"LOOPWISE_CACHE": "cache", "PYTHONPATH": os.pathsep.join(sys.path)}
    runs = (subprocess.check_output([*command, "feeds.npz"], env=environment) for _ in range(2))
    assert [output.split()[-1] for output in runs] == [b"True", b"False"]


def test_warm_fills_the_cache_for_all_sizes(loopwise, monkeypatch, compiles):
    assert "cache is off" in loopwise("warm model.onnx")[1]
    monkeypatch.setenv("LOOPWISE_CACHE", "feeds.npz/cache")
    assert "Cannot write" in loopwise("warm model.onnx")[1]
    monkeypatch.setenv("LOOPWISE_CACHE", "cache")
    assert loopwise("warm model.onnx")[0] == 0
    compiles()
    assert (loopwise("run model.onnx feeds.npz")[0], compiles()) == (0, 0)


@pytest.mark.parametrize(
    "line",
    [
        "run model.onnx file=x.npy",
        "warm model.onnx",
        "bench model.onnx x.npy --seconds 0",
        "explain model.onnx x.npy --seconds 0",
        "optimize model.onnx out.onnx",
        "stream model.onnx out.onnx --time file:0",
        "export model.onnx -o out --shapes file=3,4",
    ],
)
def test_every_command_cuts_the_model(loopwise, monkeypatch, tmp_path, line):
    monkeypatch.setenv("LOOPWISE_CACHE", str(tmp_path / "cache"))
    status, output = loopwise(f"{line} --inputs file --outputs z")
    assert status == 0, output
    if "out.onnx" in line:
        assert "Not checked" not in output
        assert onnx.load("out.onnx").graph.input[0].name == "file"
