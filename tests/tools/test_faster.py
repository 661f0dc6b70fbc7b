"""`apply_if_faster`, on a clock that the runner moves."""

import pytest

import loopwise as lw
from loopwise import op
from loopwise.tools import faster
from tests.rewrite.checks import operators
from tests.support import parse, reference

MODEL = parse("g (float[N] x) => (float[N] y) { a = Neg(x)  b = Neg(a)  y = Exp(b) }")


def timed(monkeypatch, old, new):
    calls = []
    monkeypatch.setattr(faster.time, "perf_counter", lambda: sum(calls))

    def runner(model):
        def run(feeds):
            calls.append(old if len(model.graph.node) == 3 else new)
            return reference(model, feeds)

        return run

    return runner, calls


@pytest.mark.parametrize(("new", "kept"), [(500, True), (995, False), (2000, False)])
def test_it_must_win_by_the_threshold(monkeypatch, new, kept):
    runner, calls = timed(monkeypatch, 1000, new)
    trial = lw.apply_if_faster("drop_double_negation", MODEL, 1, 2, 1.01, runner=runner)
    assert (trial.kept, trial.before, trial.after) == (kept, 1000, new)
    assert operators(trial.model) == ("Exp" if kept else "Exp Neg Neg")
    assert calls[2:] == [1000, new, new, 1000, 1000, new]


def test_a_faster_but_wrong_transform_is_dropped(monkeypatch):
    @lw.rule(op.Neg(op.Neg("x")))
    def wrong(x):
        return op.Abs(x)

    trial = lw.apply_if_faster(wrong, MODEL, runner=timed(monkeypatch, 1000, 1)[0])
    assert (trial.kept, trial.model) == (False, MODEL)
    assert 'output "y" has' in trial.reason


def test_it_runs_on_loopwise_by_default():
    assert lw.apply_if_faster("drop_double_negation", MODEL, 0, 1, threshold=1e-9).kept
    assert lw.apply_if_faster("fold_pad", MODEL).reason == "the transform does not apply"
    with pytest.raises(lw.OptionError, match="1 or more timed runs"):
        lw.apply_if_faster("fold_pad", MODEL, runs=0)
