"""If, Loop, Scan and SequenceMap, driven from Python. The caller says how a body runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from loopwise.frontends.onnx.interpreted.base import Attributes, require
from loopwise.frontends.onnx.interpreted.containers import TensorList
from loopwise.frontends.onnx.tensors import dtype_of
from loopwise.graph import Array


class Body(NamedTuple):
    graph: onnx.GraphProto
    run: Callable[..., list[Any]]  # From its inputs to its outputs, both in order.


Bodies: TypeAlias = Mapping[str, Body]  # By the names of their attributes.


def _if(_: Attributes, bodies: Bodies, condition: Array) -> Sequence[Any]:
    return bodies["then_branch" if condition.item() else "else_branch"].run()


def _loop(_: Attributes, bodies: Bodies, *operands: Any) -> Sequence[Any]:
    graph, run = bodies["body"]
    (limit, condition), states = (*operands, None, None)[:2], operands[2:]
    # A body may take its counter and its condition as vectors of one element.
    counter, flag = ((1,) * bool(info.type.tensor_type.shape.dim) for info in graph.input[:2])
    carried, frames = len(states), list[list[Array]]()
    for step in count() if limit is None else range(limit.item()):
        if condition is not None and not condition.item():
            break
        condition, *results = run(np.full(counter, step, np.int64), np.ones(flag, bool), *states)
        states = tuple(results[:carried])
        frames.append(results[carried:])
    return [*states, *_stacks(frames, graph.output[1 + carried :])]


def _scan(attributes: Attributes, bodies: Bodies, *operands: Any) -> Sequence[Any]:
    graph, run = bodies["body"]
    require(len(operands) == len(graph.input), "it has the form of opset 8; export a newer one")
    carried = len(operands) - attributes["num_scan_inputs"]

    def tracks(side: str, items: Sequence[Array]) -> Iterable[tuple[Array, int, int]]:
        axes, flags = (
            attributes.one_of(f"scan_{side}_{name}").tolist() or [0] * len(items)
            for name in ("axes", "directions")
        )
        return zip(items, axes, [-1 if flag else 1 for flag in flags], strict=True)

    states, frames = operands[:carried], []
    reads = [np.moveaxis(x, axis, 0)[::way] for x, axis, way in tracks("input", operands[carried:])]
    require(len(set(map(len, reads))) == 1, "its sequences differ in length")
    for step in range(len(reads[0])):
        results = run(*states, *(x[step, ...] for x in reads))
        states = tuple(results[:carried])
        frames.append(results[carried:])
    writes = tracks("output", _stacks(frames, graph.output[carried:]))
    return [*states, *(np.moveaxis(x[::way], 0, axis) for x, axis, way in writes)]


def _sequence_map(_: Attributes, bodies: Bodies, *operands: Any) -> Sequence[Any]:
    (graph, run), length = bodies["body"], len(operands[0].items)
    columns = [list(x.items) if isinstance(x, TensorList) else [x] * length for x in operands]
    require(all(len(each) == length for each in columns), "its sequences differ in length")
    rows = [run(*items) for items in zip(*columns, strict=True)]
    return [TensorList(row[slot] for row in rows) for slot in range(len(graph.output))]


def _stacks(frames: list[list[Array]], infos: Sequence[onnx.ValueInfoProto]) -> list[Array]:
    """The scan outputs. After no steps they are as declared, open sizes 0, as in ONNX Runtime."""
    if frames:
        return [np.stack(column) for column in zip(*frames, strict=True)]
    kinds = [info.type.tensor_type for info in infos]
    shapes = [[max(dim.dim_value, 0) for dim in kind.shape.dim] for kind in kinds]
    return [np.zeros((0, *s), dtype_of(k.elem_type)) for s, k in zip(shapes, kinds, strict=True)]


DRIVERS: dict[str, Callable[..., Sequence[Any]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
