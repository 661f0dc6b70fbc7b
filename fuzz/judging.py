"""Decides whether a case shows a fault of loopwise.

Each element must be within the promised bound, and within the rounding of its own terms. One that
is not is a fault, unless the standard leaves it open, the reference's own result moves as far when
last bits change, or onnx.reference sides with loopwise.
"""

import signal
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import loopwise as lw
from fuzz.guards import guarded
from fuzz.jitter import MOVING, copied, jittered
from fuzz.running import actual_results, expected_results, joined
from fuzz.signals import with_finite_feeds
from fuzz.worker import Verdict, raw_error, reference_at_work
from loopwise.streaming import StreamError
from tests.streaming.driver import run
from tests.support import reference_session

_TAKING_NON_FINITE = MOVING | {
    *("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Pow", "Reciprocal", "Sqrt", "Exp", "Log", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh"),
    *("Atanh", "Sigmoid", "LeakyRelu", "Elu", "Selu", "Softsign", "Softplus", "Cast", "CumSum"),
    *("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
}
# These pass on a value that is not finite in ways of their own, but only within its window.
_WINDOWED = {
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "AveragePool", "LpPool", "STFT", "DFT"),
    *("BatchNormalization", "LayerNormalization", "InstanceNormalization", "GroupNormalization"),
}
# ONNX Runtime takes integers through floats in these.
_THROUGH_FLOATS = ("Reduce", "Mod", "Pow", "MatMul", "Einsum")
_JITTER_ULPS = (1, 2, 4, 4, 16) * 4 + (16,) * 24  # Each trial tips about half of the ties.
_BOUND_ULPS = 840  # 1e-4.
_BOUND_TRIALS = 16
_TINY = 1e-36  # Below this, products underflow.
_TIE_BREAK_SECONDS = 20


def outside(actual, expected, bound=1e-4):
    """Which elements break the bound. If the types or shapes differ, all do."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return np.ones(expected.shape if expected.size else (), bool)
    if expected.dtype.kind != "f":
        return actual != expected
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return ~np.isclose(actual, expected, rtol=0, atol=bound * scale, equal_nan=True)


def judge(case):
    try:
        expected = _from_onnx_runtime(case, case.model)
    except Exception:
        return Verdict("no reference")
    with guarded(case.seed) as guards, np.errstate(all="ignore"):
        verdict = Verdict("passed")
        try:
            for number, parts in actual_results(case, guards):
                found = compare(case, number, joined(parts, expected[number]), expected[number])
                verdict = found or verdict
                if verdict.kind in ("wrong", "disputed"):
                    break
        except lw.LoopwiseError as error:
            verdict = _judge_refusal(case, error)
        except Exception as error:
            verdict = raw_error(error)
        return verdict if guards.are_intact() else Verdict("overwrite", "a canary has changed")


def _judge_refusal(case, error):
    is_stated = isinstance(error, StreamError | lw.UnsupportedError)
    if is_stated or str(error).startswith(("Cannot end the stream", "A chunk of")):
        return Verdict("declined", str(error))
    # ONNX Runtime runs some models that the standard does not allow.
    runs = range(len(case.feeds))
    if _from_onnx_reference(case) is None or any(_open_operators(case, n) for n in runs):
        return Verdict("declined", str(error))
    return Verdict("refused", str(error))


def compare(case, number, actual, expected):
    if list(actual) != list(expected):
        return Verdict("wrong", f"the outputs are {list(actual)}, not {list(expected)}")
    bad = _marked({name: outside(actual[name], y) for name, y in expected.items()})
    if not bad and not (bad := _beyond_own_terms(case, number, actual, expected)):
        return None
    if operators := _open_operators(case, number):
        bad = operators <= _WINDOWED and _clear_of_non_finite(case, number, bad, expected)
        if not bad:
            return Verdict("left open")
    for trial, ulps in enumerate(_JITTER_ULPS):
        if moved := _moved(case, number, ulps, trial):
            bad = _marked({n: b & _stays(moved[n], expected[n], actual[n]) for n, b in bad.items()})
        if not bad:
            return Verdict("ill-conditioned")
    name = next(iter(bad))
    detail = f'run {number}, "{name}": {_difference(actual[name], expected[name], bad[name])}'
    if (second := _from_onnx_reference(case, number)) is None:
        return Verdict("wrong", detail)
    sides = {n: (actual[n], expected[n], second[0][n]) for n in bad}
    if all(_sides_with(*sides[n], places) for n, places in bad.items()):
        return Verdict("as onnx.reference", detail)
    _, theirs, third = sides[name]
    is_disputed = (outside(third, theirs) | ~bad[name]).all()
    return Verdict("disputed" if is_disputed else "wrong", detail)


def _marked(places):
    return {name: marks for name, marks in places.items() if marks.any()}


def _distance(left, right):
    """Infinite where only one side is NaN."""
    is_same = (left == right) | ((left != left) & (right != right))
    return np.where(is_same, 0, np.nan_to_num(abs(np.float64(left) - right), nan=np.inf))


def _stays(moved, expected, actual):
    """Where `moved` is within half the bound, and has not tipped over to our quiet result."""
    stays = ~outside(moved, expected, 0.5e-4)
    if moved.shape == expected.shape == actual.shape and expected.dtype.kind == "f":
        stays &= ~(100 * _distance(moved, actual) < _distance(expected, actual))
    return stays


def _sides_with(ours, theirs, third, places):
    """Whether `third` gives our result at `places`, and not theirs."""
    if third.shape != theirs.shape or ours.shape != theirs.shape:
        return not outside(ours, third).any()
    is_near = ~outside(ours, third) & (4 * _distance(ours, third) <= _distance(ours, theirs))
    return is_near[places].all()


def _moved(case, number, ulps, trial):
    """The reference's results when last bits change, if it still runs."""
    with suppress(Exception):
        return _from_onnx_runtime(case, jittered(case.model, ulps, trial), number)[0]


def _has_rounded_weights(node):
    """Whether ONNX Runtime's own weights are off by a rounding of 1, even those that are 0."""
    return node.op_type in ("DFT", "STFT") or any(each.s == b"cubic" for each in node.attribute)


def _beyond_own_terms(case, number, actual, expected):
    """The floats that are further off than a change of 1e-4 in each of their terms moves them.

    So a quiet element is not excused by a loud one elsewhere.
    """
    errors = {n: _distance(actual[n], y) for n, y in expected.items() if y.dtype.char in "fd"}
    bad = _marked({n: error > 1e-5 * abs(expected[n]) + _TINY for n, error in errors.items()})
    if any(map(_has_rounded_weights, case.model.graph.node)):
        peaks = {n: np.abs(expected[n][np.isfinite(expected[n])]).max(initial=0) for n in bad}
        bad = _marked({n: marks & (errors[n] > 1e-6 * peaks[n]) for n, marks in bad.items()})
    for trial in range(_BOUND_TRIALS):
        if not bad or not (moved := _moved(case, number, _BOUND_ULPS, trial)):
            return {}
        alike = (n for n in bad if moved[n].shape == expected[n].shape)
        bad = _marked({n: bad[n] & (errors[n] > _distance(moved[n], expected[n])) for n in alike})
    return bad


def _clear_of_non_finite(case, number, bad, expected):
    """Those of `bad` that no NaN or infinity in the feeds reaches, if nothing else is left open."""
    for stand_in in (0, 7.3, -7.3, 1e9, -1e9):  # A comparison may tip only for the loud ones.
        finite = with_finite_feeds(_only(case, number), stand_in)
        if not bad or _open_operators(finite, 0):
            return {}
        (other,) = _from_onnx_runtime(finite, case.model)
        alike = (n for n in bad if other[n].shape == expected[n].shape)
        bad = _marked({n: bad[n] & (other[n] == expected[n]) for n in alike})
    return bad


def _difference(actual, expected, places):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    at = tuple(np.argwhere(places)[0].tolist())
    return f"{actual[at]} at {at}, not {expected[at]}; {places.sum()} of {places.size} differ"


def _only(case, number):
    return case if number is None else replace(case, feeds=[case.feeds[number]])


def _from_onnx_runtime(case, model, number=None):
    with reference_at_work():
        session = reference_session(model)
        return expected_results(_only(case, number), lambda feeds: run(session, feeds))


def _give_up(*_):
    raise TimeoutError


def _from_onnx_reference(case, number=None):
    """None if it fails, or takes too long."""
    names = [info.name for info in case.model.graph.output]

    def evaluate(feeds):
        return dict(zip(names, map(np.asarray, evaluator.run(None, feeds)), strict=True))

    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _TIE_BREAK_SECONDS)
    try:
        evaluator = ReferenceEvaluator(case.model)
        return expected_results(_only(case, number), evaluate)
    except Exception:
        return None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def all_values(case, number):
    """The values of the main graph by name, for each time that the run goes through it."""
    model = copied(case.model)
    outputs = {info.name for info in model.graph.output}
    # ONNX Runtime cannot return tables of 4 bits, so their constants stay inside.
    tables = {node.input[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    hidden = {n.output[0] for n in model.graph.node if n.op_type == "Constant"} & tables
    produced = (name for node in model.graph.node for name in node.output)
    inner = [name for name in produced if name and name not in outputs | hidden]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    passes = []

    def record(feeds):
        passes.append(weights | feeds | run(session, feeds))
        return {name: passes[-1][name] for name in outputs}

    with reference_at_work():
        session = reference_session(model)
        expected_results(_only(case, number), record)
    return passes


def _open_operators(case, number):
    """Those that meet values for which implementations may differ."""
    return {
        node.op_type
        for values in all_values(case, number)
        for node in case.model.graph.node
        if _leaves_open(
            node,
            [values.get(n) for n in node.input if n],
            [values.get(n) for n in node.output if n],
        )
    }


def _leaves_open(node, operands, results):
    arrays = [x for x in (*operands, *results) if isinstance(x, np.ndarray)]
    floats = [x for x in arrays if x.dtype.kind == "f"]
    if node.op_type == "Cast" and floats and results[0].dtype.kind in "iu":
        limits, x = np.iinfo(results[0].dtype), np.trunc(np.float64(operands[0]))
        return not ((x >= limits.min) & (x < limits.max + 1.0)).all()
    is_zero_test = node.op_type in ("Cast", "Equal") and results[0].dtype == bool
    if (is_zero_test or node.op_type == "Sign") and any(map(_has_residue, floats)):
        return True
    if node.op_type in ("ArgMax", "ArgMin") and floats and _has_near_tie(node, operands[0]):
        return True
    if node.op_type == "ReduceLogSumExp" and not floats:
        return True  # The standard truncates the result, and ONNX Runtime its parts.
    if node.op_type.startswith(_THROUGH_FLOATS) and not floats:
        return any(
            (abs(np.float64(x)) >= min(2**24, np.iinfo(x.dtype).max)).any()
            for x in arrays
            if x.dtype != bool
        )
    if node.op_type == "ReduceMean" and not operands[0].size:
        return True
    if node.op_type == "Resize" and operands[0].dtype.kind in "iu":
        # The standard does not say how an interpolated integer is rounded.
        return any(each.name == "mode" and each.s != b"nearest" for each in node.attribute)
    if node.op_type == "Hardmax" and floats:
        # Among many that are one bit apart, no trial is likely to pick the same winner as we do.
        runners_up = np.nextafter(operands[0][results[0] == 1], -np.inf, dtype=operands[0].dtype)
        if np.isin(operands[0], runners_up).sum() > 2:
            return True
    if node.op_type == "Softmax" and operands[0].size:
        peaks = abs(operands[0].max(-1))
        if (np.isfinite(peaks) & (peaks > 2.0**24)).any():  # The last bit then picks the winner.
            return True
    if node.op_type in _TAKING_NON_FINITE:
        return False
    # Masks of minus infinity are what a softmax is for.
    is_masked = node.op_type == "Softmax" and np.isfinite(results[0]).all()
    return not is_masked and not all(np.isfinite(x).all() for x in floats)


def _has_residue(x):
    """Whether it holds what is left where terms cancel. Another order of the sum may leave 0."""
    sizes = abs(x[np.isfinite(x)])
    return ((sizes > 0) & (sizes < 1e-7 * sizes.max(initial=0))).any()


def _has_near_tie(node, x):
    """Whether what is left where terms cancel, as in the spectrum of a constant, picks a winner."""
    axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
    if x.shape[axis] < 2 or not np.isfinite(x).all():
        return False
    ranked = np.sort(-x if node.op_type == "ArgMax" else x, axis).take([0, 1], axis)
    sizes = abs(ranked).max(axis)
    return ((sizes > 0) & (sizes < 1e-7 * abs(x).max(initial=0))).any()
