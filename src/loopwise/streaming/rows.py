"""Streaming ONNX with an open batch: finds the batch, and proves that its rows are streams.

The model is then cut for one row, and `row_forms` adds the others to the finished graph.
"""

from collections.abc import Mapping
from typing import NamedTuple

from loopwise.errors import ModelError, quoted
from loopwise.graph import Array, Dim, Graph, Symbol, Value, dims
from loopwise.kernel.views import replaced
from loopwise.ops.operands import rank_of, shape_of
from loopwise.options import Options
from loopwise.streaming.chunks import ChunkModel
from loopwise.streaming.errors import StreamError
from loopwise.streaming.fixed_room import close_steps
from loopwise.streaming.growth import state_starts
from loopwise.streaming.independence import Entangled, Fact, RowFinder, either
from loopwise.streaming.lengths import BatchSize, TimeAxis
from loopwise.streaming.preparation import over_all_time, settle
from loopwise.streaming.request import Request, time_axes
from loopwise.streaming.row_places import Rows
from loopwise.streaming.steps import initial_state, require_state_pairs, size_by_default
from loopwise.streaming.transform import cut_prepared, prepared


class OpenBatch(NamedTuple):
    """Where the rows lie in the inputs and outputs of a streaming model."""

    name: str
    inputs: Mapping[str, int]  # The axis, for each input that has rows.
    outputs: Mapping[str, Rows]


def to_rows(
    graph: Graph, request: Request, options: Options
) -> tuple[ChunkModel, OpenBatch | None]:
    """The chunks of one row, and the batch if the model leaves it open. `graph` is used up."""
    graph = prepared(graph, request, options)
    varying = _growing_axes(graph, request) if request.state else time_axes(graph, request.time)
    axes = _batch_axes(graph, request, varying)
    if not axes:
        return cut_prepared(graph, request, options), None
    proof = _Proof(graph, request, axes, {} if request.hop else varying)
    # What keeps even one row from streaming is told first.
    try:
        chunks = cut_prepared(proof.sized(1), request, options)
    except (ModelError, StreamError) as error:
        if not isinstance(error.__cause__ or error, ModelError):
            raise
        raise type(error)(f"{error}\n  {proof.taken_for_batch()}") from None
    # Steps lie on a new axis 0.
    lead, places = int(bool(request.state)), proof.outputs(chunks.lengths.example)
    inputs = {x: axis + lead for x, axis in axes.items() if x not in (request.state or ())}
    outputs = {y: places[y]._replace(axis=places[y].axis + lead) for y in chunks.outputs}
    return chunks, OpenBatch(proof.batch.name, inputs, outputs)


def first_states(step: Graph, request: Request, options: Options) -> dict[str, Array]:
    """What the states of a step model start as, for one row if the batch is open."""
    step, pairs = prepared(step, request, options), request.state or {}
    growing = _growing_axes(step, request)
    step = _Proof(step, request, _batch_axes(step, request, growing), growing).sized(1)
    if request.capacity is not None:
        close_steps(step, pairs, request)
    for state in (x for x in step.inputs if x.name in pairs):
        state.shape = tuple(size if isinstance(size, int) else 0 for size in shape_of(state))
    return {x.name: initial_state(step, x) for x in step.inputs if x.name in pairs}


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
    axes: dict[str, int] = {}
    states = request.state or {}
    for x in graph.inputs:
        sizes = enumerate(x.shape or ())
        own = [at for at, size in sizes if isinstance(size, Symbol) and at != varying.get(x.name)]
        if x in graph.defaults and x.name in states:  # A default of one row is that of every row.
            own = [at for at in own if graph.defaults[x].shape[at : at + 1] == (1,)]
        elif x in graph.defaults and own:
            return {}
        if x.shape is None or len(own) > 1:
            return {}
        axes |= {x.name: own[0]} if own else {}
    # Rows are those of a signal, and of any caches. Beside caches with none, it is a growing mask.
    is_batch = axes.keys() - states.keys() and not (varying and axes.keys().isdisjoint(varying))
    return axes if is_batch else {}


def _resize(graph: Graph, axes: Mapping[str, int], sizes: Mapping[str, Dim]) -> Graph:
    for x in graph.inputs:
        if x.name in axes:
            x.shape = replaced(shape_of(x), axes[x.name], sizes[x.name])
    return graph


def _shares(step: Graph, pairs: Mapping[str, str], axes: Mapping[str, int]) -> dict[str, int]:
    """How much of its axis one row takes in each input. A state may have `batch * bands` there."""
    shares = dict.fromkeys(axes, 1)
    if not axes.keys().isdisjoint(pairs):
        ones = {
            x.name: tuple(n == 1 or at == axes.get(x.name) for at, n in enumerate(shape_of(x)))
            for x in step.inputs
            if x.name not in pairs
        }
        for name, start in state_starts(step.clone(), pairs, ones, 1).items():
            if name in axes and isinstance(size := start.shape[axes[name]], int):
                shares[name] = max(size, 1)
    return shares


