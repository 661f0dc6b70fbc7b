"""Finds the fastest quantized model that is close enough: the steps of `quantize`, in order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from loopwise.errors import FeedError, OptionError
from loopwise.frontends.onnx.saving import stored_bytes
from loopwise.graph import Array, Graph
from loopwise.progress import report_progress
from loopwise.runtime.feeds import Feeds
from loopwise.streaming.request import time_axes
from loopwise.targets.native import native_target
from loopwise.tools.faster import THRESHOLD, median_times
from loopwise.tools.quantize.calibration import calibrate
from loopwise.tools.quantize.costs import Costs
from loopwise.tools.quantize.deviation import ExpectedOutputs
from loopwise.tools.quantize.formats import HALF, INT4, INT8, PRODUCT, Encoded
from loopwise.tools.quantize.layers import WeightLayer
from loopwise.tools.quantize.planning import Choice, Option, choose
from loopwise.tools.quantize.probe import Probe
from loopwise.tools.quantize.recurrences import CELLS
from loopwise.tools.quantize.rounding import encode
from loopwise.tools.quantize.samples import SampleSplit
from loopwise.tools.quantize.spelling import Plan, quantized
from loopwise.tools.quantize.usage import WayOfUse, chunks_of

# The share of the tolerance that the samples may use together, and that any one of them may.
# Speech of other voices and noises showed about twice the error of a recording's own end.
MARGIN, _MARGIN_OF_EACH = 0.5, 0.75
_ATTEMPTS = 12
_WARM_UP, _RUNS = 2, 9


class Contender(NamedTuple):
    graph: Graph
    choice: Choice
    errors: Mapping[str, float]  # Of each output, on the judging samples.
    run: Callable[[Feeds], Feeds]


def seconds_per_call(
    candidates: Sequence[Contender], sample: Feeds, usage: WayOfUse
) -> list[float]:
    workloads = [usage.workload(each.graph, sample, each.run) for each in candidates]
    times = median_times([work for work, _ in workloads], _WARM_UP, _RUNS)
    return [seconds / calls for seconds, (_, calls) in zip(times, workloads, strict=True)]


@dataclass
class FormatSearch:
    graph: Graph
    layers: Sequence[WeightLayer]
    samples: SampleSplit
    usage: WayOfUse
    tolerance: float
    options: list[Option] = field(default_factory=list)

    def __post_init__(self) -> None:
        graph, (fitting, judging, probing, made_up) = self.graph, self.samples
        report_progress("running the original")
        run = self.usage.runner(graph, judging)
        self._reference = ExpectedOutputs([run(sample) for sample in judging], made_up)
        self._reference.require_signal()
        self.original = Contender(graph, {}, dict.fromkeys(self._reference.names, 0.0), run)
        if self._excess(self._reference, [run(sample) for sample in judging]) > 1 / 2:
            raise FeedError(
                "The model gives other results each time, so no error can be measured.\n"
                "  Feed the inputs that turn off its noise, or cut that away with `inputs`."
            )
        calibration = calibrate(graph, {*self.layers}, fitting or probing, self.usage)
        self._reached = set(calibration.moments)
        if not fitting:  # The one sample must judge, and so may not fit.
            calibration.moments.clear()
        self._costs = Costs(native_target(), calibration)
        encodings = list(self._encodings())
        if encodings:
            products = {layer: each for layer, each in encodings if each.format.is_product}
            layers = list(dict.fromkeys(layer for layer, _ in encodings))
            self._probe = Probe(graph, layers, products, probing, self.usage)
            self._probed = ExpectedOutputs(self._probe.outputs({}), made_up)
            self._try_each(encodings)

    def _encodings(self) -> Iterator[tuple[WeightLayer, Encoded]]:
        size = stored_bytes(self.graph)
        for number, layer in enumerate(self.layers, 1):
            report_progress(f"rounding layer {number} of {len(self.layers)}")
            moments = self._costs.calibration.moments.pop(layer, None)
            for form in (HALF, INT8, INT4, PRODUCT):
                if self._costs.may_gain(layer, form, size) and (
                    got := encode(layer, form, moments)
                ):
                    yield layer, got

    def _try_each(self, encodings: Sequence[tuple[WeightLayer, Encoded]]) -> None:
        for number, (layer, encoded) in enumerate(encodings, 1):
            report_progress(f"trying format {number} of {len(encodings)}")
            errors = _weighed_errors(self._probed, self._probe.outputs({layer: encoded}))
            self.options.append(Option(layer, encoded, errors))
            if errors.any():
                self._reached.add(layer)
        # Nothing is known of the error of a layer that the samples do not reach.
        self.options = [option for option in self.options if option.layer in self._reached]

    def _excess(self, reference: ExpectedOutputs, outputs: Sequence[Feeds]) -> float:
        """The error as a multiple of what is allowed."""
        return float(_weighed_errors(reference, outputs).max()) / (MARGIN * self.tolerance)

    def candidates(self) -> list[Contender]:
        """The best with integer products, and the best without, which only a clock can rank."""
        found: list[Contender] = []
        for allows in (_anything, _no_spelled_loops, _weights_only):
            if allows is _no_spelled_loops and found:
                continue
            if found and all(map(allows, found[0].choice.values())):
                break
            if candidate := self._best(list(filter(allows, self.options))):
                found.append(candidate)
        return found

    def _best(self, options: Sequence[Option]) -> Contender | None:
        """Shrinks the budget until the probe, and then the model itself, is close enough."""
        budget = MARGIN * self.tolerance
        for attempt in range(_ATTEMPTS):
            if not (choice := choose(options, budget, self._costs)):
                break
            report_progress(f"checking {len(choice)} layers together")
            plan: Plan = {layer: option.encoded for layer, option in choice.items()}
            if (excess := self._excess(self._probed, self._probe.outputs(plan))) <= 1:
                graph = quantized(self.graph, plan)
                if not all(map(_weights_only, choice.values())) and not self._streams(graph):
                    break
                run = self.usage.runner(graph, self.samples.judging)
                outputs = [run(sample) for sample in self.samples.judging]
                if (excess := self._excess(self._reference, outputs)) <= 1:
                    errors = self._reference.errors(outputs)[0].tolist()
                    named = dict(zip(self._reference.names, errors, strict=True))
                    return Contender(graph, choice, named, run)
            expected: Array = np.linalg.norm([option.errors for option in choice.values()], axis=0)
            budget = float(expected.max()) / min(excess * 1.05 ** (attempt + 1), 4)
            if not budget:  # The probe saw no error where the whole samples show one.
                break
        return None

    def _streams(self, graph: Graph) -> bool:
        return all(chunks_of(graph, time) for time in self._ways_to_stream)

    @cached_property
    def _ways_to_stream(self) -> list[Mapping[str, int]]:
        """The time axes along which the original streams. With `state`, any model does."""
        if self.usage.state or self.usage.time:
            return [self.usage.time] if self.usage.chunks else []
        with suppress(OptionError):  # Where the declarations do not tell, any axis may be time.
            time = time_axes(self.graph, None)
            return [time] if chunks_of(self.graph, time) else []
        ways = [
            {value.name: axis}
            for value in self.graph.inputs[:1]
            for axis, size in enumerate(value.shape or ())
            if size != 1
        ]
        return [time for time in ways if chunks_of(self.graph, time)]

    def fastest(self, candidates: Sequence[Contender]) -> tuple[Contender | None, float, float]:
        """The winner, if it beats the original, and the seconds of a call before and after."""
        report_progress("timing")
        timed = [self.original, *candidates]
        before, *times = seconds_per_call(timed, self.samples.judging[0], self.usage)
        after = min(times)
        return candidates[times.index(after)] if before > THRESHOLD * after else None, before, after


def _weighed_errors(reference: ExpectedOutputs, outputs: Sequence[Feeds]) -> Array:
    """For each output, the error of all samples or of the worst, whichever is nearer its limit."""
    overall, worst = reference.errors(outputs)
    return np.asarray(np.maximum(overall, worst * (MARGIN / _MARGIN_OF_EACH)))


def _anything(_: Option) -> bool:
    return True


def _no_spelled_loops(option: Option) -> bool:
    """A recurrent operator also streams with time as its batch, and a Scan does not."""
    return _weights_only(option) or option.layer.op_type not in CELLS


def _weights_only(option: Option) -> bool:
    return not option.encoded.format.is_product
