"""Runs PyTorch's two exporters. Each takes modules that the other does not."""

import io
import logging
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import onnx
import torch
import torch.fx.experimental._config as shape_settings
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from loopwise.errors import ModelError, UnsupportedError
from loopwise.frontends.snapshot import Snapshot
from loopwise.frontends.sources import load_graph
from loopwise.frontends.torch.call import ModuleCall, Tensors
from loopwise.frontends.torch.decisions import Answers, Decisions, assertions, users_line
from loopwise.frontends.torch.loops import Rerolling, prune_scans
from loopwise.frontends.torch.nodes import OPSET
from loopwise.frontends.torch.respelling import Respelling
from loopwise.frontends.torch.rounding import round_exactly
from loopwise.frontends.torch.scalars import KnownScalars, whole_numbers
from loopwise.frontends.torch.sizes import Namespaces, namespaces_in, symbolic_sizes
from loopwise.graph import Graph

_MARK = "loopwise port "

Condition = Callable[[Mapping[str, int]], bool]  # Given the length of each input with time.


class Trace(NamedTuple):
    graph: Graph
    conditions: Sequence[Condition] = ()  # What the exporter took for granted, as far as it says.
    suspects: Sequence[str] = ()  # The lines that took a size into Python.
    digest: int = 0  # Of the nodes and constants, if there may be suspects.


class _Traced(torch.nn.Module):
    def __init__(self, call: ModuleCall, run: Callable[[Tensors], Tensors]) -> None:
        super().__init__()
        self.module, self._names, self._run = call.module, list(call.example), run

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._run(dict(zip(self._names, inputs, strict=True))).values())


def _program(call: ModuleCall, inputs: Tensors, axes: Mapping[str, int]) -> Any:
    """Other builtins could upset the user's code, so only files that fail without them get them."""
    shapes = tuple(
        {axes[name]: torch.export.Dim.DYNAMIC} if name in axes else {} for name in inputs
    )
    passing, namespaces = assertions(call, inputs), Namespaces()
    numbers = whole_numbers(call.module)

    def run(inputs: Tensors) -> Tensors:
        loops = Rerolling()
        with (
            symbolic_sizes(namespaces, loops.builtins),
            loops,
            Respelling(),
            Answers(passing),
            KnownScalars(call.module, numbers),
        ):
            return loops.finished(call(inputs))

    while True:
        try:
            with call.borrowed():
                return torch.export.export(
                    _Traced(call, run),
                    tuple(inputs.values()),
                    dynamic_shapes=(shapes,),
                    strict=False,
                    prefer_deferred_runtime_asserts_over_guards=True,
                )
        except Exception as error:
            if (found := namespaces_in(error)).keys() <= namespaces.keys():
                raise
            namespaces |= found


