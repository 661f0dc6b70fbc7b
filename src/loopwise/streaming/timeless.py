"""Takes what depends only on inputs without time out of the chunks.

y = MatMul(x, MatMul(speaker, w))    =>    when speaker changes:  k = MatMul(speaker, w)
                                           in each chunk:         y = MatMul(x, k)
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from loopwise.graph import Dim, Editor, Graph, Node, Port, Symbol, Value, dims
from loopwise.ops import definition
from loopwise.ops.emitter import elements
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.streaming.emitter import ChunkEmitter


class Prelude(NamedTuple):
    graph: Graph  # Its inputs are the stream's feeds.
    readers: list[Value]  # For each output: the capture that stands for it in a chunk graph.


def split_prelude(graphs: Sequence[Graph], count: int, timeless: Collection[str]) -> Prelude:
    """The first `count` inputs of `graphs` are the feeds. They then capture what is derived."""
    emit = ChunkEmitter(Graph(replace(graphs[0].context, sizes=set())))
    emit.graph.inputs = [value.copy() for value in graphs[0].inputs[:count]]
    readers = []
    for graph in graphs:
        feeds = zip(graph.inputs, emit.graph.inputs, strict=False)
        own = {x: copy for x, copy in feeds if x.name in timeless and x.known is None}
        emit.copies |= own
        sizes = dims.all_symbols(size for value in own for size in value.shape or ())
        is_worked = dict.fromkeys(own, False)  # Whether it is more than a view of feeds.
        for node in graph.nodes():
            if (works := _works_ahead(node, is_worked, sizes)) is not None:
                for value in (x for x in node.inputs if x and x.known is not None):
                    emit.copies.setdefault(value, value.copy())
                results = emit.like(node, emit.operands_of(node))
                emit.copies.update(zip(node.outputs, results, strict=True))
                is_worked |= dict.fromkeys(node.outputs, works)
        for value in filter(is_worked.get, is_worked):
            if any(not node.outputs or node.outputs[0] not in is_worked for node in value.readers):
                readers.append(capture := Value(value.name, value.dtype, value.shape))
                graph.captures.append(capture)
                emit.graph.add_output(emit.copies[value], Port(value.name))
                Editor(graph).replace(value, capture)
        remove_dead_code(graph)
    return Prelude(emit.graph, readers)


def _works_ahead(node: Node, is_worked: dict[Value, bool], sizes: frozenset[Symbol]) -> bool | None:
    """None if `node` must stay in the chunks. Otherwise whether its results take any arithmetic."""

    def is_told(numbers: Iterable[Dim] | None) -> bool:
        return numbers is not None and dims.all_symbols(numbers) <= sizes

    op, given = definition(node), (x for x in node.inputs if x and not x.weights)
    varying = [x for x in given if x.known is None or not is_told(x.known.flat)]
    if not (op and op.pure and varying and all(x in is_worked for x in varying)):
        return None
    if any(not is_told(value.shape) or value.content is not None for value in node.outputs):
        return None
    if not op.moves_data:
        return True
    grows = sum(map(elements, node.outputs)) > sum(map(elements, filter(None, node.inputs)))
    return None if grows else any(map(is_worked.get, varying))
