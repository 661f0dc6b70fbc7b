"""What one core of this machine can do, measured with small generated kernels."""

import ctypes
import time
from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np

from loopwise.codegen.module import Module
from loopwise.graph import Array, DType, Symbol
from loopwise.graph.types import INT64
from loopwise.kernel.loops import Assign, For, Function, Local, Memory, ReadClock, Statement, Store
from loopwise.kernel.scalar import TERMS, Const, multiply_add, sum_type
from loopwise.kernel.tensors import Buffer, Role
from loopwise.runtime.machine import Library, assemble
from loopwise.runtime.memory import aligned_bytes
from loopwise.targets.target import Product, Target

_TRIALS = 20  # The best counts, since nothing makes a trial too fast.
_DEPTH = 16  # Steps of the product, few enough for its operands to stay in L1.
_SUMS = 8
_SMALLEST_SET, _LARGEST_SET = 8 << 10, 256 << 20


def _compiled(function: Function, target: Target) -> Callable[..., float]:
    """A callable that runs `function` on a block of memory and sizes, and gives its seconds."""
    module = Module(target)
    module.add_entry("trial", function)
    library = Library(assemble(module.text(), target), ["trial"])

    def call(block: Array, *sizes: int) -> float:
        entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(library.addresses["trial"])
        words = np.array([*[block.ctypes.data] * len(function.buffers), *sizes], np.uint64)
        address, start = words.ctypes.data, time.perf_counter()
        entry(address)
        return time.perf_counter() - start

    return call


@cache
def ticks_per_second(target: Target) -> float:
    out, now = Buffer(INT64, (1,), Role.OUTPUT), Local(INT64)
    read = _compiled(Function([out], [], [ReadClock(now), Store(Memory(out, 0), now)]), target)

    def reading() -> tuple[float, int, float]:
        ticks, start = np.zeros(1, np.int64), time.perf_counter()
        read(ticks)
        end = time.perf_counter()
        return end - start, int(ticks[0]), end

    _, first, start = min(reading() for _ in range(_TRIALS))
    time.sleep(0.02)
    _, last, end = min(reading() for _ in range(_TRIALS))
    return (last - first) / (end - start)


def _summing(sums: list[Local], work: For, out: Buffer) -> list[Statement]:
    """The sums are stored, so that the work cannot be dropped."""
    return [
        *(Assign(each, Const(0, each.dtype)) for each in sums),
        work,
        *(Store(Memory(out, at * s.lanes, lanes=s.lanes), s) for at, s in enumerate(sums)),
    ]


@cache
def multiply_adds_per_second(target: Target, dtype: DType, step: Product) -> float:
    """The peak rate, in a tile of a matrix product that fills the registers."""
    rows, columns = (6, 4) if target.registers >= 32 else (4, 3)
    lanes, repeats = target.vector_bytes // dtype.itemsize, 4000
    a, b = (Buffer(dtype, (_DEPTH * columns * lanes,), Role.SCRATCH) for _ in range(2))
    k = Symbol("k", _DEPTH)
    scalars = [Memory(a, k * rows + row) for row in range(rows)]
    vectors = [Memory(b, (k * columns + at) * lanes, lanes=lanes) for at in range(columns)]
    sums = [Local(sum_type(step, dtype), lanes) for _ in range(rows * columns)]
    tile = zip(sums, product(scalars, vectors), strict=True)
    steps = For(k, [Assign(total, multiply_add(x, y, total, step)) for total, (x, y) in tile])
    out = Buffer(sums[0].dtype, b.shape, Role.SCRATCH)
    body = _summing(sums, For(Symbol("repeat", repeats), [steps]), out)
    call, block = _compiled(Function([a, b, out], [], body), target), aligned_bytes(_SMALLEST_SET)
    count = repeats * _DEPTH * len(sums) * lanes * TERMS[step]
    return count / min(call(block) for _ in range(_TRIALS))


def bytes_per_second(target: Target, working_set: float) -> float:
    """The rate of rereading `working_set` bytes, rounded down to a power of two."""
    size = min(max(int(working_set), _SMALLEST_SET), _LARGEST_SET)
    return _bandwidth(target, 1 << size.bit_length() - 1)


@cache
def _bandwidth(target: Target, size: int) -> float:
    block, repeats = aligned_bytes(size), max((32 << 20) // size, 1)
    block.fill(1)  # Pages that were never written all share one frame.
    call, steps = _reader(target), size // (_SUMS * target.vector_bytes)
    trials = _TRIALS if repeats > 1 else 4
    return size * repeats / min(call(block, repeats, steps) for _ in range(trials))


@cache
def _reader(target: Target) -> Callable[..., float]:
    repeats, steps, lanes = Symbol("repeats"), Symbol("steps"), target.vector_bytes // 8
    data, i = Buffer(INT64, (steps * _SUMS * lanes,), Role.SCRATCH), Symbol("i", steps)
    sums = [Local(INT64, lanes) for _ in range(_SUMS)]
    loads = (Memory(data, (i * _SUMS + at) * lanes, lanes=lanes) for at in range(_SUMS))
    sweep = For(i, [Assign(total, total + x) for total, x in zip(sums, loads, strict=True)])
    body = _summing(sums, For(Symbol("repeat", repeats), [sweep]), data)
    return _compiled(Function([data], [repeats, steps], body), target)
