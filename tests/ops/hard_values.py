"""Seeded operands on which NumPy, LLVM and ONNX Runtime are most likely to part."""

import itertools
from typing import NamedTuple

import numpy as np
from onnx import defs, helper, numpy_helper

from loopwise.graph.types import CODE_OF_DTYPE
from loopwise.ops import OPERATORS
from loopwise.ops.elementwise import Elementwise
from loopwise.ops.reduction import Reduction

TYPES = [np.dtype(name) for name in ("f4", "f2", "f8", "i8", "i4", "i1", "u1", "u8", "?")]
_FLOATS = [0, -0.0, 1, -1, 2, 3, -3, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, 1e-7, 20, -95, 100, 255.5]
_FLOATS += [300, -129, 70000, 2**24 + 1, 2**31, -(2**31) - 300, 2**32, 2**63, 1e30, -1e30, 1e-40]
_FLOATS += [1 + 2**-11 + 2**-30, np.nan, np.inf, -np.inf]
_INTEGERS = [0, 1, -1, 2, -2, 3, -3, 7, 8, 31, 32, 63, 64, 65, 100, 2**24 + 1, 2**53 + 1]
_INTEGERS += [2**60 + 2**36 + 1]
_ATTRIBUTES = {
    "BitShift": [{"direction": "LEFT"}, {"direction": "RIGHT"}],
    "Cast": [{"to": code} for code in CODE_OF_DTYPE.values()],
    "Gelu": [{}, {"approximate": "tanh"}],
    "Mod": [{"fmod": 0}, {"fmod": 1}],
}


class Case(NamedTuple):
    op: str
    operands: list
    attributes: dict
    fixed: tuple = ()  # The slots that must be constant.


def hard(dtype):
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            limits = np.finfo(dtype)
            return np.array([*_FLOATS, limits.max, limits.min]).astype(dtype)
        if dtype.kind == "b":
            return np.array([False, True])
        limits = np.iinfo(dtype)
        inside = [n for n in _INTEGERS if limits.min <= n <= limits.max]
        return np.array([*inside, limits.min, limits.max], dtype)


def allowed_types(op, slot=0):
    """None of the types if this version of ONNX lacks the operator."""
    if not defs.has(op):
        return []
    names = defs.get_schema(op, newest_opset(op)).inputs[slot].types
    spelled = {t: helper.TensorProto.DataType.Name(CODE_OF_DTYPE[t]).lower() for t in TYPES}
    return [dtype for dtype in TYPES if f"tensor({spelled[dtype]})" in names]


def newest_opset(op):
    """21 where that has the operator, since ONNX Runtime lags behind the standard."""
    return 21 if defs.has(op, 21, "") else defs.get_schema(op).since_version


def _grid(*dtypes):
    return [axis.ravel() for axis in np.meshgrid(*map(hard, dtypes))]


def _rows(rng, dtype):
    """Short rows of hard values, and rows of small ones with ties.

    Hard floats in a row have one sign: where they cancel, the order of a sum decides.
    """
    rows = rng.choice(hard(dtype), (200, 3))
    rows = np.copysign(rows, rows[:, :1]) if dtype.kind == "f" else rows
    small = rng.integers(0 if dtype.kind in "ub" else -3, 4, (40, 3)).astype(dtype)
    return np.concatenate([rows, small])


def _long(rng, dtype, count=20_000):
    return (rng.random((1, count)) * (3 if dtype.kind != "f" else 1)).astype(dtype)


def _elementwise(op, dtype, rng):
    schema = defs.get_schema(op, newest_opset(op))
    if op == "Where":
        yield [rng.random(len(hard(dtype))) < 0.5, hard(dtype), hard(dtype)[::-1]]
    elif op == "Clip":
        yield from ([hard(dtype), *map(np.array, rng.choice(hard(dtype), 2))] for _ in range(3))
    elif op == "Pow":
        yield from (_grid(dtype, other) for other in (np.dtype("f4"), np.dtype("i8"), dtype))
        yield from ([hard(dtype), np.float32([n])] for n in (2, 3, 4, 0.5, -0.5, -1))
    elif schema.max_input == 1:
        yield [hard(dtype)]
    else:
        left, right = _grid(dtype, dtype)
        is_division = op in ("Div", "Mod") and dtype.kind != "f"
        yield [left, np.where(right == 0, 5, right).astype(dtype) if is_division else right]


def _others(op, dtype, rng):
    rows, last = _rows(rng, dtype), np.int64([-1])
    # One hard row may keep all of a tensor from being folded, so the small ones come alone too.
    samples = (rows, rows[-40:], _long(rng, dtype))
    if op.startswith("Global"):
        yield from (Case(op, [x[None]], {}) for x in samples)
    elif isinstance(OPERATORS[op], Reduction):
        yield from (Case(op, [x, last], {}, (1,)) for x in samples)
    elif op in ("ArgMax", "ArgMin"):
        yield from (Case(op, [rows], {"axis": 1, "select_last_index": at}) for at in (0, 1))
    elif op in ("CumSum", "CumProd"):
        near_one = (1 + (_long(rng, dtype) - 0.5) / 100).astype(dtype)
        for x, flag in itertools.product((rows, near_one), (0, 1)):
            yield Case(op, [x, np.int64(1)], {"exclusive": flag, "reverse": flag}, (1,))
    elif op in ("Softmax", "LogSoftmax"):
        yield from (Case(op, [x], {}) for x in samples)
    elif op in ("MatMul", "Gemm"):
        yield Case(op, [rows, np.array([[1, 2], [1, 1], [2, 1]], dtype)], {})
        yield Case(op, [_long(rng, dtype), _long(rng, dtype).T], {})
    elif op == "Conv":
        yield Case(op, [rows.T[None], np.array([[[1], [1], [2]]], dtype)], {"pads": [1, 2]})
        yield Case(op, [_long(rng, dtype)[:, None], _long(rng, dtype)[:, None]], {})
    elif op == "Range":
        for numbers in ((1, 3000, 1), (0.1, 300, 0.1), (3000, -7, -3), (2**53 + 1, 2**53 + 600, 3)):
            with np.errstate(all="ignore"):
                start, limit, step = np.array(numbers).astype(dtype)
            if step and np.isfinite(start):
                yield Case(op, [start, limit, step], {}, (0, 1, 2))
    elif op == "ScatterND":
        places = rng.integers(-4, 4, (len(rows), 1))
        yield Case(op, [rows[:4], places, rows], {})
    elif op == "Pad":
        yield Case(op, [rows, np.int64([1, 0, 2, 1]), hard(dtype)[-1]], {}, (1,))
    elif op == "Trilu":
        yield from (Case(op, [rows, np.int64(k)], {}) for k in (0, -9, 2**63 - 1, -(2**63)))
    elif op == "EyeLike":
        yield from (Case(op, [rows], {"k": k}) for k in (0, -9, 7))
    else:
        raise AssertionError(f"{op} is folded, so it needs hard operands here")


def cases(op, seed=0):
    rng = np.random.default_rng([seed, *op.encode()])
    if op == "ConstantOfShape":
        for fill in (hard(dtype)[-1:] for dtype in TYPES):
            yield Case(op, [np.int64([200])], {"value": numpy_helper.from_array(fill)}, (0,))
        return
    for dtype in allowed_types(op, slot=int(op == "Where")):
        if not isinstance(OPERATORS[op], Elementwise):
            yield from _others(op, dtype, rng)
            continue
        for operands in _elementwise(op, dtype, rng):
            yield from (Case(op, operands, each) for each in _ATTRIBUTES.get(op, [{}]))
