import ctypes
import threading

import numpy as np
import pytest

import loopwise as lw
from loopwise.codegen import module
from loopwise.codegen.assembler import Assembler
from loopwise.runtime.machine import Library, ObjectWriter
from loopwise.targets.catalog import best_target
from tests.schedule.graphs import random_model
from tests.support import noise, parse


def chain(threads, count=12):
    """The objects of functions that each add one to what the one before gives."""

    def piece(at):
        body = f"%x = call i32 @f{at - 1}()\n%y = add i32 %x, 1\nret i32 %y"
        return f"declare i32 @f{at - 1}()\ndefine i32 @f{at}() {{ {body} }}"

    with Assembler(best_target(), threads) as assembler:
        assembler.add("define i32 @f0() { ret i32 0 }")
        for at in range(1, count):
            assembler.add(piece(at))
        return assembler.finish(piece(count))


def test_the_objects_link_and_do_not_depend_on_the_threads():
    objects = chain(4)
    library = Library(objects, ["f12"])
    assert ctypes.CFUNCTYPE(ctypes.c_int32)(library.addresses["f12"])() == 12
    assert objects == chain(1) == chain(2)
    assert not any(each.name == "loopwise-assembler" for each in threading.enumerate())


def test_the_caller_does_all_if_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert chain(2) == chain(1)


def test_an_error_on_another_thread_reaches_the_caller(monkeypatch):
    def fail(*_):
        raise RuntimeError("no code")

    monkeypatch.setattr(ObjectWriter, "write", fail)
    with pytest.raises(RuntimeError, match="no code"):
        chain(2)


def test_a_piece_for_each_kernel_gives_the_same_results(monkeypatch):
    model, feeds = random_model(30, 1, 16), {"v0": noise(16, 16)}
    filtering = parse(
        """g (float[1, 1, T] x) => (float16[1, 1, T] y) {
            a = Conv <pads = [1, 0]> (x, w)  b = Conv <pads = [1, 0]> (a, w)  y = Cast <to = 10> (b)
        }""",
        w=noise(1, 1, 2),
    )

    def results():
        streamed = lw.stream(filtering, chunk=8, cache=False).push({"x": noise(1, 1, 32)})
        return [*lw.compile(model, cache=False).run(feeds).values(), streamed["y"]]

    whole = results()
    monkeypatch.setattr(module, "_LEAST_PIECE", 0)
    monkeypatch.setattr(module, "_PIECE_GROWTH", 1 << 30)
    assert all(map(np.array_equal, results(), whole))
