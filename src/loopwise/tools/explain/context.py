"""How far each output of a stream looks back and ahead."""

import math
from fractions import Fraction

from loopwise.graph import Graph, Node, Value
from loopwise.streaming import ChunkModel
from loopwise.streaming.emitter import static_sizes
from loopwise.tools.explain.records import OutputTiming, Streaming

_COUNTERS = 2  # The first states count chunks and frames, and remember no input.


def streaming_of(model: ChunkModel) -> Streaming:
    pairs = zip(model.steady.ports, model.steady.outputs, strict=True)
    values = {port.name: value for port, value in pairs}
    outputs = (_timing(model, name, values[name]) for name in model.outputs)
    return Streaming(model.chunk, dict(model.inputs), tuple(outputs))


def _timing(model: ChunkModel, name: str, output: Value) -> OutputTiming:
    y, reach = model.outputs[name], _reach(model.steady, output)
    ages = [(value.name, age) for value, age in reach.items() if not value.producer]
    carried = {
        f"stream.state.{at}"
        for at, state in enumerate(model.states)
        if at >= _COUNTERS and (state.axis is None or state.growth)
    }
    ahead = model.lookahead_of(y)
    chunks = max((age for source, age in ages if source in model.inputs), default=0)
    is_endless = any(source in carried for source, _ in ages)
    context = None if is_endless else max(math.ceil(chunks * model.chunk - ahead), 0)
    lookahead = math.ceil(ahead)
    return OutputTiming(name, y.axis, y.frames, context, lookahead, lookahead + model.chunk)


def _reach(graph: Graph, output: Value) -> dict[Value, Fraction]:
    """The age, in chunks, of the oldest part of each value that a chunk's first frame needs."""
    reach = {output: Fraction(0)}
    for node in reversed(graph.nodes()):
        if needed := [reach[value] for value in node.outputs if value in reach]:
            age = max(needed) + _age(node)
            if node.op_type == "History":
                frames = static_sizes(node.input(1))[node.get("axis")]
                age = Fraction(math.ceil(age * frames), frames)
            for value in filter(None, node.inputs):
                reach[value] = max(reach.get(value, age), age)
    return reach


def _age(node: Node) -> Fraction:
    """A history puts old frames in front of the new, and a slice of it may drop some again."""
    source: Node | None = node
    while source and source.op_type == "Slice":
        source = source.input(0).producer
    if source is None or source.op_type != "History":
        return Fraction(0)
    axis = source.get("axis")
    frames = static_sizes(source.input(1))[axis]
    if node is source:
        return Fraction(node.get("frames"), frames)
    starts, axes = (value.array if value else None for value in map(node.optional, (1, 3)))
    if starts is None or axes is None or axes.tolist() != [axis]:
        return Fraction(0)
    return Fraction(-max(int(starts[0]), 0), frames)
