"""The entry point: registers the commands, and turns errors into short messages."""

import io
import sys

import typer

from loopwise.cli.bench import bench
from loopwise.cli.demo import demo
from loopwise.cli.explain import explain
from loopwise.cli.export import export
from loopwise.cli.optimize import optimize
from loopwise.cli.options import error_console
from loopwise.cli.quantize import quantize
from loopwise.cli.run import run
from loopwise.cli.stream import stream
from loopwise.cli.warm import warm
from loopwise.errors import LoopwiseError
from loopwise.limits import model_in_memory

app = typer.Typer(
    help="An optimizing compiler for neural networks that run over time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (optimize, quantize, stream, run, warm, bench, explain, export, demo):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may lack a name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        model_in_memory(app)(prog_name="loopwise")
    except LoopwiseError as error:
        error_console.print(f"error: {error}")
        sys.exit(1)
