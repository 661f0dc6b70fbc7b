"""Makes noise more like a real signal: silence, bursts, spikes, padding and non-finite tails."""

from dataclasses import replace

import numpy as np

_SIGNALS = ("x", "z", "frame")  # Other inputs stand for weights.


def _stretch(x, choose):
    start = choose.randrange(len(x))
    return slice(start, start + choose.choice((1, 2, 5, 13, len(x))))


def _tail(x, choose):
    return slice(choose.randrange(len(x)), None)


def _silence(x, choose):
    x[_stretch(x, choose)] = 0


def _burst(x, choose):
    x[_stretch(x, choose)] *= choose.choice((1e-6, 1e-3, 30, 1e4))


def _spike(x, choose):
    place = [choose.randrange(size) for size in x.shape[: choose.choice((1, x.ndim))]]
    x[*place] = choose.choice((300, 1e4, -1e9))


def _padding(x, choose):
    x[_tail(x, choose)] = choose.choice((0, 1, -80, -1e4, -1e9))


def _non_finite_tail(x, choose):
    x[_tail(x, choose)] = choose.choice((np.nan, np.inf, -np.inf))


def _counts(x, choose):
    x[...] = (x * choose.choice((1, 4))).round()


_EVENTS = (_silence, _silence, _burst, _spike, _padding, _non_finite_tail, _counts)


def with_events(case, choose):
    """Each signal of each run gets an event or two along its time, or else its longest axis."""
    events = choose.sample(_EVENTS, choose.choice((1, 1, 2)))

    def eventful(name, x):
        if name not in _SIGNALS or x.dtype.char not in "fd" or not (x.size and x.ndim):
            return x
        axis = 0 if "state" in case.request else np.argmax(x.shape)
        x = x.copy()
        for event in events:
            event(np.moveaxis(x, case.request.get("time", {}).get(name, axis), 0), choose)
        return x

    return _with_each_feed(case, eventful)


def with_finite_feeds(case, stand_in):
    def finite(_, x):
        return np.where(np.isfinite(x), x, x.dtype.type(stand_in)) if x.dtype.kind == "f" else x

    return _with_each_feed(case, finite)


def _with_each_feed(case, change):
    return replace(case, feeds=[{n: change(n, x) for n, x in run.items()} for run in case.feeds])
