"""Tries each exporter, at more than one length, until a graph agrees with the module."""

import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import cache, partial
from typing import Any

import torch

from loopwise.errors import LengthWarning, LoopwiseError, ModelError, OptionError, UnsupportedError
from loopwise.frontends.torch.call import ModuleCall, Tensors
from loopwise.frontends.torch.exporters import Trace, by_export, by_tracing, summary
from loopwise.graph import Graph, Port, Symbol, Value
from loopwise.jit.model import compile
from loopwise.ops.emitter import Emitter
from loopwise.ops.operands import rank_of
from loopwise.streaming.request import Request, require_among
from loopwise.tools.torch.trials import InputLengths, Mismatch, Trials

_EXPORTERS: dict[str, Callable[..., Trace]] = {"torch.export": by_export, "TorchScript": by_tracing}
_MOST_TRACES = 3  # For each exporter.
_LONGEST_TRIED = 1 << 13  # Or eight times the example. Attention may need its square in memory.
_NEAR = 1 << 12  # Conditions are searched at every length within this distance of the example's,
_FARTHEST = 1 << 24  # and by bisection up to this one.
_ADVICE = (
    "Python must not branch on data, and a loop over time may only pick frames and carry state.\n  "
    "Write that part with plain tensor operations, or stream one step of it with `state`."
)


def convert(module: Any, example: Mapping[str, Any], time: Mapping[str, int] | None) -> Graph:
    call = ModuleCall(module, example)
    trials = Trials(call, _time_axes(call, Request(time or None).time or {}))
    reports = []
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        outputs = _outputs(call)
        for name, exporter in _EXPORTERS.items():
            try:
                graph, refusals = _checked_graph(exporter, trials, outputs)
                break
            except LoopwiseError as error:
                reports.append(f"  With {name}, {textwrap.indent(str(error), '    ').lstrip()}")
                cause = error
        else:
            lines = "\n".join(reports)
            raise UnsupportedError(f"Cannot convert {call.label}.\n{lines}\n  {_ADVICE}") from cause
    for text in refusals:
        warnings.warn(f"The graph of {call.label} {text}", LengthWarning, stacklevel=4)
    return graph


def _time_axes(call: ModuleCall, time: Mapping[str, int]) -> dict[str, int]:
    axes = {}
    for name, axis in time.items():
        require_among(name, call.example, "time", "input")
        shape = call.example[name].shape[: call.ranks[name]]
        if not isinstance(axis, int) or not -len(shape) <= axis < len(shape) or not shape[axis]:
            raise OptionError(
                f'`time` names axis {axis!r} of "{name}", but its example of shape {list(shape)} '
                "has no frames there."
            )
        axes[name] = axis % len(shape)
    return axes


def _outputs(call: ModuleCall) -> Tensors:
    try:
        outputs = call.run(call.example)
    except Exception as error:
        raise ModelError(
            f"{call.label} fails on the example itself.\n{textwrap.indent(summary(error), '  ')}"
        ) from error
    if not outputs:
        raise ModelError(f"{call.label} returns no tensor.\n  Return tensors, in any container.")
    for name, tensor in (call.example | outputs).items():
        if tensor.dtype == torch.bfloat16:
            raise UnsupportedError(
                f'"{name}" is bfloat16.\n  Convert the module and the example with .float().'
            )
    return outputs


def _checked_graph(
    exporter: Callable[..., Trace], trials: Trials, outputs: Tensors
) -> tuple[Graph, list[str]]:
    """The graph, and what to say of the lengths that it does not take.

    Where a module branches on the length, one branch often serves for all, as padding by 0 does.
    So a length at which the graph is wrong is traced next.
    """
    traced: list[InputLengths] = []
    lengths, first, for_long_inputs = trials.example, None, None
    if min(lengths.values(), default=2) == 1:  # Exporters take a size of 1 to be fixed.
        lengths = next(_accepted(trials, (8, 16, 2)), lengths)
    while lengths not in traced and len(traced) < _MOST_TRACES:
        traced.append(lengths)
        try:
            trace = exporter(trials.call, trials.inputs(lengths), trials.axes, list(outputs))
        except LoopwiseError as error:
            if for_long_inputs and (found := for_long_inputs()):
                return found
            raise (first or error) from error
        _declare(trace.graph, trials, outputs)
        mismatch, refusals = _check(trace, trials)
        suspects = "".join(f"\nA size leaves the trace at {line}" for line in trace.suspects[:5])
        if mismatch is None and trace.suspects and trials.axes:
            # A baked size may move the results by very little, but it shows in the graph.
            for other in _accepted(trials, [min(lengths.values()) * 3 + 5]):
                again = exporter(trials.call, trials.inputs(other), trials.axes, list(outputs))
                if again.digest != trace.digest:
                    raise first or UnsupportedError(f"{_at(other)}the trace is another{suspects}")
            refusals.append(
                f"was checked only at some lengths, and may be wrong at others.{suspects}"
            )
        if mismatch is None:
            return trace.graph, refusals
        if not first and not trace.suspects:
            for_long_inputs = partial(_without_short_inputs, trace, trials, mismatch.lengths)
        trials.telling.append(mismatch.lengths)
        first = first or UnsupportedError(f"{_at(mismatch.lengths)}{mismatch.text}{suspects}")
        lengths = mismatch.lengths
    if for_long_inputs and (found := for_long_inputs()):
        return found
    assert first is not None
    raise first


