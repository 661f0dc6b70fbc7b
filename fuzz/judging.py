"""Decides whether a case shows a fault of loopwise.

A result that is out of the promised bound is a fault, unless the standard leaves it open, the
reference's own result moves as far when last bits change, or onnx.reference sides with loopwise.
"""

import signal
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import loopwise as lw
from fuzz.guards import guarded
from fuzz.running import actual_results, expected_results, joined
from fuzz.worker import Verdict, raw_error, reference_at_work
from loopwise.streaming import StreamError
from tests.streaming.driver import run
from tests.support import reference_session

_MOVING = {
    *("Identity", "Constant", "ConstantOfShape", "Reshape", "Transpose", "Slice", "Concat", "Pad"),
    *("Split", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Gather", "GatherElements"),
    *("GatherND", "DepthToSpace", "SpaceToDepth", "Trilu", "ReverseSequence", "Where", "Compress"),
    *("Shape", "Size", "Dropout", "EyeLike", "Abs", "Neg", "Floor", "Ceil", "Round", "Max", "Min"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Relu"),
}
_CHOOSING = {
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"),
    *("Unique", "Sign", "Clip", "Cast", "NonZero", "OneHot", "Mod"),
}
_EXACT = _MOVING | _CHOOSING
_TAKING_NON_FINITE = _MOVING | {
    *("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Pow", "Reciprocal", "Sqrt", "Exp", "Log", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh"),
    *("Atanh", "Sigmoid", "LeakyRelu", "Elu", "Selu", "Softsign", "Softplus", "Cast", "CumSum"),
    *("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
}
# ONNX Runtime's forms of these are accurate beside 1, and not beside their own results.
_SATURATING = {"Sigmoid", "Softplus", "Gelu", "Elu", "Selu", "Celu", "Mish", "LogSoftmax", "Swish"}
# It takes integers through floats in these.
_THROUGH_FLOATS = ("Reduce", "Mod", "Pow", "MatMul", "Einsum")
_HAVING_SETTINGS = {"Resize", "Upsample", "Pow", "Range"}  # Later operands are no measurements.
_JITTER_ULPS = (1, 2, 4, 4, 16) * 4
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
    if _from_onnx_reference(case) is None or any(_is_open(case, n) for n in range(len(case.feeds))):
        return Verdict("declined", str(error))
    return Verdict("refused", str(error))


def compare(case, number, actual, expected):
    if list(actual) != list(expected):
        return Verdict("wrong", f"the outputs are {list(actual)}, not {list(expected)}")
    bad = {name: outside(actual[name], y) for name, y in expected.items()}
    bad = {name: places for name, places in bad.items() if places.any()}
    if not bad:
        return None
    if _is_open(case, number):
        return Verdict("left open")
    for trial, ulps in enumerate(_JITTER_ULPS):
        with suppress(Exception):
            moved = _from_onnx_runtime(case, _jittered(case.model, ulps, trial), number)[0]
            bad = {n: b & ~outside(moved[n], expected[n], 0.5e-4) for n, b in bad.items()}
        if not any(places.any() for places in bad.values()):
            return Verdict("ill-conditioned")
    name = next(name for name, places in bad.items() if places.any())
    detail = f'run {number}, "{name}": {_difference(actual[name], expected[name], bad[name])}'
    if (second := _from_onnx_reference(case, number)) is None:
        return Verdict("wrong", detail)
    ours = {n: outside(actual[n], second[0][n]) for n in bad}
    if not any((ours[n] & bad[n] if ours[n].shape == bad[n].shape else ours[n]).any() for n in bad):
        return Verdict("as onnx.reference", detail)
    theirs = outside(second[0][name], expected[name])
    return Verdict("disputed" if not (bad[name] & ~theirs).any() else "wrong", detail)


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


def copied(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def all_values(case, number):
    """The values of the main graph by name, for each time that the run goes through it."""
    model = copied(case.model)
    outputs = {info.name for info in model.graph.output}
    inner = [
        name for node in model.graph.node for name in node.output if name and name not in outputs
    ]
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


def _is_open(case, number):
    """Whether some node meets values for which implementations may differ."""
    return any(
        _leaves_open(
            node, [values[n] for n in node.input if n], [values[n] for n in node.output if n]
        )
        for values in all_values(case, number)
        for node in case.model.graph.node
    )


def _leaves_open(node, operands, results):
    arrays = [x for x in (*operands, *results) if isinstance(x, np.ndarray)]
    floats = [x for x in arrays if x.dtype.kind == "f"]
    if node.op_type == "Cast" and floats and results[0].dtype.kind in "iu":
        limits, x = np.iinfo(results[0].dtype), np.trunc(np.float64(operands[0]))
        return not ((x >= limits.min) & (x < limits.max + 1.0)).all()
    if node.op_type.startswith(_THROUGH_FLOATS) and not floats:
        return any(
            (abs(np.float64(x)) >= min(2**24, np.iinfo(x.dtype).max)).any()
            for x in arrays
            if x.dtype != bool
        )
    if node.op_type in ("RNN", "GRU", "LSTM") and not operands[0].size:
        return True  # The last state of no steps is zero in ONNX Runtime, and the first one here.
    if node.op_type == "ReduceMean" and not operands[0].size:
        return True
    if node.op_type == "ReduceLogSumExp" and not floats:
        return True  # The standard truncates the result, and ONNX Runtime its parts.
    if node.op_type == "Resize" and operands[0].dtype.kind in "iu":
        # The standard does not say how an interpolated integer is rounded.
        return any(each.name == "mode" and each.s != b"nearest" for each in node.attribute)
    if node.op_type in _TAKING_NON_FINITE:
        return False
    # Masks of minus infinity are what a softmax is for.
    is_masked = node.op_type == "Softmax" and np.isfinite(results[0]).all()
    return not is_masked and not all(np.isfinite(x).all() for x in floats)


def _jittered(model, ulps, trial):
    """The model with the last bits of the operands and results of each rounding node changed."""
    model = copied(model)
    typed = onnx.shape_inference.infer_shapes(model).graph
    codes = {
        i.name: i.type.tensor_type.elem_type
        for i in (*typed.input, *typed.value_info, *typed.output)
    }
    codes |= {tensor.name: tensor.data_type for tensor in typed.initializer}
    nodes, size = [], ulps * 2.0**-23

    def jitter(source, result, code, op="Mul"):
        centre, draw = float(op == "Mul"), f"draw {len(nodes)}"
        bounds = {"low": centre - size, "high": centre + size, "seed": 1e3 * trial + len(nodes)}
        nodes.append(helper.make_node("RandomUniformLike", [source], [draw], dtype=code, **bounds))
        nodes.append(helper.make_node(op, [source, draw], [result]))

    for node in copied(model).graph.node:
        is_float = [codes.get(name) in (1, 11) for name in (*node.input, *node.output)]
        if node.op_type in _EXACT or not any(is_float):
            nodes.append(node)
            continue
        for slot, name in enumerate(
            node.input[:1] if node.op_type in _HAVING_SETTINGS else node.input
        ):
            if is_float[slot]:
                node.input[slot] = f"operand {len(nodes)}"
                jitter(name, node.input[slot], codes[name])
        results = {
            slot: name for slot, name in enumerate(node.output) if codes.get(name) in (1, 11)
        }
        for slot, name in results.items():
            node.output[slot] = f"exact {name}"
        nodes.append(node)
        for name in results.values():
            jitter(
                f"exact {name}", name, codes[name], "Add" if node.op_type in _SATURATING else "Mul"
            )
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model
