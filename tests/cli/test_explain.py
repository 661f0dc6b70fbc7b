from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import loopwise as lw
from loopwise.cli.main import app
from tests.support import noise, parse


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[1,2,T] x) => (y) { y = Conv<pads=[2,2]>(x, w) }", w=noise(2, 2, 5))
    onnx.save(model, "m.onnx")
    np.save("x.npy", noise(1, 2, 33))
    return lambda flags: CliRunner().invoke(app, f"explain m.onnx --seconds 0 {flags}".split())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "float32[1, 2, 128] (made up)"),
        ("x.npy", "float32[1, 2, 33]"),
        ("--shapes x=1,2,7 --skip fuse", "float32[1, 2, 7]"),
        ("--time x:2 --chunk 4", "steady push"),
    ],
)
def test_the_summary_and_the_page(invoke, tmp_path, flags, words):
    result = invoke(f"{flags} --html page.html")
    assert result.exit_code == 0, result.exception
    for text in (result.output, (tmp_path / "page.html").read_text("utf-8")):
        assert words in text and "Conv" in text and "lookahead" in text
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", "x.npy", "page.html"}


@pytest.mark.parametrize("name", ["x.npy", "missing/page.html"])
def test_a_page_that_cannot_be_written(invoke, name):
    error = invoke(f"--html {name}").exception
    assert isinstance(error, lw.OptionError) and str(Path(name)) in str(error)
    assert np.load("x.npy").shape == (1, 2, 33)
