"""The threads that large kernels share. `pool.ll` starts them when a kernel first asks."""

import ctypes
from functools import cache

from loopwise.runtime.forking import RenewedLock, on_fork
from loopwise.runtime.locking import locked
from loopwise.runtime.machine import Library
from loopwise.runtime.support import support_object

PARALLEL = "loopwise_parallel"
_RESET = "loopwise_reset_pool"
_loading = RenewedLock()


def parallel_address() -> int:
    return locked(_loading.lock, _library).addresses[PARALLEL]


@cache
def _library() -> Library:
    library = Library(support_object("pool"), [PARALLEL, _RESET])
    reset = ctypes.CFUNCTYPE(None)(library.addresses[_RESET])
    reset()
    on_fork(after_in_child=reset)
    return library
