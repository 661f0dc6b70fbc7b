"""Finds sizes that are fed, but that the model accepts only if they are the input's own.

mask = Less(Range(ReduceMax(lengths)), lengths)    =>    mask = Less(Range(T), lengths)
"""

from loopwise.errors import ModelError
from loopwise.graph import Dim, Graph, Value, dims
from loopwise.ops import definition, infer_graph
from loopwise.ops.generators import OfShape
from loopwise.ops.operands import shape_of
from loopwise.streaming.counting import LengthEmitter
from loopwise.streaming.lengths import TimeAxis

_MOST_GUESSES = 8
_RELABELLING = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


def tie_fed_length(graph: Graph, time: TimeAxis) -> bool:
    """Replace the first such size. Returns whether there was one."""
    timed = set(filter(time.axes_of, graph.inputs))
    guesses: dict[Dim, None] = dict.fromkeys([time.symbol])
    nodes = graph.nodes()
    for node in nodes:
        if not timed.isdisjoint(node.inputs) and not isinstance(definition(node), OfShape):
            timed.update(node.outputs)
        for value in filter(time.is_sized, node.outputs):
            guesses |= dict.fromkeys(shape_of(value)[axis] for axis in time.axes_of(value))
    for node in nodes:
        if node.op_type == "Range" and node.schema and not time.is_sized(node.outputs[0]):
            limit = node.input(1)
            while limit.producer and limit.producer.op_type in _RELABELLING:
                limit = limit.producer.input(0)
            if (
                limit not in timed
                and limit.content is None
                and dims.static(limit.shape) is not None
            ):
                for size in list(guesses)[:_MOST_GUESSES]:
                    if _is_forced(graph, time, limit, size):
                        _replace(graph, time, limit, size)
                        return True
    return False


def _is_forced(graph: Graph, time: TimeAxis, limit: Value, size: Dim) -> bool:
    """A mask that is subsampled lets its length be a little off, which its frames do not show."""
    near = 1 if _is_data(limit) else time.at_example(size) // 2
    return [_runs(graph, time, limit, size + n) for n in (0, -near, near)] == [True, False, False]


def _is_data(limit: Value) -> bool:
    """Whether `limit` is used other than as a size."""
    pending = [limit]
    while pending:
        for node, slot in pending.pop().uses:
            op = definition(node)
            if op is None or not (
                slot in op.static_operands or op.moves_data or node.op_type == "Cast"
            ):
                return True
            pending += node.outputs * (slot not in op.static_operands)
    return False


def _runs(graph: Graph, time: TimeAxis, limit: Value, size: Dim) -> bool:
    twin, trial = graph.clone(), TimeAxis(time.symbol, time.example, batch=time.batch)
    twin.context.assumptions = trial.assumptions
    _replace(twin, trial, _values(twin)[_values(graph).index(limit)], size)
    try:
        infer_graph(twin)
    except ModelError:
        return False
    return True


def _values(graph: Graph) -> list[Value]:
    return [*graph.inputs, *(value for node in graph.nodes() for value in node.outputs)]


def _replace(graph: Graph, time: TimeAxis, limit: Value, size: Dim) -> None:
    emit = LengthEmitter(graph, time)
    own = emit("Expand", emit.size(size), emit.sizes(shape_of(limit)))
    emit.editor.replace(limit, emit.cast(own, limit.dtype))
