"""The check behind `loopwise optimize`, given pairs of models that are right or wrong."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from loopwise.errors import EditError
from loopwise.options import Options
from loopwise.tools.check import judges, rewrite_check
from loopwise.tools.optimize import prepared_graph
from tests.support import noise, parse


@pytest.fixture
def check(tmp_path):
    def compare(interface, nodes, other=None, opset=18, constants=None, **weights):
        path, options = tmp_path / "in.onnx", Options.of(constants=constants)
        models = [
            parse(f"g {interface} {{ {n} }}", opset, **weights) for n in (nodes, other or nodes)
        ]
        onnx.save(models[0], path)
        graphs = (prepared_graph(model, options) for model in models)
        return rewrite_check.check_rewrite(path, options.constants, *graphs)

    return compare


@pytest.fixture(params=["in ONNX Runtime", "in loopwise with its rewrites skipped"])
def judge(request, monkeypatch):
    if "loopwise" in request.param:
        monkeypatch.setattr(rewrite_check, "find_spec", lambda _: None)
    return request.param


def choice(condition, then, otherwise):
    return f"""y = If({condition}) <then_branch = p () => (float[?] u) {{ u = {then}(x) }},
        else_branch = q () => (float[?] v) {{ v = {otherwise}(x) }}>"""


RATE = "e = Equal(rate, k) "
# An interface, a model, and one that is wrong on some of the feeds that the first accepts.
WRONG = {
    "one name in two inputs": (
        "(float[n] a, float[n] b) => (int64[1] y)",
        "y = Shape(b)",
        "y = Shape(a)",
    ),
    "one name in one input": (
        "(float[n,n] a) => (int64[1] y)",
        "y = Shape<end=1>(a)",
        "y = Shape<start=1>(a)",
    ),
    "a free axis beside tied ones": (
        "(float[n,n] a, float[n,n] b, float[n] c) => (int64[1] y, float[?,?] s)",
        "s = Concat<axis=0>(a, b) y = Shape<end=1>(b)",
        "s = Concat<axis=0>(a, b) y = Shape<end=1>(a)",
    ),
    "a size of 1 that broadcasts": (
        "(float[n] a, float[n] b) => (int64[1] y)",
        "s = Add(a, b) y = Shape(s)",
        "y = Shape(a)",
    ),
    "a sample rate": (
        "(float[n] x, int64 rate) => (float[n] y)",
        RATE + choice("e", "Sin", "Cos"),
        RATE + choice("e", "Abs", "Cos"),
    ),
    "any other rate": (
        "(float[n] x, int64 rate) => (float[n] y)",
        RATE + choice("e", "Sin", "Cos"),
        RATE + choice("e", "Sin", "Abs"),
    ),
    "a long window": (
        "(float[1,1,n] x) => (float[1,1,?] y)",
        *(f"y = {kind}Pool<kernel_shape=[400]>(x)" for kind in ("Max", "Average")),
    ),
    "a narrow table": ("(int64[n] i) => (float[n] y)", "y = Gather(one, i)", "y = Cast<to=1>(i)"),
    "a result that fails": ("(float[n] x) => (float[?] y)", "y = Abs(x)", "y = Gather(x, far)"),
    "a small error": ("(float[n] x) => (float[n] y)", "y = Abs(x)", "a = Abs(x) y = Mul(a, near)"),
}
WEIGHTS = {"k": np.int64(22050), "one": noise(1), "far": [99], "near": np.float32(1.001)}


@pytest.mark.parametrize("name", WRONG)
def test_it_tells_right_from_wrong(check, judge, name):
    interface, right, wrong = WRONG[name]
    assert f"random feeds, {judge}." in check(interface, right, **WEIGHTS)
    with pytest.raises(EditError, match=judge):
        check(interface, right, wrong, **WEIGHTS)


def test_constants_are_fed_to_the_original(check):
    interface, right, wrong = WRONG["a sample rate"]
    assert "agree" in check(interface, right, wrong, constants={"rate": 8000}, **WEIGHTS)


@pytest.mark.parametrize("nodes", ["y = Gather(x, far)", "z = Sub(x, x) y = Div(z, z)"])
def test_without_useful_feeds_nothing_agrees(check, judge, nodes):
    verdict = check("(float[4] x) => (float[?] y)", nodes, **WEIGHTS)
    assert verdict.startswith("Not checked") and "agree" not in verdict


def test_an_old_opset_falls_to_our_compiler(check):
    verdict = check("(float[2,2] x) => (float[2,2] y)", "y = Mul(x, x)", opset=6)
    assert "in loopwise" in verdict and "raised to opset 7" in verdict


def test_amplified_rounding_is_no_difference_but_hides_none(check):
    interface, tail = "(float[64,64] x) => (float[64,64] y)", "t = Mul(s, gain) y = Sin(t)"
    weights = {"w": noise(64, 64), "v": noise(64, 64, seed=1), "gain": np.float32(100)}
    original = f"a = MatMul(x, w) b = MatMul(x, v) s = Add(a, b) {tail}"
    verdict = check(interface, original, f"m = Add(w, v) s = MatMul(x, m) {tail}", **weights)
    assert "agree" in verdict and "last digits" in verdict
    with pytest.raises(EditError):
        check(interface, original, f"m = Sub(w, v) s = MatMul(x, m) {tail}", **weights)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_crash_is_told(check, tmp_path, monkeypatch, victim):
    """The worker ends when it is asked to run the original, or else the result."""
    script = Path(judges.__file__).with_name("onnxruntime_worker.py")
    mark = "    if isinstance(request, dict):\n"
    ending = f"{mark}        number == {victim} and os._exit(9)\n"
    (tmp_path / script.name).write_text(script.read_text().replace(mark, ending))
    monkeypatch.setattr(judges, "__file__", str(tmp_path / "judges.py"))
    arguments = "(float[n] x) => (float[n] y)", "y = Abs(x)"
    if victim:
        with pytest.raises(EditError, match=r"(?s)crashed with status 9.*--no-check"):
            check(*arguments)
    else:
        verdict = check(*arguments)
        assert "in loopwise" in verdict and "crashed with status 9" in verdict
