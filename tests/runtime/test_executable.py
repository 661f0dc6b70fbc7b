import ctypes
import mmap
import subprocess
import sys

import numpy as np
import pytest

import loopwise as lw
from loopwise.runtime.executable import element_sizes
from tests.networks import Network
from tests.support import assert_close, reference


def protect(pages, is_readable):
    span = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size)
    if sys.platform == "win32":
        earlier = ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(*span, 2 if is_readable else 1, earlier)
    else:
        assert ctypes.CDLL(None).mprotect(*span, mmap.PROT_READ * is_readable) == 0


def fenced(array, at_end):
    """A read-only copy that touches a page which cannot be read."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    start = page + (size - array.nbytes) * at_end
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    protect(block, is_readable=False)
    protect(block[page:-page], is_readable=True)
    return copy


@pytest.mark.parametrize("seed", range(100, 112))
def test_feeds_are_neither_written_nor_read_beyond_their_ends(seed, target):
    network = Network(seed, steps=2)
    compiled = lw.compile(network.model)
    for feeds in network.feeds:
        for at_end in (False, True):
            results = compiled.run({"x": fenced(feeds["x"], at_end)})
            assert_close(results, reference(network.model, feeds))


def test_the_runtime_needs_neither_onnx_nor_the_compiler():
    script = "import sys, loopwise.runtime.executable; print(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True, text=True
    )
    assert not {"onnx", "loopwise.graph", "loopwise.kernel"} & set(output.stdout.split())


def test_an_integer_is_the_difference_of_two_sizes():
    assert element_sizes(np.array([[3, 0], [-2, 1]], np.int32)) == (3, 0, 0, 0, 0, 2, 1, 0)
    ends = np.iinfo(np.int64)
    assert element_sizes(np.array([ends.max, ends.min])) == (2**63 - 1, 0, 0, 2**63)
