"""A `ChunkModel` as a pickle holds it: standard ONNX, numbers, and formulas of the length.

A later release may analyse the model otherwise. With this, it goes on without analysing it at all.
"""

from functools import reduce
from operator import add, floordiv, mul
from typing import Any, TypeAlias

from loopwise import pipeline
from loopwise.frontends.onnx.references import read_with_references, write_with_references
from loopwise.graph import Dim, Symbol, dims
from loopwise.kernel.protocol import Output
from loopwise.options import Options
from loopwise.streaming.chunks import ChunkModel, State
from loopwise.streaming.export import whole_graph
from loopwise.streaming.lengths import Lengths

Record: TypeAlias = dict[str, Any]

_LENGTH = "length"
_OPERATIONS: dict[str, Any] = {"+": add, "*": mul, "//": floordiv}
_OPERATIONS |= {"min": dims.minimum, "max": dims.maximum}


def record_of(model: ChunkModel, source: bytes) -> Record:
    """Weights that `source` holds as they are, are not stored again."""
    lengths = model.lengths
    return {
        "model": write_with_references(whole_graph(model), source),
        "chunk": model.chunk,
        "inputs": dict(model.inputs),
        "outputs": {
            name: (*y[:3], _written(y.length), y.backlog) for name, y in model.outputs.items()
        },
        "lead": model.lead,
        "states": len(model.states),
        "caches": {at: each.axis for at, each in enumerate(model.states) if each.growth},
        "capacity": lengths.capacity,
        "lengths": (list(map(_written, lengths.conditions)), lengths.example, lengths.period),
        "flushes_denormals": model.flushes_denormals,
    }


def model_of(record: Record, source: bytes) -> ChunkModel:
    """It has only the general path, which is right for every chunk."""
    graph, length = read_with_references(record["model"], source), Symbol(_LENGTH)
    graph = pipeline.prepare(graph, Options())

    def read(formula: Any) -> Dim:
        if not isinstance(formula, tuple):
            return length if formula == _LENGTH else int(formula)
        result: Dim = reduce(_OPERATIONS[formula[0]], map(read, formula[1:]))
        return result

    conditions, example, period = record["lengths"]
    outputs = {
        name: Output(y[0], y[1], y[2], read(y[3]), *y[4:]) for name, y in record["outputs"].items()
    }
    return ChunkModel(
        graph,
        graph,
        max(output.first + 1 for output in outputs.values()),
        record["chunk"],
        record["inputs"],
        outputs,
        [State.of(value) for value in graph.inputs[-record["states"] :]],
        Lengths(length, tuple(map(read, conditions)), example, period, record.get("capacity")),
        record["flushes_denormals"],
        lead=record.get("lead", 0),  # Version 2 has no lead, backlogs or capacity.
    )


def _written(dim: Dim) -> object:
    """A number, the word for the input's length, or an operation and its operands."""
    if not isinstance(dim, dims.Expr):
        return dim
    if isinstance(dim, Symbol):
        return _LENGTH
    if isinstance(dim, dims.Binary):
        return dim.kind, _written(dim.left), _written(dim.right)
    terms = (("*", factor, *map(_written, atoms)) for atoms, factor in dim.terms.items())
    return "+", dim.constant, *terms
