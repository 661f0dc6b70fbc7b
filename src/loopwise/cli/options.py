"""The flags that commands share, and their translation into keyword options."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from loopwise.errors import OptionError, printable
from loopwise.options import CycleDetection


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
ShapesFlag = Annotated[
    list[str] | None,
    typer.Option("--shapes", metavar="NAME=1,80,T", help="Fix or name an input's dimensions."),
]
ConstantsFlag = Annotated[
    list[str] | None,
    typer.Option("--constants", metavar="NAME=VALUE", help="Fix an input's value, given as JSON."),
]
SkipFlag = Annotated[
    list[str] | None,
    typer.Option("--skip", metavar="PASS,...", help="Turn off passes or rules by name, or all."),
]
PreserveFlag = Annotated[
    list[str] | None,
    typer.Option("--preserve", metavar="NAME", help="Keep a node or value as it is."),
]
ThreadsFlag = Annotated[int | None, typer.Option("--threads", min=1, help="The most to use.")]
SeedFlag = Annotated[int | None, typer.Option("--seed", help="Make random operators repeatable.")]
CacheFlag = Annotated[
    bool, typer.Option("--cache/--no-cache", help="Keep compiled code on disk, and use it.")
]
CycleDetectionFlag = Annotated[
    CycleDetection, typer.Option("--cycle-detection", help="How in-place choices are proved safe.")
]
TimeFlag = Annotated[
    list[str] | None, typer.Option("--time", metavar="NAME:AXIS", help="An input's time axis.")
]
ChunkFlag = Annotated[
    int | None, typer.Option("--chunk", help="Frames per call. By default, the fewest that fit.")
]
HopFlag = Annotated[
    int | None, typer.Option("--hop", help="Slide a fixed-window model by this many frames.")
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


def keyword_options(
    shapes: list[str] | None = None,
    constants: list[str] | None = None,
    skip: list[str] | None = None,
    preserve: list[str] | None = None,
) -> dict[str, Any]:
    return {
        "shapes": dict(map(_shape, shapes or ())),
        "constants": dict(map(_constant, constants or ())),
        "skip": ",".join(skip or ()),
        "preserve": preserve or (),
    }


def stream_keywords(
    time: list[str] | None, chunk: int | None, hop: int | None, state: list[str] | None
) -> dict[str, Any]:
    axes = dict(map(_time_axis, time or ()))
    pairs = dict(split_pair(text, "--state", "h=h_out") for text in state or ())
    return {"time": axes or None, "chunk": chunk, "hop": hop, "state": pairs or None}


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
