"""Pushes and flushes that an exception cuts short, at every line and at random moments."""

import itertools
import pickle
import random
import signal
import sys

import numpy as np
import pytest

import loopwise as lw
from tests.runtime.test_batch import NOISY, VOICE, blocks  # noqa: F401
from tests.runtime.test_stream import CELL
from tests.support import assert_close, noise, parse

LONG_PAST = parse(
    """g (float[1, 2, T] x, float[1] gain) => (float[1, 2, T] y) {
        a = Conv <pads = [8, 1]> (x, w)  b = Mul(a, gain)  y = CumSum(b, two)
    }""",
    w=noise(2, 2, 10),
    two=np.array(2),
)
WINDOW = parse(
    "g (float[1, 1, 9] x) => (float[1, 2, 1] y) { a = Conv(x, w)  y = GlobalMaxPool(a) }",
    w=noise(2, 1, 3),
)
# For each kind: the model, its request, its chunk, and its feeds for a count of frames and a seed.
KINDS = {
    "short past": (
        VOICE,
        {"chunk": 16},
        16,
        lambda n, seed: {"x": noise(1, n, 3, seed=seed), "who": noise(4, seed=seed)},
    ),
    "long past": (
        LONG_PAST,
        {"chunk": 3},
        3,
        lambda n, seed: {"x": noise(1, 2, n, seed=seed), "gain": noise(1, seed=seed)},
    ),
    "hop": (
        WINDOW,
        {"time": {"x": 2}, "hop": 2},
        2,
        lambda n, seed: {"x": noise(1, 1, n, seed=seed)},
    ),
    "state": (
        CELL,
        {"state": {"h": "next"}},
        1,
        lambda n, seed: {"x": noise(n, 1, 3, seed=seed), "mode": np.array(2)},
    ),
    "seeded": (
        NOISY,
        {"state": {"h": "next"}, "seed": 1},
        1,
        lambda n, seed: {"x": noise(n, 3, seed=seed)},
    ),
}


class Interrupt(BaseException):
    pass


def is_cut_short(line, call, *arguments):
    """Raises at the given line of all that the call runs in loopwise, if it runs so many."""
    lines = itertools.count()

    def trace(frame, event, _):
        if "loopwise" not in frame.f_globals.get("__name__", ""):
            return None
        if event == "line" and next(lines) == line:
            raise Interrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        return False, call(*arguments)
    except Interrupt:
        return True, None
    finally:
        sys.settrace(earlier)


def opened(kind):
    model, request, chunk, feeds = KINDS[kind]
    stream = lw.stream(model, **request)
    counts = [chunk] * 9 + [0, chunk + 1, 1, 2 * chunk - 2, chunk, 3 * chunk, chunk, 20 * chunk, 1]
    for count in counts:  # So that nothing is left to compile.
        stream.push(feeds(count, 0))
    stream.reset()
    return stream, counts, feeds


def assert_alike(stream, twin, feeds):
    """They go on alike with other input than that which was cut short, and so do their ends."""
    assert_close(stream.fork().flush(), twin.fork().flush())
    assert_close(stream.push(feeds), twin.push(feeds))
    assert_close(stream.flush(), twin.flush())


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_is_as_it_was_after_an_exception_at_any_line(kind):
    twin, counts, feeds = opened(kind)
    stream = twin.fork()
    for index, count in enumerate([*counts, None]):
        method, arguments = ("flush", []) if count is None else ("push", [feeds(count, index)])
        for line in itertools.count():
            # Every other attempt starts with the undoing of the one before, and may cut that short.
            was_cut, results = is_cut_short(line // 2, getattr(stream, method), *arguments)
            if not was_cut:
                break
            if line % 2:
                assert_alike(stream.fork(), twin.fork(), feeds(1, 99))
        assert_close(results, getattr(twin, method)(*arguments))


@pytest.mark.parametrize("kind", KINDS)
def test_a_steady_push_is_undone_after_its_native_call(kind):
    stream, counts, feeds = opened(kind)
    twin = stream.fork()
    for index in range(40):
        was_cut = is_cut_short(3, stream.push, feeds(counts[0], 99))[0]
        assert was_cut
        if index % 10 == 9:
            assert_alike(pickle.loads(pickle.dumps(stream)), twin.fork(), feeds(1, 98))
        for _ in range(2 + index % 2):
            given = feeds(counts[0], index)
            assert_close(stream.push(given), twin.push(given))


@pytest.mark.parametrize("keys", [1, 3])
@pytest.mark.parametrize("kind", ["short past", "hop", "state"])
def test_a_batch_is_as_it_was_after_an_exception_at_any_line(kind, keys):
    stream, counts, feeds = opened(kind)
    batch, own = stream.batch(), {}
    stream.batch().push({key: feeds(counts[0], 0) for key in range(2)})
    for index, count in enumerate(counts[4:-2]):
        given = {key: feeds(count, index + key) for key in range(min(index + 1, keys))}
        for line in itertools.count(index % 3, 3):
            was_cut, results = is_cut_short(line, batch.push, given)
            if not was_cut:
                break
            assert list(batch) == list(own)
        for key, each in given.items():
            assert_close(results[key], own.setdefault(key, stream.fork()).push(each))
    for key in list(own):
        for line in itertools.count():
            was_cut, results = is_cut_short(line, batch.flush, key)
            if not was_cut:
                break
            assert list(batch) == list(own)
        assert_close(results, own.pop(key).flush())


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends signals")
@pytest.mark.parametrize("kind", KINDS)
def test_signals_at_random_moments_lose_nothing(kind):
    def handler(_, frame):
        while frame and frame.f_code is not lw.Stream.push.__code__:
            frame = frame.f_back
        if frame:
            raise Interrupt

    stream, counts, feeds = opened(kind)
    twin, rng = stream.fork(), random.Random(0)
    earlier = signal.signal(signal.SIGALRM, handler)
    try:
        for index in range(300):
            given, results = feeds(rng.choice(counts), index), None
            for attempt in itertools.count():
                delay = rng.uniform(1e-6, 2e-5) * 1.5**attempt
                signal.setitimer(signal.ITIMER_REAL, delay)
                try:
                    results = stream.push(given)
                    break
                except Interrupt:
                    continue
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            assert_close(results, twin.push(given))
    finally:
        signal.signal(signal.SIGALRM, earlier)
    assert_close(stream.flush(), twin.flush())
