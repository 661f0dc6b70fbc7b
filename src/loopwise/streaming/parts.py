"""Finds the largest part that streams, in a model that does not stream as a whole."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from loopwise.errors import LoopwiseError
from loopwise.graph import Dim, Graph, Node, Value, dims
from loopwise.rewrite.folding import nbytes
from loopwise.streaming.offline import Blocked

_ATTEMPTS = 4  # For each end of the model. Every one is a whole analysis.
_WIDEST_CUT = 6  # In values. Nobody would feed or join more by hand.


class StreamingPart(NamedTuple):
    """The keywords that cut it out."""

    inputs: list[str]
    outputs: list[str]
    time: dict[str, int]
    size: tuple[float, int]  # Its bytes of weights, and its nodes.

    def advice(self, whole: Graph) -> str:
        keywords = (
            f"{k}={json.dumps(v, ensure_ascii=False)}"
            for k, v in zip(self._fields[:3], self, strict=False)
            if v
        )
        weights = _size(whole.members)[0]
        share = f", with {self.size[0] / weights:.0%} of the weights" if weights else ""
        return f"The largest part that streams{share}: {', '.join(keywords)}."


def largest_part(
    blocked: Blocked, names: Collection[str], attempt: Callable[[StreamingPart], object]
) -> StreamingPart | None:
    """`names` are those that a cut can use. `attempt` raises unless a part streams."""
    found: StreamingPart | None = None
    for parts in (_backs(blocked, names), _fronts(blocked, names)):
        for _, part in zip(range(_ATTEMPTS), parts, strict=False):
            if not part.size[1] or (found and part.size <= found.size):
                break
            try:
                attempt(part)
            except (Blocked, LoopwiseError):
                continue
            found = part
            break
    return found


def _size(nodes: Iterable[Node]) -> tuple[float, int]:
    nodes = list(nodes)
    weights = {value for node in nodes for value in node.inputs if value and value.weights}
    return sum(size for size in map(nbytes, weights) if math.isfinite(size)), len(nodes)


def _reach(starts: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set(starts), list(starts)
    while pending:
        fresh = set(step(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def _open_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.shape or ()) if not isinstance(size, int)]


def _outputs(blocked: Blocked) -> dict[str, Value]:
    graph = blocked.model.graph
    pairs = zip(graph.ports, graph.outputs, strict=True)
    return {port.name: value for port, value in pairs if port.name not in blocked.outputs}


def _between(graph: Graph, starts: Collection[Value], ends: Iterable[Value]) -> set[Node]:
    """The nodes whose results `ends` need, if `starts` are given."""

    def producers(values: Iterable[Value | None]) -> list[Node]:
        needed = (x for x in values if x and x not in starts and x.known is None)
        return [x.producer for x in needed if x.producer]

    return _reach(producers(ends), lambda node: producers(node.inputs))


def _fronts(blocked: Blocked, names: Collection[str]) -> Iterator[StreamingPart]:
    """Parts that end before every blocker, from the largest down."""
    model, outputs = blocked.model, _outputs(blocked)
    late = _reach(list(blocked.nodes), Node.successors) - {model.graph.sink}
    ends = [value for node in model.graph.nodes() if node in late for value in node.inputs]
    while True:
        whole = {name: value for name, value in outputs.items() if value.producer not in late}
        own = (x for x in ends if x and x.producer and x.producer not in late and _open_axes(x))
        cut = [x for x in dict.fromkeys(own) if x not in whole.values() and _is_signal(x)]
        unfit = [x for x in cut if x.name not in names or len(_open_axes(x)) > 1]
        if not unfit and len(cut) <= _WIDEST_CUT:
            size = _size(_between(model.graph, (), [*whole.values(), *cut]))
            yield StreamingPart([], [*whole, *(x.name for x in cut)], {}, size)
        if not cut:
            return
        last = max((x.producer for x in unfit or cut if x.producer), key=lambda node: node.rank)
        late.add(last)
        ends += last.inputs


def _is_signal(value: Value) -> bool:
    return value.dtype is not None and value.dtype.kind == "f"


def _backs(blocked: Blocked, names: Collection[str]) -> Iterator[StreamingPart]:
    """Parts that start behind every blocker, from the largest down."""
    model, outputs = blocked.model, _outputs(blocked)
    graph, late = model.graph, _reach(list(blocked.nodes), Node.successors)
    early = _reach(list(blocked.nodes), Node.predecessors) & late
    kept = [] if len(outputs) == len(graph.ports) else [*outputs]
    while early:
        given = {value for node in early for value in node.outputs}
        inside = sorted(_between(graph, given, outputs.values()), key=lambda node: node.rank)
        read = dict.fromkeys(x for node in inside for x in node.inputs if x and x.known is None)
        cut = [x for x in read if x in given]
        timed = [x for x in read if (x in given or x in graph.inputs) and _open_axes(x)]
        if not timed:
            return
        unfit = [x for x in cut if x.name not in names or x.shape is None or len(_open_axes(x)) > 1]
        lengths = {_length(x) for x in timed if model.time.is_sized(x)}
        if not unfit and len(lengths) < 2 and len(cut) <= _WIDEST_CUT:
            time = {x.name: _open_axes(x)[0] for x in timed}
            yield StreamingPart([x.name for x in cut], kept, time, _size(inside))
        first = next(node for node in inside if not set(unfit or timed).isdisjoint(node.inputs))
        early |= _reach([first], Node.predecessors) & (late | {first})


def _length(value: Value) -> Dim:
    return dims.product(size for size in value.shape or () if not isinstance(size, int))
