"""Gives a graph one state of each type in place of many, so that a caller has few arrays to move.

    (a, b) -> (a2, b2)    =>    s -> Concat(a2, b2), where a = s[:n] and b = s[n:]

Scheduling turns the slices into offsets, and has each new state written straight to its place.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from loopwise.graph import DType, Graph, Port, Value
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.runtime.state import packed_names
from loopwise.streaming.emitter import ChunkEmitter, static_sizes


def pack_state(graph: Graph, pairs: Mapping[str, str], results: Collection[str]) -> None:
    """`pairs` says which output feeds each state input. Of the others, only `results` stay."""
    emit = ChunkEmitter(graph)
    inputs = {value.name: value for value in graph.inputs}
    by_type: dict[DType, list[Value]] = {}
    for state in map(inputs.pop, pairs):
        assert state.dtype is not None
        if 0 in static_sizes(state):
            emit.editor.replace(state, emit.constant(np.zeros(static_sizes(state), state.dtype)))
        else:
            by_type.setdefault(state.dtype, []).append(state)
    graph.inputs = list(inputs.values())
    for dtype, states in by_type.items():
        counts, start = [math.prod(static_sizes(state)) for state in states], 0
        graph.inputs.append(packed := Value(packed_names(dtype)[0], dtype, (sum(counts),)))
        for state, count in zip(states, counts, strict=True):
            part = emit.cut(packed, start, start + count)
            emit.editor.replace(state, emit.reshape(part, static_sizes(state)))
            start += count

    outputs = {port.name: value for port, value in zip(graph.ports, graph.outputs, strict=True)}
    graph.set_outputs((outputs[name], Port(name)) for name in results)
    for dtype, states in by_type.items():
        rows = (emit.reshape(outputs[pairs[s.name]], [math.prod(static_sizes(s))]) for s in states)
        graph.add_output(emit("Concat", *rows, axis=0), Port(packed_names(dtype)[1]))
    remove_dead_code(graph)
