import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import loopwise as lw
from loopwise.runtime import machine
from loopwise.runtime.machine import Library, assemble
from loopwise.targets.native import best_target
from tests.support import only_windows


def test_a_missing_symbol_is_an_error():
    text = "declare void @absent()\ndefine void @f() { call void @absent()\nret void }"
    with pytest.raises(lw.UnsupportedError, match="Cannot load"):
        Library(assemble(text, best_target()), ["f"])


def test_a_module_in_a_garbage_cycle_is_freed_before_its_context():
    cycle = [machine.parse("define void @f() { ret void }", best_target())]
    cycle.append(cycle)
    context = weakref.ref(cycle[0]._context)
    del cycle
    gc.collect()
    assert context() is None


def test_linkers_are_let_go_and_their_libraries_stay_callable(monkeypatch):
    linkers, create = [], machine.llvm.create_lljit_compiler

    def watched(**keywords):
        linkers.append(weakref.ref(linker := create(**keywords)))
        return linker

    monkeypatch.setattr(machine.llvm, "create_lljit_compiler", watched)
    code = assemble("define i32 @f() { ret i32 7 }", best_target())
    kept = [Library(code, ["f"]) for _ in range(50)][::10]
    gc.collect()
    assert len(linkers) > 2 and sum(each() is not None for each in linkers) == 1
    assert all(ctypes.CFUNCTYPE(ctypes.c_int32)(each.addresses["f"])() == 7 for each in kept)


def test_a_frame_of_many_pages_runs_on_a_new_thread():
    """Windows grows a stack one page at a time, so the code must probe it."""
    text = """define i32 @f() {
      %frame = alloca [200000 x i8]
      store volatile i32 7, ptr %frame
      %value = load volatile i32, ptr %frame
      ret i32 %value
    }"""
    library = Library(assemble(text, best_target()), ["f"])
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(ctypes.CFUNCTYPE(ctypes.c_int32)(library.addresses["f"])).result() == 7


@only_windows
def test_c_functions_come_from_the_library_that_python_uses():
    ctypes.CDLL("msvcrt")  # An older one, with the same names.
    text = "declare ptr @memcpy(ptr, ptr, i64)\ndefine ptr @f() { ret ptr @memcpy }"
    library = Library(assemble(text, best_target()), ["f"])
    found = ctypes.CFUNCTYPE(ctypes.c_void_p)(library.addresses["f"])()
    assert found == ctypes.cast(ctypes.CDLL("ucrtbase").memcpy, ctypes.c_void_p).value
