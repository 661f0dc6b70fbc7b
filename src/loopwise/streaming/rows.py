"""Streaming ONNX with an open batch: finds the batch, and proves that its rows are streams.

The model is then cut for one row, and `row_forms` adds the others to the finished graph.
"""

from collections.abc import Mapping
from typing import NamedTuple

from loopwise.errors import ModelError
from loopwise.graph import Dim, Graph, Symbol, dims
from loopwise.kernel.views import replaced
from loopwise.ops.operands import shape_of
from loopwise.options import Options
from loopwise.streaming.chunks import ChunkModel
from loopwise.streaming.errors import StreamError
from loopwise.streaming.growth import state_starts
from loopwise.streaming.independence import Fact, Mixed, RowFinder, Rows
from loopwise.streaming.lengths import BatchSize, TimeAxis
from loopwise.streaming.preparation import over_all_time, settle
from loopwise.streaming.request import Request, time_axes
from loopwise.streaming.steps import require_state_pairs, size_by_default
from loopwise.streaming.transform import cut_prepared, prepared


class OpenBatch(NamedTuple):
    """Where the rows lie in the inputs and outputs of a streaming model."""

    name: str
    inputs: Mapping[str, int]  # The axis, for each input that has rows.
    outputs: Mapping[str, Rows]


def to_rows(graph: Graph, request: Request, options: Options) -> tuple[ChunkModel, OpenBatch | None]:
    """The chunks of one row, and the batch if the model leaves it open. `graph` is used up."""
    graph = prepared(graph, request, options)
    varying = _growing_axes(graph, request) if request.state else time_axes(graph, request.time)
    axes = _batch_axes(graph, request, varying)
    if not axes:
        return cut_prepared(graph, request, options), None
    declared = [shape_of(x)[axes[x.name]] for x in graph.inputs if x.name in axes]
    taken = {str(shape_of(x)[varying[x.name]]) for x in graph.inputs if x.name in varying}
    name = next((str(dim) for dim in declared if str(dim) not in ("?", *taken)), "batch")
    outputs = _Proof(graph, request, axes, BatchSize(name)).outputs({} if request.hop else varying)
    chunks = cut_prepared(_with_sizes(graph, axes, 1), request, options)
    lead = int(bool(request.state))  # The axis of steps.
    inputs = {x: axis + lead for x, axis in axes.items() if x not in (request.state or ())}
    outputs = {y: outputs[y]._replace(axis=outputs[y].axis + lead) for y in chunks.outputs}
    return chunks, OpenBatch(name, inputs, outputs)


def _growing_axes(step: Graph, request: Request) -> dict[str, int]:
    """Also fixes the sizes of caches that follow from the model, such as the width of a head."""
    pairs = request.state or {}
    require_state_pairs(step, pairs)
    feeds = {x.name: x.shape or () for x in step.inputs if x.name not in pairs}
    if request.capacity is None or None not in map(dims.static, feeds.values()):
        return {}
    ones = {name: tuple(n == 1 for n in shape) for name, shape in feeds.items()}
    starts = state_starts(step.clone(), pairs, ones, int(request.capacity))
    for state in (x for x in step.inputs if x.name in pairs):
        start = starts[state.name]
        sizes = enumerate(zip(state.shape or (), start.shape, strict=True))
        state.shape = state.shape and tuple(
            size if isinstance(size, int) and at not in start.growing else declared
            for at, (declared, size) in sizes
        )
    return {name: start.growing[0] for name, start in starts.items() if start.growing}


def _batch_axes(graph: Graph, request: Request, varying: Mapping[str, int]) -> dict[str, int]:
    """The one open axis of each input, beside time. Empty unless all can be the batch."""
    axes, states = {}, request.state or {}
    for x in graph.inputs:
        sizes = enumerate(x.shape or ())
        own = [at for at, size in sizes if isinstance(size, Symbol) and at != varying.get(x.name)]
        if x in graph.defaults and x.name in states:  # A default of one row is that of every row.
            own = [at for at in own if graph.defaults[x].shape[at : at + 1] == (1,)]
        elif x in graph.defaults and own:
            return {}
        if x.shape is None or len(own) > 1:
            return {}
        axes |= dict.fromkeys([x.name] * len(own), *own)
    if axes.keys() <= states.keys():
        return {}
    return axes


def _with_sizes(graph: Graph, axes: Mapping[str, int], size: Dim) -> Graph:
    for x in graph.inputs:
        if x.name in axes:
            x.shape = replaced(shape_of(x), axes[x.name], size)
    return graph


class _Proof(NamedTuple):
    graph: Graph
    request: Request
    axes: Mapping[str, int]
    batch: BatchSize

    def outputs(self, varying: Mapping[str, int]) -> dict[str, Rows]:
        """Where each output has its rows. Raises unless they are independent."""
        graph = self.graph.clone()
        for x in (x for x in graph.inputs if x.name not in varying):
            size_by_default(graph, x)
        _with_sizes(graph, self.axes, self.batch)
        if self.request.state and varying:  # The first step may take a path of its own.
            self._follow(_with_sizes(graph.clone(), varying, 0), {})
        return self._follow(graph, varying)

    def _follow(self, graph: Graph, varying: Mapping[str, int]) -> dict[str, Rows]:
        graph = self._inferred(graph, varying)
        given: dict[str, Fact] = {name: Rows(axis) for name, axis in self.axes.items()}
        facts = RowFinder(self.batch).follow(graph, [given.get(x.name) for x in graph.inputs])
        found = {port.name: fact for port, fact in zip(graph.ports, facts, strict=True)}
        for fact in facts:
            if isinstance(fact, Mixed):
                raise self._refusal(f"{fact.node} {fact.reason}.")
        pairs = self.request.state or {}
        for state, feeder in pairs.items():
            new = found[feeder]
            if given.get(state) != (new._replace(outer=new.outer or 1) if isinstance(new, Rows) else new):
                raise self._refusal(f'"{feeder}" does not have its rows where "{state}" has them.')
        outputs = {}
        for (name, fact), y in zip(found.items(), graph.outputs, strict=True):
            if name in pairs.values():
                continue
            if not isinstance(fact, Rows):
                raise self._refusal(
                    f'The output "{name}" ({y.type}) has no batch axis, but rows are at different '
                    "times.\n  Choose the others with `outputs`."
                )
            if not isinstance(shape_of(y)[fact.axis] // self.batch, int):
                raise self._refusal(f'The output "{name}" ({y.type}) has time and the batch on one axis.')
            outputs[name] = Rows(fact.axis, fact.outer or 1)
        return outputs

    def _inferred(self, graph: Graph, varying: Mapping[str, int]) -> Graph:
        try:
            if varying:
                chunk = int(self.request.chunk or 1)
                return over_all_time(graph, varying, chunk, True, self.batch)[0]
            graph.context.assumptions = TimeAxis(Symbol(), 1, batch=self.batch).assumptions
            settle(graph)
        except (ModelError, StreamError) as error:
            fault = str(error.__cause__ or error)
            raise self._refusal(f"It does not take every size there.\n  {fault}") from None
        return graph

    def _refusal(self, reason: str) -> StreamError:
        batched = [x for x in self.graph.inputs if x.name in self.axes]
        shapes = ", ".join(
            f'"{x.name}": {[1 if at == self.axes[x.name] else None for at in range(len(shape_of(x)))]}'
            for x in batched
        )
        return StreamError(
            f"Cannot make a stream of each row along axis {self.axes[batched[0].name]} of {batched[0]}.\n  {reason}\n"
            f"  Give the batch a fixed size, as in shapes={{{shapes}}}."
        )
