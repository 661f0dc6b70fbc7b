"""Builds exported models, and calls them."""

import ctypes
import platform
import re
import shutil

import numpy as np
import pytest

from tests.platforms import STRICT, succeeds


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} not installed")


on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


class Instance:
    """An export as a shared library, in dirty memory that is not aligned."""

    def __init__(self, written):
        path = written.object.with_suffix(".so")
        if not path.exists():
            succeeds("cc", "-shared", *STRICT, written.object, "-o", path)
        self.library, self.name = ctypes.CDLL(str(path)), written.name
        self.header = written.header.read_text()
        self.block = np.full(written.memory_bytes + 131, 0xFF, np.uint8)
        self.memory = self.block[67:-64]
        assert self("init", len(self.memory)) == 0

    def __call__(self, function, *arguments):
        words = [
            ctypes.c_void_p(each.ctypes.data if isinstance(each, np.ndarray) else each)
            for each in (self.memory, *arguments)
        ]
        status = self.library[f"{self.name}_{function}"](*words)
        assert (self.block[:67] == 0xFF).all() and (self.block[-64:] == 0xFF).all()
        return status

    def macro(self, name):
        return int(re.search(rf"#define {self.name.upper()}_{name} \(?(-?\d+)", self.header)[1])

    def message(self, status):
        function = self.library[f"{self.name}_message"]
        function.restype = ctypes.c_char_p
        return function(status).decode()