def _without_short_inputs(
    trace: Trace, trials: Trials, wrong: InputLengths
) -> tuple[Graph, list[str]] | None:
    """A graph that refuses the inputs which the module treats apart for being short, if that helps.

    Codecs do so where a signal is too short to be mirrored.
    """
    name = min(trials.example, key=trials.example.__getitem__, default="")
    for longest in _breaks(trace, trials) if name else ():
        if wrong[name] <= longest < trials.example[name]:
            graph = trace.graph.clone()
            _require_frames(graph, name, trials.axes[name], longest + 1)
            own = copy(trials)
            own.telling = [lengths for lengths in trials.telling if lengths[name] > longest]
            mismatch, refusals = _check(trace._replace(graph=graph), own)
            if mismatch is None:
                return graph, refusals
    return None


def _require_frames(graph: Graph, name: str, axis: int, least: int) -> None:
    """Reshapes an input to at least so many frames, which fails in any runtime if it has fewer."""
    x, emit = next(value for value in graph.inputs if value.name == name), Emitter(graph)
    uses, floor = list(x.uses), [least * (at == axis) for at in range(rank_of(x))]
    shape = emit("Max", emit("Shape", x), floor)
    (checked,) = emit.add("Reshape", [x, shape], {}, name=f"needs {least} frames or more")
    for node, slot in uses:
        emit.editor.set_input(node, slot, checked)


def _at(lengths: InputLengths) -> str:
    listed = " and ".join(f'{count} frames of "{name}"' for name, count in lengths.items())
    return f"at {listed}, " if lengths else ""


def _declare(graph: Graph, trials: Trials, outputs: Tensors) -> None:
    """Give `graph` the module's interface. The exporter's declarations hold the traced sizes."""
    for node in graph.members:
        for value in node.outputs:
            value.origin = None
    symbols: dict[int, Symbol] = {}
    exported, graph.inputs = {value.name: value for value in graph.inputs}, []
    for name, example in trials.call.example.items():
        value, shape = exported.get(name) or Value(name), list(example.shape)
        if name in trials.axes:
            symbol = Symbol(f"time_{len(symbols) + 1}" if symbols else "time")
            shape[trials.axes[name]] = symbols.setdefault(trials.example[name], symbol)
        value.dtype, value.shape, value.origin = example.numpy(force=True).dtype, tuple(shape), None
        graph.inputs.append(value)
    graph.ports = [Port(name) for name in outputs]
    for value, example in zip(graph.outputs, outputs.values(), strict=True):
        if value.producer:
            value.dtype = example.numpy(force=True).dtype
            value.shape = tuple(Symbol() for _ in example.shape)


def _accepted(trials: Trials, wishes: Iterable[int]) -> Iterator[InputLengths]:
    for length in dict.fromkeys(wishes):
        if lengths := next(filter(trials.accepts, trials.scaled(length)), None):
            yield lengths


def _check(trace: Trace, trials: Trials) -> tuple[Mismatch | None, list[str]]:
    model = compile(trace.graph, cache=False)
    if not trials.axes:
        return trials.mismatch(model, {}), []
    own = min(trials.example.values())
    usual = list(_accepted(trials, (own + 1, own + 3, own * 3 // 2 + 2, own * 2, own * 3 + 5)))
    for name, length in trials.example.items() if len(trials.example) > 1 else ():
        usual += filter(trials.accepts, [{**trials.example, name: length * 2 + 1}])
    usual += [] if usual else _accepted(trials, range(own + 2, own * 2 + 64))
    for lengths in (*trials.telling, *usual, trials.example):
        if mismatch := trials.mismatch(model, lengths):
            return mismatch, []
    notes = [] if usual else ["was checked only at the example's length: the module took no other."]
    breaks, limit = _breaks(trace, trials), max(_LONGEST_TRIED, own * 8)
    if untried := [length for length in breaks if length > limit]:
        notes.append(f"was not checked from {min(untried)} frames on, where the module may differ.")
    short = (own - 1, own * 2 // 3, own // 2, own // 5, own // 16, 2, 1)
    refused = []
    for lengths in _accepted(trials, (*short, *(n for n in breaks if n <= limit))):
        if mismatch := trials.mismatch(model, lengths):
            if not mismatch.is_refusal:
                return mismatch, []
            refused.append(mismatch)
    if refused:
        nearest = min(refused, key=lambda each: abs(min(each.lengths.values()) - own))
        notes.append(f"does not take every length: {_at(nearest.lengths)}{nearest.text}")
    return None, notes


def _breaks(trace: Trace, trials: Trials) -> list[int]:
    """For each condition of the trace, the lengths on either side at which it starts to fail."""
    own, found = min(trials.example.values()), set[int]()
    steps = [
        *range(1, _NEAR),
        *(1 << n for n in range(_NEAR.bit_length() - 1, _FARTHEST.bit_length())),
    ]
    scaled = cache(lambda length: list(trials.scaled(length)))
    for condition in trace.conditions:

        def holds(length: int, condition: Any = condition) -> bool:
            return any(map(condition, scaled(length)))

        for side in (-1, 1):
            good = own
            for bad in dict.fromkeys(max(own + side * step, 1) for step in steps):
                if not holds(bad):
                    while abs(bad - good) > 1:
                        middle = (good + bad) // 2
                        good, bad = (middle, bad) if holds(middle) else (good, middle)
                    found.add(bad)
                    break
                good = bad
    return sorted(found)
