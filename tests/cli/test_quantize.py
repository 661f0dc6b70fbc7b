import numpy as np
import onnx
import pytest
import soundfile
import typer
from typer.testing import CliRunner

import loopwise as lw
from loopwise.cli.quantize import quantize
from tests.support import noise, parse
from tests.tools.quantize import models


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.time_by_size(monkeypatch)
    soundfile.write("speech.wav", models.signal(6001) / 5, 16_000)
    np.save("a.npy", noise(8, 96))
    np.savez("b.npz", x=noise(8, 96, seed=1))

    def call(model, words):
        app = typer.Typer()
        app.command()(quantize)
        onnx.save(model, "in.onnx")
        return CliRunner().invoke(app, ["in.onnx", *words.split()])

    return call


WINDOW = parse("g (float[1,96] x) => (float[1,64] y) { y = MatMul(x, w) }", w=noise(96, 64))


@pytest.mark.parametrize(
    ("model", "words", "shown"),
    [
        (models.dense(), "a.npy b.npz", "second"),
        (models.step(), "speech.wav --state h=h2 --state c=c2 --hop 48", "cell (R)"),
        (models.filters(), "speech.wav", "Conv"),
        (WINDOW, "x=speech.wav", "MatMul"),
    ],
    ids=["arrays", "steps", "any length", "windows"],
)
def test_it_writes_a_smaller_model_and_a_table(invoke, model, words, shown):
    result = invoke(model, f"out.onnx {words}")
    assert result.exit_code == 0, result.exception
    for text in (shown, "all layers", "speed", '"y"', "of 5% allowed", "Wrote"):
        assert text in result.output
    assert onnx.load("out.onnx").ByteSize() < 0.6 * model.ByteSize()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("out.onnx a.npy b.npz --tolerance 1e-6", "Nothing fits a tolerance of 1e-06"),
        ("out.onnx missing.npy", "missing.npy"),
        ("out.onnx a.npy,b.npz", "more files than inputs"),
        ("out.onnx a.npy --hop 3", "needs audio files"),
        ("in.onnx a.npy", "is being read"),
        ("a.npy b.npz", "named like a sample"),
    ],
)
def test_a_refusal_writes_nothing(invoke, tmp_path, words, message):
    result = invoke(models.dense(), words)
    assert isinstance(result.exception, lw.LoopwiseError)
    assert message in str(result.exception)
    assert {path.name for path in tmp_path.iterdir()} == {"in.onnx", "a.npy", "b.npz", "speech.wav"}
    assert onnx.load("in.onnx") == models.dense()
