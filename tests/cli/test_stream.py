import onnx
import pytest
import typer
from typer.testing import CliRunner

import loopwise as lw
from loopwise.cli.stream import stream
from loopwise.streaming.timeline import Window
from tests.support import noise, parse

OFFLINE = parse(
    "g (float[N,2,T] x) => (float[N,2,?] y) { y = Conv<pads=[2,2], strides=[2]>(x, w) }",
    w=noise(2, 2, 5),
)
STEP = parse(
    "g (float[2] x, float[2] h) => (float[2] y, float[2] n) { n = Add(h, x)  y = Tanh(n) }"
)


def invoke(folder, model, flags):
    app = typer.Typer()
    app.command()(stream)
    onnx.save(model, folder / "in.onnx")
    return CliRunner().invoke(
        app, [str(folder / "in.onnx"), str(folder / "out.onnx"), *flags.split()]
    )


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (OFFLINE, "--time x:2 --chunk 8 --shapes x=1,2,T", "10 input frames, with the chunk"),
        (OFFLINE, "--time x:2 --hop 4 --shapes x=1,2,10", '"y": 1 frames on axis 0, delay 2'),
        (STEP, "--state h=n --chunk 5", '"x": 5 frames on axis 0'),
    ],
)
def test_it_checks_reports_and_writes(tmp_path, model, flags, words):
    result = invoke(tmp_path, model, flags)
    assert result.exception is None
    assert words in result.output
    assert "equals the original" in result.output
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


@pytest.mark.parametrize("flags", ["--time x", "--time x:two", "--chunk 3", "--state h"])
def test_bad_flags_write_nothing(tmp_path, flags):
    result = invoke(tmp_path, OFFLINE, f"--shapes x=1,2,T {flags}")
    assert isinstance(result.exception, lw.OptionError)
    assert not (tmp_path / "out.onnx").exists()


def test_a_window_one_frame_off_is_caught_before_writing(tmp_path, monkeypatch):
    right = Window.sources

    def early(self, span):
        return right(self._replace(before=self.before + 1), span)

    monkeypatch.setattr(Window, "sources", early)
    result = invoke(tmp_path, OFFLINE, "--shapes x=1,2,T")
    assert "differs from the original" in str(result.exception)
    assert not (tmp_path / "out.onnx").exists()
