import ctypes
import threading

import numpy as np
import pytest

import loopwise as lw
from loopwise import pipeline
from loopwise.codegen import module
from loopwise.codegen.assembler import Assembler, _recent_piece
from loopwise.options import Options
from loopwise.runtime.machine import Library, ObjectWriter
from loopwise.targets.catalog import export_target
from loopwise.targets.native import best_target
from tests.schedule.graphs import random_model
from tests.support import noise, parse


@pytest.fixture(autouse=True)
def threads_for_any_piece(monkeypatch):
    monkeypatch.setattr("loopwise.codegen.assembler._LEAST_FOR_THREAD", 0)


def chain(threads, count=12):
    """The objects of functions that each add one to what the one before gives."""

    def piece(at):
        body = f"%x = call i32 @f{at - 1}()\n%y = add i32 %x, 1\nret i32 %y"
        return f"declare i32 @f{at - 1}()\ndefine i32 @f{at}() {{ {body} }}"

    _recent_piece.cache_clear()
    with Assembler(best_target(), threads) as assembler:
        assembler.add("define i32 @f0() { ret i32 0 }")
        for at in range(1, count + 1):
            assembler.add(piece(at))
        return assembler.finish()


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


def test_a_piece_is_assembled_once_for_each_target(monkeypatch):
    calls, write = [], ObjectWriter.write
    monkeypatch.setattr(ObjectWriter, "write", lambda *a: calls.append(1) or write(*a))
    _recent_piece.cache_clear()
    wanted = [(name, number) for name in ("avx2", "avx512", "neon") for number in (1, 2)]
    for name, number in wanted * 2:
        assembler = Assembler(export_target(name))
        assembler.add(f"define i32 @f() {{ ret i32 {number} }}")
        assembler.finish()
    assert len(calls) == len(wanted)


def test_models_share_a_large_kernel_and_their_code_does_not_depend_on_that(monkeypatch):
    calls, write = [], ObjectWriter.write
    monkeypatch.setattr(module, "_LEAST_ALONE", 0)

    def code(body):
        model = parse(f"g (float[8, 8] x) => (float[8, 8] y) {{ {body} }}")
        graph = pipeline.prepare(model, Options())
        graph = pipeline.specialize(graph, Options(), {"x": (8, 8)}, {}, {})
        return pipeline.compile_graph(graph, Options()).code

    twice = "a = MatMul(x, x)  y = MatMul(a, x)"
    _recent_piece.cache_clear()
    alone = code(twice)
    _recent_piece.cache_clear()
    code("a = MatMul(x, x)  y = MatMul(a, a)")
    monkeypatch.setattr(ObjectWriter, "write", lambda *a: calls.append(1) or write(*a))
    assert code(twice) == alone and len(calls) < len(alone)


@pytest.mark.parametrize("limit", ["_LEAST_PIECE", "_LEAST_ALONE"])
def test_a_piece_for_each_kernel_gives_the_same_results(monkeypatch, limit):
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
    monkeypatch.setattr(module, limit, 0)
    assert all(map(np.array_equal, results(), whole))
