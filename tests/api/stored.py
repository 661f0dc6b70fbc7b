"""Streams in mid-flow, as each version of the pickle format stores them.

`python -m tests.api.stored` adds the files of the present version. Never make a file again.
"""

import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import loopwise as lw
from loopwise.api.pickles import VERSION
from tests.support import parse

FOLDER = Path(__file__).with_name("pickles")


def wave(*shape):
    """Like noise, but the same in every version of NumPy."""
    return np.sin(np.arange(np.prod(shape)) ** 2.0).astype(np.float32).reshape(shape)


class Stored(NamedTuple):
    model: onnx.ModelProto
    keywords: dict
    x: np.ndarray
    axis: int  # Of time, in `x`.
    out_axis: int
    pushed: int  # The frames that the stored stream has taken.
    since: int = 1  # The first version that could store it.

    def frames(self, start, stop=None):
        return self.x.take(range(start, stop or self.x.shape[self.axis]), self.axis)


CONVOLUTIONS = parse(
    """g (float[B, 2, T] x) => (float[B, 2, ?] y) {
        a = Conv <pads = [18, 0], dilations = [9]> (x, u)  b = Relu(a)
        c = Conv <pads = [2, 1], strides = [2]> (b, v)
        y = ConvTranspose <strides = [2], pads = [1, 1]> (c, w) }""",
    u=wave(3, 2, 3),
    v=wave(3, 3, 4),
    w=wave(3, 2, 4),
)
REFLECTION = parse(
    """g (float[1, 2, T] x) => (float[1, 2, T] y) <int64[6] pads = {0, 0, 3, 0, 0, 3}> {
        a = Pad <mode = "reflect"> (x, pads)  y = Conv(a, w) }""",
    w=wave(2, 2, 7),
)
ATTENTION = parse(
    """g (float[1, T, 4] x) => (float[1, T, 4] y)
        <int64 zero = {0}, int64 one = {1}, int64 reach = {6}, int64[1] column = {1}> {
        size = Shape(x)  length = Gather(size, one)  keys = Range(zero, length, one)
        queries = Unsqueeze(keys, column)  age = Sub(queries, keys)
        past = GreaterOrEqual(age, zero)  near = Less(age, reach)  seen = And(past, near)
        q = MatMul(x, w)  k = Transpose <perm = [0, 2, 1]> (x)  scores = MatMul(q, k)
        masked = Where(seen, scores, hidden)  p = Softmax(masked)  y = MatMul(p, x) }""",
    w=wave(4, 4),
    hidden=np.float32(-np.inf),
)
PHASES = parse(
    """g (float[1, T] x) => (float[1, ?, ?] y)
        <int64 hop = {4}, int64 first = {0}, int64 second = {1}, float zero = {0},
         float pi = {3.14159274}> {
        z = STFT(x, hop, window)
        re = Gather <axis = 3> (z, first)  im = Gather <axis = 3> (z, second)
        slope = Div(im, re)  angle = Atan(slope)  forth = Add(angle, pi)  back = Sub(angle, pi)
        above = Greater(im, zero)  left = Less(re, zero)
        turned = Where(above, forth, back)  phase = Where(left, turned, angle)  y = Cos(phase) }""",
    window=np.ones(16, np.float32),
)
WINDOW = parse(
    "g (float[1, 1, 12] x) => (float[1, 2] y) { a = Conv(x, u)  b = Relu(a)  f = Flatten(b)"
    "  y = MatMul(f, w) }",
    u=wave(2, 1, 3),
    w=wave(20, 2),
)
CELL = parse(
    """g (float[1, 3] x, float[1, 4] h) => (float[1, 4] y, float[1, 4] next) {
        a = MatMul(x, w)  b = MatMul(h, u)  c = Add(a, b)  next = Tanh(c)  y = Neg(next) }""",
    w=wave(3, 4),
    u=wave(4, 4),
)
DECODER = parse(
    """g (float[1, T, 4] x) => (float[1, T, 4] y) {
        q = MatMul(x, w)  k = Transpose <perm = [0, 2, 1]> (x)  scores = MatMul(q, k)
        p = Trilu <upper = 0> (scores)  y = MatMul(p, x) }""",
    w=wave(4, 4),
)
GROWING = parse(
    """g (float[1, 4] x, float[P, 4] h) => (float[1, 4] y, float[?, 4] next) {
        next = Concat <axis = 0> (h, x)  scores = Gemm <transB = 1> (x, next)
        p = Softmax(scores)  y = MatMul(p, next) }"""
)

STORED = {
    "convolutions": Stored(CONVOLUTIONS, {"chunk": 4}, wave(2, 2, 90), 2, 2, 43),
    "reflection": Stored(REFLECTION, {"chunk": 4}, wave(1, 2, 41), 2, 2, 22),
    "reflection_at_start": Stored(REFLECTION, {"chunk": 2}, wave(1, 2, 41), 2, 2, 3),
    "attention": Stored(ATTENTION, {"chunk": 2}, wave(1, 40, 4), 1, 1, 17),
    "phases": Stored(PHASES, {"chunk": 8}, wave(1, 100), 1, 1, 45),
    "hop": Stored(WINDOW, {"time": {"x": 2}, "hop": 3}, wave(1, 1, 60), 2, 0, 25),
    "state": Stored(CELL, {"state": {"h": "next"}}, wave(20, 1, 3), 0, 0, 7),
    "derived_cache": Stored(DECODER, {"capacity": 48}, wave(1, 40, 4), 1, 1, 17, since=3),
    "step_cache": Stored(
        GROWING, {"state": {"h": "next"}, "capacity": 24}, wave(20, 1, 4), 0, 0, 7, since=3
    ),
}

if __name__ == "__main__":
    for name, case in STORED.items():
        stream = lw.stream(case.model, **case.keywords)
        stream.push({"x": case.frames(0, case.pushed)})
        with (FOLDER / f"{name}.{VERSION}.pickle").open("xb") as file:
            pickle.dump(stream, file, 4)