class _Proof:
    """That the rows along `axes` are independent, at any size of the `varying` axes."""

    def __init__(
        self, graph: Graph, request: Request, axes: Mapping[str, int], varying: Mapping[str, int]
    ) -> None:
        self.graph, self.axes, self.varying = graph, axes, varying
        self.pairs = request.state or {}
        self.batched = [x for x in graph.inputs if x.name in axes]
        self.shares = _shares(graph, self.pairs, axes)
        taken = {str(shape_of(x)[varying[x.name]]) for x in graph.inputs if x.name in varying}
        names = (str(shape_of(x)[axes[x.name]]) for x in self.batched if x.name not in self.pairs)
        self.batch = BatchSize(next((n for n in names if n not in ("?", *taken)), "stream.batch"))

    def sized(self, rows: Dim) -> Graph:
        """A copy of the model with so many rows."""
        graph, sizes = self.graph.clone(), {x: rows * share for x, share in self.shares.items()}
        for x in (x for x in graph.inputs if x.name in self.pairs and x.name not in self.varying):
            size_by_default(graph, x)
        return _resize(graph, self.axes, sizes)

    def outputs(self, example: int) -> dict[str, Rows]:
        """Where each output has its rows. Raises unless they are independent.

        At the length of `example` the model takes the same decisions as when one row was cut.
        """
        graph, time = self._inferred(TimeAxis(Symbol(), example, batch=self.batch))
        found, outputs = self._follow(graph, time), {}
        for port, y in zip(graph.ports, graph.outputs, strict=True):
            if port.name in self.pairs.values():
                continue
            rows, output = found[port.name], f'The output "{port.name}" ({y.type})'
            if not isinstance(rows, Rows):
                raise self._refusal(
                    f"{output} has no batch axis, though rows are at different times.\n  "
                    "Choose the others with `outputs`."
                )
            if not isinstance(shape_of(y)[rows.axis] // self.batch, int):
                raise self._refusal(f"{output} has time and the batch on one axis.")
            outputs[port.name] = Rows(rows.axis, rows.outer or 1)
        return outputs

    def _follow(self, graph: Graph, time: TimeAxis) -> dict[str, Fact]:
        def facts_from(given: Mapping[str, Fact]) -> dict[str, Fact]:
            facts = RowFinder(time).follow(graph, [given.get(x.name) for x in graph.inputs])
            return {port.name: fact for port, fact in zip(graph.ports, facts, strict=True)}

        given = {name: Rows(axis) for name, axis in self.axes.items()}
        if folded := [name for name, share in self.shares.items() if share > 1]:
            # Only a guess at where the model puts the rows of a state. The proof follows.
            guess = facts_from(given | {x: Rows(self.axes[x], None) for x in folded})
            for name in folded:
                new = guess[self.pairs[name]]
                given[name] = Rows(self.axes[name], (isinstance(new, Rows) and new.outer) or 1)
        found = facts_from(given)
        for fact in found.values():
            if isinstance(fact, Entangled):
                raise self._refusal(f"{fact.node} {fact.reason}.")
        for state, feeder in self.pairs.items():
            if either(graph.sink, given.get(state), found[feeder]) != given.get(state):
                raise self._refusal(f'"{feeder}" does not have its rows where "{state}" has them.')
        return found

    def _inferred(self, time: TimeAxis) -> tuple[Graph, TimeAxis]:
        graph = self.sized(self.batch)
        try:
            if self.varying and not self.pairs:
                return over_all_time(graph, self.varying, 1, True, like=time)
            # Nothing is assumed of the lengths of caches.
            _resize(graph, self.varying, {name: Symbol() for name in self.varying})
            graph.context.assumptions = time.assumptions
            settle(graph)
        except (ModelError, StreamError) as error:
            fault = "\n".join(str(error.__cause__ or error).splitlines()[:2])  # Not its advice.
            raise self._refusal(f"The model does not take every size there.\n  {fault}") from None
        return graph, time

    def _shapes(self) -> str:
        def fixed(x: Value) -> list[int | None]:
            return [
                self.shares[x.name] if at == self.axes[x.name] else None for at in range(rank_of(x))
            ]

        return "shapes={" + ", ".join(f'"{x.name}": {fixed(x)}' for x in self.batched) + "}"

    def taken_for_batch(self) -> str:
        return (
            f"The open axes of {quoted(self.axes)} were taken for a batch, with one row. If they "
            "are none, give their sizes in `shapes`."
        )

    def _refusal(self, reason: str) -> StreamError:
        x = self.batched[0]
        return StreamError(
            f"Cannot make a stream of each row along axis {self.axes[x.name]} of {x}.\n  {reason}"
            f"\n  Give that axis a fixed size, as in {self._shapes()}."
        )
