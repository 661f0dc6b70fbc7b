"""Runs a pass: tells the observer and, under LOOPWISE_DUMP, writes out and verifies its result."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from loopwise.dump import dump, is_dumping
from loopwise.errors import EditError
from loopwise.graph import Dim, Graph, Symbol, format_graph, verify
from loopwise.kernel import format_ir
from loopwise.kernel.program import Command, Program
from loopwise.progress import report_progress, showing_progress
from loopwise.runtime.executable import Executable
from loopwise.schedule.checker import ProgramError, check_if_small
from loopwise.schedule.program import Lowered
from loopwise.targets.target import Target

Form: TypeAlias = Graph | Lowered | list[Command] | Program
F = TypeVar("F", bound=Form)
T = TypeVar("T")
P = ParamSpec("P")


class Observer:
    """Callbacks from the pipeline. The defaults do nothing."""

    def began(self, graph: Graph) -> None:
        """Called before the passes that end in one executable."""

    def passed(self, name: str, form: Form, result: Any) -> None:
        """Called after each pass, with what it worked on and what it returned."""

    def generate(
        self, program: Program, conditions: Sequence[Dim], target: Target, flushes_denormals: bool
    ) -> Executable | None:
        """May give an executable in place of the usual one."""
        return None


_NO_OBSERVER = Observer()
# Stages compile in the middle of a run, so no argument could carry this to all of them.
observer = ContextVar("observer", default=_NO_OBSERVER)


@contextmanager
def observed(by: Observer) -> Iterator[None]:
    """Tell `by` of all that this thread compiles meanwhile."""
    token = observer.set(by)
    try:
        yield
    finally:
        observer.reset(token)


@contextmanager
def compiling() -> Iterator[None]:
    """Around a compile, or a part of one: shows its progress, and pauses the collector.

    Passes make many small objects that live to the end. Scanning them would be wasted time.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        with showing_progress():
            yield
    finally:
        if was_enabled:
            gc.enable()


def run(
    name: str, change: Callable[Concatenate[F, P], T], form: F, *args: P.args, **named: P.kwargs
) -> T:
    """Run a pass that changes `form` in place."""
    report_progress(name)
    result = change(form, *args, **named)
    passed(name, form, result)
    return result


def passed(
    name: str, form: F, result: object = None, sizes: Mapping[Symbol, int] | None = None
) -> F:
    """Report `form` as what a pass has made, and return it. A `Program` is verified at `sizes`."""
    report_progress(name)
    observer.get().passed(name, form, result)
    if is_dumping():
        # The file comes first, since it is most wanted when it is wrong.
        path = dump(*_file(name, form))
        try:
            if isinstance(form, Graph):
                verify(form)
            elif isinstance(form, Program):
                check_if_small(form, sizes or {})
        except (EditError, ProgramError) as error:
            raise ProgramError(f'After the pass "{name}": {error}\n  See {path}.') from error
    return form


def _file(name: str, form: Form) -> tuple[str, str]:
    if isinstance(form, Graph):
        return f"{name}.graph", format_graph(form)
    if isinstance(form, Lowered):
        return f"{name}.tensors", format_ir(list(form.items))
    return f"{name}.{'program' if isinstance(form, Program) else 'kernels'}", format_ir(form)
