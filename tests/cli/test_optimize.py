"""The `optimize` command."""

import onnx
import pytest
import typer
from typer.testing import CliRunner

import loopwise as lw
from loopwise.cli.optimize import optimize
from loopwise.rewrite import registry
from tests.rewrite.checks import operators
from tests.support import parse

TEXT = """g (float[N,4] x, float gain) => (float[N,4] y, float[N,4] copy) {
    a = Sin(x)  b = Sin(x)  c = Add(a, b)  y = Mul(c, gain)  copy = Identity(y) }"""


@pytest.fixture
def run(tmp_path):
    app = typer.Typer()
    app.command()(optimize)

    def invoke(model, *flags):
        onnx.save(model, tmp_path / "in.onnx")
        return CliRunner().invoke(
            app, [str(tmp_path / "in.onnx"), str(tmp_path / "out.onnx"), *flags]
        )

    return invoke


def test_it_prints_a_table_and_checks(run, tmp_path):
    result = run(parse(TEXT))
    rows = [line.split() for line in result.stdout.splitlines()]
    assert all(row in rows for row in (["Sin", "2", "1"], ["all", "nodes", "5", "4"]))
    assert "agree on 2 sets" in result.stdout
    assert onnx.load(tmp_path / "out.onnx") == lw.optimize(parse(TEXT))


def test_flags(run, tmp_path):
    result = run(parse(TEXT), "--shapes", "x=2,4", "--constants", "gain=1", "--skip", "cse")
    assert "agree on 1 set " in result.stdout
    written = onnx.load(tmp_path / "out.onnx")
    assert operators(written) == "Add Identity Sin Sin"
    assert written.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2


@pytest.mark.parametrize("flags", [("--shapes", "x"), ("--constants", "gain=one"), ("--skip", "q")])
def test_bad_flags_write_nothing(run, tmp_path, flags):
    assert isinstance(run(parse(TEXT), *flags).exception, lw.OptionError)
    assert not (tmp_path / "out.onnx").exists()


def test_it_says_why_it_cannot_check(run, tmp_path):
    model = parse("g (float[N] x) => (float[N] y) { y = my.Thing(x) }")
    model.opset_import.add(domain="my", version=1)
    result = run(model)
    assert "Not checked" in result.stdout and "my.Thing" in result.stdout
    assert (tmp_path / "out.onnx").exists()


def test_a_wrong_result_is_not_written(run, tmp_path, monkeypatch):
    wrong = lw.rule(lw.op.Sin("x"))(lambda x: lw.op.Cos(x))
    monkeypatch.setitem(registry._registered, "wrong", wrong)
    result = run(parse(TEXT), "--transform", "wrong")
    assert 'output "y" has' in str(result.exception)
    assert not (tmp_path / "out.onnx").exists()


def test_random_models_are_not_compared(run):
    result = run(parse("g (float[N] x) => (float[N] y) { y = RandomNormalLike(x) }"))
    assert "draws random numbers" in result.stdout
