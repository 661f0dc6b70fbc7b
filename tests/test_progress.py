import gc
import io
import sys
import threading

import pytest

import loopwise as lw
from loopwise import progress
from loopwise.progress import report_progress, showing_progress
from tests.support import noise, parse

ERASED = "\x1b[1A\x1b[2K"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def written(monkeypatch, work, screen=Terminal, quiet=0):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet)
    monkeypatch.setattr(sys, "stderr", screen())
    work()
    return sys.stderr.getvalue()


def compile_one():
    model = parse("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    lw.compile(model, cache=False).run({"x": noise(4)})


def test_a_long_compile_names_its_passes_and_erases_the_line(monkeypatch):
    text = written(monkeypatch, compile_one)
    assert "s: tile" in text and "s: generate" in text and text.endswith(ERASED)


def test_nothing_is_written_to_a_file_or_for_a_short_compile(monkeypatch):
    assert written(monkeypatch, compile_one, screen=io.StringIO) == ""
    assert written(monkeypatch, compile_one, quiet=3600) == ""


def test_one_thread_has_the_line_and_an_interrupt_gives_it_back(monkeypatch):
    def other(name):
        thread = threading.Thread(target=showing_progress()(report_progress), args=(name,))
        thread.start()
        thread.join()

    def work():
        with pytest.raises(KeyboardInterrupt), showing_progress():
            report_progress("first")
            other("second")
            raise KeyboardInterrupt
        other("third")

    text = written(monkeypatch, work)
    assert "first" in text and "second" not in text and "third" in text
    assert text.count(ERASED) == 2


def test_a_compile_leaves_the_collector_as_it_was():
    compile_one()
    assert gc.isenabled()
    gc.disable()
    try:
        compile_one()
        assert not gc.isenabled()
    finally:
        gc.enable()
