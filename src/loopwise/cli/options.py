"""The flags that commands share, and their translation into keyword options."""

import inspect
import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer
from rich.console import Console
from rich.text import Text

from loopwise.errors import OptionError, printable
from loopwise.options import CycleDetection, Precision

Keywords: TypeAlias = dict[str, Any]
Command: TypeAlias = Callable[..., None]


class _PlainConsole(Console):
    """Names come from users' models, so nothing that is printed is markup or a control code."""

    def render_str(self, text: str, **settings: Any) -> Text:
        return super().render_str("\n".join(map(printable, text.split("\n"))), **settings)


console = _PlainConsole(markup=False, highlight=False, emoji=False)
error_console = _PlainConsole(
    markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True
)

ModelPath = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="An ONNX file, or a Kaldi one such as final.mdl:subsampling=3."
    ),
]
ArrayFiles = Annotated[
    list[str] | None, typer.Argument(metavar="[FEEDS]...", help="NumPy files, named as for run.")
]
ThreadsFlag = Annotated[int | None, typer.Option("--threads", min=1, help="The most to use.")]
SeedFlag = Annotated[int | None, typer.Option("--seed", help="Make random operators repeatable.")]
CacheFlag = Annotated[
    bool, typer.Option("--cache/--no-cache", help="Keep compiled code on disk, and use it.")
]
CycleDetectionFlag = Annotated[
    CycleDetection, typer.Option("--cycle-detection", help="How in-place choices are proved safe.")
]
PrecisionFlag = Annotated[
    Precision, typer.Option("--precision", help="What products may round their operands to.")
]
TimeFlag = Annotated[
    list[str] | None, typer.Option("--time", metavar="NAME:AXIS", help="An input's time axis.")
]
CapacityFlag = Annotated[
    int | None, typer.Option("--capacity", help="The most frames that a growing cache may hold.")
]
StateFlag = Annotated[
    list[str] | None,
    typer.Option("--state", metavar="INPUT=OUTPUT", help="A state of a one-step model."),
]


def split_pair(text: str, flag: str, example: str) -> tuple[str, str]:
    """The name and the value in a flag. Names may hold "=" or ":" too, so the last one counts."""
    name, _, value = text.rpartition("=" if "=" in text else ":")
    if not name:
        raise OptionError(f'Cannot read {flag} "{text}".\n  Write it like {flag} {example}.')
    return name, value


def with_flags(**groups: Callable[..., Keywords]) -> Callable[[Command], Command]:
    """Gives a command the flags of each function, and passes it the result under that name."""

    def expand(command: Command) -> Command:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @wraps(command)
        def expanded(**given: Any) -> None:
            for name, group in groups.items():
                given[name] = group(**{flag: given.pop(flag) for flag in flags[name]})
            command(**given)

        own = inspect.signature(command, eval_str=True).parameters
        parameters = [p for name in own for p in flags.get(name, {name: own[name]}).values()]
        signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])
        vars(expanded)["__signature__"] = signature
        expanded.__annotations__ = {p.name: p.annotation for p in parameters}
        return expanded

    return expand


def model_keywords(
    inputs: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Start the model at this value.")
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="End the model at this value.")
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1,80,T", help="Fix or name an input's dimensions."),
    ] = None,
    constants: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Fix an input's value, given as JSON."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PASS,...", help="Turn off passes or rules by name, or all."),
    ] = None,
    preserve: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Keep a node or value as it is.")
    ] = None,
) -> Keywords:
    """The flags of every command that takes a model."""
    return {
        "inputs": inputs,
        "outputs": outputs,
        "shapes": dict(map(_shape, shapes or ())),
        "constants": dict(map(_constant, constants or ())),
        "skip": ",".join(skip or ()),
        "preserve": preserve or (),
    }


def stream_keywords(
    time: TimeFlag = None,
    chunk: Annotated[
        int | None, typer.Option(help="Frames per call. By default, the fewest that fit.")
    ] = None,
    hop: Annotated[
        int | None, typer.Option(help="Slide a fixed-window model by this many frames.")
    ] = None,
    state: StateFlag = None,
    capacity: CapacityFlag = None,
) -> Keywords:
    """The flags that make a stream of a model."""
    axes = dict(map(_time_axis, time or ()))
    pairs = dict(split_pair(text, "--state", "h=h_out") for text in state or ())
    return {
        "time": axes or None,
        "chunk": chunk,
        "hop": hop,
        "state": pairs or None,
        "capacity": capacity,
    }


def _time_axis(text: str) -> tuple[str, int]:
    name, axis = split_pair(text, "--time", "x:2")
    if not axis.removeprefix("-").isdecimal():
        raise OptionError(f'Cannot read --time "{text}".\n  Write it like --time x:2.')
    return name, int(axis)


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, dims = split_pair(text, "--shapes", "x=1,80,T")
    words = [word.strip() for word in dims.strip("[]()").split(",") if word.strip()]
    return name, [int(word) if word.removeprefix("-").isdecimal() else word for word in words]


def _constant(text: str) -> tuple[str, Any]:
    name, value = split_pair(text, "--constants", "sr=16000")
    try:
        return name, json.loads(value)
    except ValueError:
        raise OptionError(
            f'Cannot read --constants "{text}".\n  The value is JSON: 16000, true or [0, 1, 0].'
        ) from None