def by_export(
    call: ModuleCall, inputs: Tensors, axes: Mapping[str, int], outputs: list[str]
) -> Trace:
    """`torch.export` computes with symbols for the lengths, and notes what it assumes of them."""
    with _exporting(call) as path, shape_settings.patch(backed_size_oblivious=True):
        program = _program(call, inputs, axes)
        prune_scans(program)
        round_exactly(program.graph)
        program.graph_module.recompile()
        conditions = _conditions(program, list(inputs), axes)
        torch.onnx.export(
            program,
            f=path,
            input_names=[_MARK + name for name in inputs],
            output_names=[_MARK + name for name in outputs],
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        return Trace(_unmarked(_read(path), {*inputs, *outputs}), conditions)


def _unmarked(graph: Graph, names: set[str]) -> Graph:
    """Gives inputs and outputs their names, which the exporter may also have given to a step."""
    for each in graph.walk():
        for value in (*each.inputs, *(y for node in each.members for y in node.outputs)):
            is_taken = value.name in names
            value.name = f"{value.name} (inner)" if is_taken else value.name.removeprefix(_MARK)
    graph.ports = [replace(port, name=port.name.removeprefix(_MARK)) for port in graph.ports]
    return graph


def _conditions(program: Any, names: list[str], axes: Mapping[str, int]) -> list[Condition]:
    given = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"]
    inputs = dict(zip(names, given[-len(names) :], strict=True))
    sizes = {name: inputs[name].shape[axis].node for name, axis in axes.items()}
    if not sizes:
        return []
    symbols = {size._expr: name for name, size in sizes.items()}
    known = next(iter(sizes.values())).shape_env
    asserted = [each for group in known.deferred_runtime_asserts.values() for each in group]

    def condition(claim: Any) -> Condition:
        code = compile(PythonPrinter().doprint(claim), "<condition>", "eval")  # SymPy is slow.

        def holds(lengths: Mapping[str, int]) -> bool:
            sizes = {symbol.name: lengths[name] for symbol, name in symbols.items()}
            try:
                return bool(eval(code, dict(SYMPY_INTERP), sizes))
            except (ArithmeticError, ValueError):
                return False

        return holds

    claims = dict.fromkeys(each.expr for each in (*known.guards, *asserted))
    for symbol in symbols.keys() & known.var_to_range.keys():
        bounds = known.var_to_range[symbol]
        claims |= dict.fromkeys([symbol >= bounds.lower, symbol <= min(bounds.upper, sys.maxsize)])
    return [condition(claim) for claim in claims if claim.free_symbols <= symbols.keys()]


def by_tracing(
    call: ModuleCall, inputs: Tensors, axes: Mapping[str, int], outputs: list[str]
) -> Trace:
    """TorchScript's tracer runs the module on real data, and follows sizes as tensors."""
    decisions, example = Decisions(), tuple(inputs.values())

    def run(inputs: Tensors) -> Tensors:
        decisions.follow(inputs.values())
        with Respelling(), decisions:
            return call(inputs)

    with _exporting(call) as path:
        passing = assertions(call, inputs)
        torch.onnx.export(
            _Traced(call, run).eval(),
            example,
            str(path),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: {axis: f"{name}_time"} for name, axis in axes.items()},
            opset_version=OPSET,
            dynamo=False,
            verbose=False,
        )
        graph, written = _read(path), onnx.load(path, load_external_data=False).graph
    if lines := [line for line in decisions.on_data if line not in passing]:
        raise UnsupportedError(
            "the module takes a value of its data into Python, and a trace keeps only this run's\n"
            f"{lines[0]}"
        )
    lengths = {name: inputs[name].shape[axis] for name, axis in axes.items()}
    conditions = [partial(_is_on_the_same_side, lengths, ratio) for ratio in decisions.thresholds]
    parts = (*written.node, *(each for each in written.initializer if not each.external_data))
    digest = hash(tuple(part.SerializeToString() for part in parts))
    return Trace(graph, conditions, list(decisions.on_sizes), digest)


def _is_on_the_same_side(traced: Mapping[str, int], ratio: float, given: Mapping[str, int]) -> bool:
    """Sizes are roughly proportional to the length, so this allows for some more."""
    growth = min(given[name] / length for name, length in traced.items())
    return growth < ratio * 1.2 if ratio >= 1 else growth > ratio / 1.2


@contextmanager
def _exporting(call: ModuleCall) -> Iterator[Path]:
    """Gives the path to write. Keeps the exporter quiet, and shortens its errors."""
    level, sink = logging.root.manager.disable, io.StringIO()
    with tempfile.TemporaryDirectory() as folder, call.borrowed(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
        try:
            with (
                redirect_stdout(sink),
                redirect_stderr(sink),
                patch("torch._C._jit_onnx_log"),  # It prints a whole graph from C++.
                patch("torch.nn.modules.transformer._detect_is_causal_mask", _is_said_causal),
            ):
                yield Path(folder, "model.onnx")
        except MemoryError:
            raise
        except Exception as error:
            raise UnsupportedError(summary(error)) from error
        finally:
            logging.disable(level)


def _is_said_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch would read the mask to see whether it can do without. Applying it gives the same."""
    return is_causal is True


def summary(error: BaseException) -> str:
    """The first cause of an error in one line, and the user's line that it came from."""
    while error.__cause__:
        error = error.__cause__
    first, second, *_ = *filter(str.strip, str(error).splitlines()), "", ""
    text = second.lstrip("- ") if first.endswith(":") and second else first
    frames = traceback.extract_tb(error.__traceback__)
    kind = "" if isinstance(error, UnsupportedError) else f"{type(error).__name__}: "
    return f"{kind}{text[:300]}\n{users_line(frames)}".strip()


def _read(path: Path) -> Graph:
    """A graph that needs no files. Only as external data do weights of over 2 GB get out."""
    bare = Snapshot.of(path)
    if not bare or not (whole := bare.with_external_data(bare.extents)):
        raise ModelError("The weights that it wrote cannot be read.")
    return load_graph(whole)
