"""Pushes to streams for a long time. Memory must stay flat, and late results must be right."""

import argparse
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import loopwise as lw
from fuzz.judging import outside
from tests.recurrence.cells import weights
from tests.support import noise, parse, reference

_WIDTH, _CHUNK = 8, 4
_PERIOD = 251  # The input repeats after this many pushes.
_MOST_GROWTH = 4 << 20  # One byte for each push would be more.
_FRAMES = noise(_PERIOD * _CHUNK, 1, _WIDTH) + np.float32(0.25)
_HEAD = f"g (float[T,1,{_WIDTH}] x) => (float[T,1,{_WIDTH}] y)"
_POSITIONS = "shape = Shape(x)  length = Gather(shape, zero)  at = Range(zero, length, one)"
_CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "reach": np.int64(6),
    "second": np.array([1]),
    "later": np.array([1, 2]),
    "hidden": np.float32(-np.inf),
    "K": noise(_WIDTH, _WIDTH, 3) / 5,
    "W": weights(4 * _WIDTH, _WIDTH)[None],
    "R": weights(4 * _WIDTH, _WIDTH, 1)[None],
    "U": weights(_WIDTH, _WIDTH),
}
_LAYERS = """{ a = Transpose<perm = [1, 2, 0]>(x)  b = Conv<pads = [4, 0], dilations = [2]>(a, K)
    c = Transpose<perm = [2, 0, 1]>(b)  h = LSTM<hidden_size = 8>(c, W, R)
    y = Squeeze(h, second) }"""
_RUNNING_MEAN = f"""{{ {_POSITIONS}  n = Add(at, one)  real = Cast<to = 1>(n)
    count = Unsqueeze(real, later)  sum = CumSum(x, zero)  y = Div(sum, count) }}"""
_ATTENTION = f"""{{ {_POSITIONS}  column = Unsqueeze(at, second)  gap = Sub(column, at)
    near = Less(gap, reach)  past = GreaterOrEqual(gap, zero)  seen = And(near, past)
    rows = Squeeze(x, second)  keys = Transpose(rows)  scores = MatMul(rows, keys)
    masked = Where(seen, scores, hidden)  shares = Softmax(masked)  mixed = MatMul(shares, rows)
    y = Unsqueeze(mixed, second) }}"""
_STEP = f"""g (float[1,{_WIDTH}] x, float[1,{_WIDTH}] h)
    => (float[1,{_WIDTH}] y, float[1,{_WIDTH}] next)
    {{ p = MatMul(h, U)  s = Add(p, x)  next = Tanh(s)  y = Neg(next) }}"""


def _latest(done, count):
    """The last `count` frames of the first `done`, or all of them."""
    return _FRAMES.take(range(max(done - count, 0), done), 0, mode="wrap")


def _offline(model, done, count):
    """These models forget: the last 400 frames decide the last results."""
    return reference(model, {"x": _latest(done, 400)})["y"][-count:]


def _exact_mean(_, done, count):
    sums, ends = np.cumsum(_FRAMES, 0, np.float64), np.arange(done - count, done)
    rounds, rest = np.divmod(ends, len(_FRAMES))
    return np.float32((rounds[:, None, None] * sums[-1] + sums[rest]) / (ends[:, None, None] + 1))


def _stepped(model, done, count):
    state, results = np.zeros((1, _WIDTH), np.float32), []
    for frame in _latest(done, 100):
        result, state = reference(model, {"x": frame, "h": state}).values()
        results.append(result)
    return np.stack(results[-count:])


class Trial(NamedTuple):
    text: str
    request: dict
    frames: int  # In each push.
    expected: Callable[[onnx.ModelProto, int, int], np.ndarray]


_CHUNKS = {"time": {"x": 0}, "chunk": _CHUNK}
TRIALS = {
    "convolution and LSTM": Trial(_HEAD + _LAYERS, _CHUNKS, _CHUNK, _offline),
    "the same in part chunks": Trial(_HEAD + _LAYERS, _CHUNKS, 1, _offline),
    "running mean": Trial(_HEAD + _RUNNING_MEAN, _CHUNKS, _CHUNK, _exact_mean),
    "attention": Trial(_HEAD + _ATTENTION, _CHUNKS, _CHUNK, _offline),
    "steps with state": Trial(_STEP, {"state": {"h": "next"}}, 1, _stepped),
}


def _resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def endure(trial, pushes, checks=10):
    """How much memory grew after the first check, the largest error, and whether both are fine."""
    model = parse(trial.text, **_CONSTANTS)
    stream = lw.stream(model, **trial.request)
    pieces = [{"x": x} for x in np.split(_FRAMES, len(_FRAMES) // trial.frames)]
    between = -(-pushes // (checks * _CHUNK)) * _CHUNK
    resident, late = [], {}
    for start in range(0, checks * between, between):
        for at in range(start, start + between):
            results = stream.push(pieces[at % len(pieces)])
        late[(start + between) * trial.frames] = results["y"]
        resident.append(_resident_bytes())
    growth = max(resident) - resident[0]
    # Only now, since the reference takes memory of its own.
    actual = np.concatenate(list(late.values()))
    expected = np.concatenate([trial.expected(model, done, len(y)) for done, y in late.items()])
    has_passed = growth <= _MOST_GROWTH and not outside(actual, expected).any()
    return growth, abs(actual - expected).max(), has_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pushes", type=int, default=10_000_000, help="for each stream")
    pushes, status = parser.parse_args().pushes, 0
    for name, trial in TRIALS.items():
        growth, error, has_passed = endure(trial, pushes)
        status |= not has_passed
        figures = f"{pushes:,} pushes, grew by {growth >> 10:,} KiB, largest error {error:.1e}"
        print(f"{name:>24}: {figures}: {'passed' if has_passed else 'FAILED'}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
