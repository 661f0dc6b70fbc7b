"""The runtimes that can say whether two models give the same results."""

import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from loopwise import recurrence
from loopwise.errors import LoopwiseError
from loopwise.jit.mixed import ReferenceWarning
from loopwise.jit.model import compile
from loopwise.rewrite.simplify import PASS_NAMES

Run: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_MOST_SECONDS = 120  # For one load or run. Made-up feeds may keep a Loop from ever ending.


class Declined(Exception):
    """A judge could not load a model, or could not run it on some feeds."""


class Crashed(Declined):
    """The judge's process ended."""


class Judge(Protocol):
    name: str

    def load(self, model: str | bytes) -> Run:
        """Loads a model from a path or from bytes. This and the result raise `Declined`."""


class OnnxRuntime:
    """Works in a process of its own, which starts again after a crash. Call `close` at the end."""

    name = "ONNX Runtime"

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._models: list[str | bytes] = []
        self._loaded: set[int] = set()

    def load(self, model: str | bytes) -> Run:
        self._models.append(model)
        self._ensure_loaded(number := len(self._models) - 1)
        return partial(self._run, number)

    def close(self) -> None:
        process, self._process, self._loaded = self._process, None, set()
        if process is not None:
            process.kill()
            # A request may be left half written. Windows calls that broken pipe EINVAL.
            with suppress(OSError), process:
                pass

    def _ensure_loaded(self, number: int) -> None:
        if number not in self._loaded:
            self._ask(number, self._models[number])
            self._loaded.add(number)

    def _run(self, number: int, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        self._ensure_loaded(number)
        return self._ask(number, dict(feeds))

    def _ask(self, number: int, request: object) -> Mapping[str, Any]:
        process = self._process = self._process or _start_worker()
        assert process.stdin is not None and process.stdout is not None
        alarm = threading.Timer(_MOST_SECONDS, process.kill)
        alarm.start()
        try:
            pickle.dump((number, request), process.stdin)
            process.stdin.flush()
            reply: Mapping[str, Any] | str = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            is_late = alarm.finished.wait(0.1)  # The alarm is marked only after it has killed.
            self.close()
            if is_late:
                raise Crashed(f"it gave no answer in {_MOST_SECONDS} seconds") from None
            raise Crashed(f"it crashed with status {process.returncode}") from None
        finally:
            alarm.cancel()
        if isinstance(reply, str):
            raise Declined(reply)
        return reply


def _start_worker() -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("onnxruntime_worker.py")
    try:
        return subprocess.Popen(
            [sys.executable, "-P", str(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        )
    except OSError as error:
        raise Crashed(f"its process did not start: {error.strerror}") from error


class Unrewritten:
    """Our own compiler, without the passes whose work is being judged."""

    name = "loopwise with its rewrites skipped"

    def load(self, model: str | bytes) -> Run:
        skip = {*PASS_NAMES, *recurrence.PASS_NAMES, "winograd"} - {"dce"}
        with warnings.catch_warnings(action="ignore", category=ReferenceWarning):
            compiled = _declining(partial(compile, skip=skip, cache=False), model)
        return partial(_declining, compiled.run)


def _declining(action: Callable[[Any], Any], argument: object) -> Any:
    try:
        return action(argument)
    except LoopwiseError as error:
        # The last line says how to make a model compile, which is not the aim here.
        reason = str(error).rpartition("\n")[0] or str(error)
        raise Declined(" ".join(reason.split())) from error
