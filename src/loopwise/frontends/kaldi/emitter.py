"""Writes the nodes of a translation."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from loopwise.frontends.onnx.schemas import find_schema
from loopwise.graph import Context, Graph, Node, Value
from loopwise.ops import infer_node
from loopwise.ops.operands import shape_of

# A matrix as blocks of columns. Each is [frames, n], or [1, n] if it is the same at all times.
Columns: TypeAlias = list[Value]
END = np.iinfo(np.int64).max


def width(blocks: Sequence[Value]) -> int:
    return sum(size for block in blocks if isinstance(size := shape_of(block)[1], int))


def is_timeless(block: Value) -> bool:
    return shape_of(block)[0] == 1


def by_timing(blocks: Columns) -> list[Columns]:
    """Runs of neighbours that can be joined without being repeated over time."""
    return [list(run) for _, run in groupby(blocks, is_timeless)]


class Emitter:
    def __init__(self) -> None:
        self.graph = Graph(Context({"": 18}, find_schema), "nnet3")
        self.scope = ""  # The Kaldi node at hand, after which nodes are named.

    def __call__(self, op_type: str, *operands: Value | ArrayLike, **attributes: Any) -> Value:
        inputs = [each if isinstance(each, Value) else self.constant(each) for each in operands]
        return self.add(Node(self.graph, op_type, inputs, [Value()], attributes))

    def add(self, node: Node) -> Value:
        node.name = f"{self.scope}/{node.op_type}_{len(self.graph.members)}"
        node.outputs[0].name = node.name
        infer_node(node)
        self.graph.append(node)
        return node.outputs[0]

    @staticmethod
    def constant(numbers: ArrayLike) -> Value:
        array = np.asarray(numbers)
        dtype = np.float32 if array.dtype.kind == "f" else np.int64
        return Value.constant(np.array(array, dtype, order="C"))

    def filled(self, number: float, dim: int) -> Value:
        return self.constant(np.full((1, dim), float(number)))

    def scaled(self, blocks: Columns, scale: float) -> Columns:
        return blocks if scale == 1 else [self("Mul", block, float(scale)) for block in blocks]

    def columns(self, blocks: Columns, start: int, count: int) -> Columns:
        chosen = []
        for block in blocks:
            size = width([block])
            low, high = max(start, 0), min(start + count, size)
            if low < high:
                is_whole = high - low == size
                chosen.append(block if is_whole else self("Slice", block, [low], [high], [1]))
            start -= size
        return chosen

    def split(self, blocks: Columns, size: int, count: int) -> list[Value]:
        return [self.join(self.columns(blocks, at * size, size)) for at in range(count)]

    def repeated(self, block: Value, frames: Value) -> Value:
        return self("Expand", block, self("Concat", frames, [width([block])], axis=0))

    def join(self, blocks: Columns) -> Value:
        timed = next((block for block in blocks if not is_timeless(block)), None)
        if timed and any(map(is_timeless, blocks)):
            frames = self("Shape", timed, end=1)
            blocks = [self.repeated(b, frames) if is_timeless(b) else b for b in blocks]
        return blocks[0] if len(blocks) == 1 else self("Concat", *blocks, axis=1)
