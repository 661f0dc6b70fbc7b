"""Takes what depends only on inputs without time out of the chunks.

y = MatMul(x, MatMul(speaker, w))    =>    when speaker changes:  k = MatMul(speaker, w)
                                           in each chunk:         y = MatMul(x, k)
"""

from dataclasses import replace
from typing import NamedTuple

from loopwise.graph import Editor, Graph, Node, Port, Value, dims
from loopwise.ops import definition
from loopwise.ops.emitter import elements
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.streaming.chunks import ChunkModel
from loopwise.streaming.emitter import ChunkEmitter


class Prelude(NamedTuple):
    graph: Graph  # Its inputs are the stream's feeds.
    readers: list[Value]  # For each output: the capture that stands for it in a chunk graph.


def split_prelude(model: ChunkModel) -> Prelude:
    """The graphs of `model` then capture the results of the prelude."""
    count = len(model.general.inputs) - 1 - len(model.states)
    emit = ChunkEmitter(Graph(replace(model.general.context, sizes=set())))
    emit.graph.inputs = [value.copy() for value in model.general.inputs[:count]]
    readers = []
    for graph in model.graphs:
        feeds = zip(graph.inputs, emit.graph.inputs, strict=False)
        timeless = {value: copy for value, copy in feeds if value.name not in model.inputs}
        emit.copies |= timeless
        is_worked = dict.fromkeys(timeless, False)  # Whether it is more than a view of feeds.
        for node in graph.nodes():
            if (works := _works_ahead(node, is_worked)) is not None:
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


def _works_ahead(node: Node, is_worked: dict[Value, bool]) -> bool | None:
    """None if `node` must stay in the chunks. Otherwise whether its results take any arithmetic."""
    op, varying = definition(node), [x for x in node.inputs if x and not x.weights]
    if not (op and op.pure and varying and all(x in is_worked for x in varying)):
        return None
    if any(dims.static(value.shape) is None or value.content is not None for value in node.outputs):
        return None
    if not op.moves_data:
        return True
    grows = sum(map(elements, node.outputs)) > sum(map(elements, filter(None, node.inputs)))
    return None if grows else any(map(is_worked.get, varying))
