import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loopwise.runtime.locking import locked
from tests.runtime.test_interrupts import is_cut_short


def test_an_exception_at_any_line_leaves_the_locks_free():
    outer, inner = threading.RLock(), threading.RLock()

    def work():
        inner.acquire()
        raise KeyboardInterrupt

    def is_free(lock):
        return lock.acquire(blocking=False) and lock.release() is None

    with ThreadPoolExecutor(1) as other:
        for line in itertools.count():
            was_cut = is_cut_short(line, locked, outer, int)[0]
            assert other.submit(is_free, outer).result()
            if not was_cut:
                break
        with pytest.raises(KeyboardInterrupt):
            locked(outer, work, inner)
        assert all(other.map(is_free, (outer, inner)))
