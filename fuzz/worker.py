"""Runs calls in a child process, so that a crash or a hang ends one call and not the campaign."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

if sys.platform != "win32":  # There, tests use the fuzzers' models but no worker.
    import resource

_NOTHING, _LONG_RUN, _ANY_END = range(3)
_excuse = multiprocessing.RawValue("b")  # The parent reads it once the child has died.


class Verdict(NamedTuple):
    kind: str
    detail: str = ""


class Died(Exception):
    @property
    def verdict(self):
        return Verdict(*self.args)


@contextmanager
def _excusing(excuse):
    before, _excuse.value = _excuse.value, excuse
    try:
        yield
    finally:
        _excuse.value = before


def reference_at_work():
    """A crash or a hang in here is not loopwise's."""
    return _excusing(_ANY_END)


def may_run_long(is_allowed):
    """Running out of time in here is no fault. A crash still is."""
    return _excusing(_LONG_RUN if is_allowed else _NOTHING)


def raw_error(error):
    """The verdict on an exception that should have been a `LoopwiseError`."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([each for each in frames if "/loopwise/" in each.filename] or frames)[-1]
    place = f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}"
    trace = "".join(traceback.format_exception(error, limit=-8))
    return Verdict("traceback", f"{type(error).__name__} at {place}\n{trace}")


def cap_memory(nbytes):
    """Lets this process map `nbytes` more than it has now."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + nbytes, resource.RLIM_INFINITY))


@contextmanager
def uncapped_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (before[1], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _serve(connection, parent_end, memory):
    parent_end.close()
    os.environ["LOOPWISE_CACHE"] = "off"
    warnings.simplefilter("ignore")
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cap_memory(memory)
    while True:
        try:
            function, arguments, seconds = connection.recv()
        except EOFError:
            return
        # Processor time, so that a busy machine causes no alarm. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = function(*arguments)
        except Exception as error:
            reply = Died(*raw_error(error))
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send(reply)


class Worker:
    def __init__(self, seconds=120, memory=6 << 30):
        self.seconds, self.memory, self.process = seconds, memory, None

    def call(self, function, *arguments):
        """The function's result. Raises `Died` if there is none."""
        if self.process is None:
            self.connection, theirs = multiprocessing.Pipe()
            settings = theirs, self.connection, self.memory
            self.process = multiprocessing.get_context("fork").Process(
                target=_serve, args=settings, daemon=True
            )
            self.process.start()
            theirs.close()
        _excuse.value = _NOTHING
        self.connection.send((function, arguments, self.seconds))
        try:
            # A deadlock uses no processor time.
            if self.connection.poll(10 * self.seconds):
                reply = self.connection.recv()
                if isinstance(reply, Died):
                    raise reply
                return reply
            cause = signal.SIGPROF
        except (EOFError, ConnectionError):
            self.process.join()
            cause = -self.process.exitcode
        self.stop()
        if _excuse.value == _ANY_END:
            raise Died("no reference")
        if cause == signal.SIGPROF:
            kind = "long run" if _excuse.value == _LONG_RUN else "hang"
            raise Died(kind, f"no result after {self.seconds} s")
        raise Died("crash", signal.strsignal(cause) if cause > 0 else f"exit status {-cause}")

    def verdict(self, function, *arguments):
        try:
            return self.call(function, *arguments)
        except Died as death:
            return death.verdict

    def stop(self):
        """The next call starts a fresh process."""
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
