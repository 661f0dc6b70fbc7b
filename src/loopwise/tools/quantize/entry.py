"""`quantize`: keeps smaller weights only if they are faster and close enough."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple

import onnx

from loopwise import pipeline
from loopwise.errors import OptionError
from loopwise.frontends.onnx.declarations import confine_declarations
from loopwise.frontends.onnx.writer import write_model
from loopwise.frontends.sources import ModelSource
from loopwise.graph import Graph
from loopwise.graph.inputs import declared_inputs
from loopwise.kernel.small_weights import FEWEST_KEPT
from loopwise.limits import model_in_memory
from loopwise.options import Names, Options, Shapes
from loopwise.progress import showing_progress
from loopwise.streaming import Request
from loopwise.streaming.request import time_axes
from loopwise.streaming.steps import require_state_pairs
from loopwise.tools.optimize import prepared_graph
from loopwise.tools.quantize.layers import WeightLayer, find_layers
from loopwise.tools.quantize.planning import Choice
from loopwise.tools.quantize.preparation import open_time, standardized
from loopwise.tools.quantize.samples import checked_samples, listed_samples, split_samples
from loopwise.tools.quantize.search import MARGIN, FormatSearch
from loopwise.tools.quantize.usage import WayOfUse, chunks_of


class Outcome(NamedTuple):
    graph: Graph  # The original, if there is a refusal.
    refusal: str | None = None  # Why nothing was changed.
    layers: Sequence[WeightLayer] = ()
    choice: Choice = MappingProxyType({})
    errors: Mapping[str, float] = MappingProxyType({})
    before: float = math.nan  # Seconds for one call.
    after: float = math.nan


@model_in_memory
def quantize(
    model: ModelSource,
    samples: Iterable[Mapping[str, Any]],
    tolerance: float = 0.05,
    *,
    time: Mapping[str, int] | None = None,
    chunk: int | None = None,
    state: Mapping[str, str] | None = None,
    inputs: Names = None,
    outputs: Names = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
    threads: int | None = None,
) -> onnx.ModelProto:
    """A faster model, each of whose layers has the format that gains most within `tolerance`.

    `samples` is a list of real feeds. With `state` or `time`, each is a whole signal as a stream
    takes it. `tolerance` bounds each output's RMS error relative to its RMS, on samples that were
    not used to fit the weights. If nothing is both close enough and faster, it warns and gives the
    model unchanged.
    """
    options = Options.of(shapes, constants, skip, preserve, threads, inputs=inputs, outputs=outputs)
    outcome = quantize_graph(model, samples, tolerance, Request(time, chunk, state=state), options)
    if outcome.refusal:
        warnings.warn(f"The model is unchanged. {outcome.refusal}", stacklevel=3)
    return write_model(outcome.graph)


def quantize_graph(
    model: ModelSource, samples: object, tolerance: float, request: Request, options: Options
) -> Outcome:
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= tolerance < 1:
        raise OptionError(
            f"`tolerance` must be a number from 0 to below 1; it is {tolerance!r}.\n"
            "  For an error of 5%, give 0.05."
        )
    if request.chunk is not None and request.time is None:
        raise OptionError("`chunk` is the frames that a stream takes at once, so it needs `time`.")
    options.require_known_passes(pipeline.PASSES)
    listed = listed_samples(samples)
    with showing_progress("Quantizing"):
        source = prepared_graph(model, options)
        require_state_pairs(source, state := request.state or {})
        # Shared names of dimensions tell which other inputs have time, and `source` has lost them.
        time = time_axes(pipeline.load(model, options), request.time) if request.time else {}
        fed = [name for sample in listed if isinstance(sample, Mapping) for name in sample]
        graph = standardized(source, options, [*fed, *state])
        declared = [value.shape for value in graph.inputs]
        open_time(graph, time)
        ranks = {value.name: value.rank for value in graph.inputs}
        chunks = chunks_of(graph, time, request.chunk) if time else None
        usage = WayOfUse(time, state, ranks, chunks, options)
        split = split_samples(checked_samples(listed, declared_inputs(graph), usage), usage)
        if not (layers := find_layers(graph)):
            return Outcome(
                source,
                f"It has no layer with {FEWEST_KEPT:,} or more float32 weights to quantize.",
            )
        if not tolerance:
            return Outcome(source, "Nothing fits a tolerance of 0.")
        search = FormatSearch(graph, layers, split, usage, float(tolerance))
        if not (candidates := search.candidates()):
            return Outcome(source, _why_none(search))
        best, before, after = search.fastest(candidates)
    if best is None:
        return Outcome(
            source,
            f"Within the tolerance it gets no faster: it takes {after / before:.2f}x the time.",
        )
    for value, shape in zip(best.graph.inputs, declared, strict=True):
        value.shape = shape
    confine_declarations(best.graph)
    return Outcome(best.graph, None, layers, best.choice, best.errors, before, after)


def _why_none(search: FormatSearch) -> str:
    if not search.options:
        return "No layer that the samples reach would be faster in a smaller format."
    least = min(search.options, key=lambda option: option.errors.max())
    return (
        f"Nothing fits a tolerance of {search.tolerance:g}, of which the samples may use "
        f'{MARGIN:.0%}.\n  The least harmful change, "{least.layer.name}" in '
        f"{least.encoded.format.name}, has an error of {least.errors.max():.2g}."
    )
