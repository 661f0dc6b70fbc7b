"""Finds the weights that can be quantized. Each is seen as matrices: [groups, outputs, inputs]."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from loopwise.graph import Array, Graph, Node, Weights
from loopwise.graph.types import FLOAT32
from loopwise.kernel.builder import Builder, Methods, constant
from loopwise.kernel.small_weights import FEWEST_KEPT
from loopwise.ops.fourier_bases import find_basis
from loopwise.ops.operands import fixed, shape_of
from loopwise.rewrite.dead_code import is_preserved
from loopwise.targets.native import native_target
from loopwise.tools.quantize.recurrences import CELLS, can_spell

_WEIGHT_SLOTS = {
    "MatMul": (0, 1),
    "Gemm": (0, 1),
    "Conv": (1,),
    "ConvTranspose": (1,),
    "Gather": (0,),
    **dict.fromkeys(CELLS, (1, 2)),
}


@dataclass(frozen=True, slots=True)
class WeightLayer:
    """One tensor of weights. All the nodes that use it in the same way share a layer."""

    name: str = field(compare=False)
    tensor_name: str = field(compare=False)
    weights: Weights
    op_type: str
    slot: int
    groups: int
    is_transposed: bool  # The tensor holds [groups, inputs, outputs].
    has_product: bool  # Whether it can be written as an integer product.

    @property
    def size(self) -> int:
        return math.prod(self.weights.shape)

    @property
    def taps(self) -> int:
        """How many inputs of a row come from each channel."""
        return math.prod(self.weights.shape[2:]) if self.op_type == "Conv" else 1

    @property
    def is_recurrence(self) -> bool:
        """Whether it multiplies the hidden state of an RNN, GRU or LSTM."""
        return self.op_type in CELLS and self.slot == 2

    @property
    def matrices(self) -> Array:
        shape = self.weights.shape
        rows = shape[1] if self.op_type in CELLS else shape[0] // self.groups
        return self.oriented(self.weights.array.reshape(self.groups, rows, -1))

    def oriented(self, matrices: Array) -> Array:
        """From the order of the tensor to [groups, outputs, inputs], and back."""
        return matrices.swapaxes(1, 2) if self.is_transposed else matrices


def layers_of(node: Node) -> Iterator[WeightLayer]:
    if not node.schema or is_preserved(node):
        return
    for slot in _WEIGHT_SLOTS.get(node.op_type, ()):
        value = node.input(slot)
        weights, data = value.weights, node.input(int(not slot))
        if weights is None or weights.dtype != FLOAT32 or data.weights is not None:
            continue
        is_large = math.prod(weights.shape) >= FEWEST_KEPT
        if is_large and value.name not in node.context.preserve and (form := _form(node, slot)):
            name = node.name or next((y.name for y in node.outputs if y.name), value.name)
            suffix = f" ({'WR'[slot - 1]})" if node.op_type in CELLS else ""
            yield WeightLayer(name + suffix, value.name or name, weights, node.op_type, slot, *form)


def _form(node: Node, slot: int) -> tuple[int, bool, bool] | None:
    """The groups, whether the tensor is transposed, and whether it has an integer product."""
    shape, groups = shape_of(node.input(slot)), node.get("group", 1)
    if node.op_type in CELLS:
        return fixed(shape[0]), False, can_spell(node)
    if node.op_type in ("Conv", "ConvTranspose"):
        return groups, node.op_type != "Conv", node.op_type == "Conv" and groups == 1
    if len(shape) != 2:
        return None
    if node.op_type == "Gather":
        return (1, False, False) if node.get("axis") % 2 == 0 else None
    if slot == 0:
        return 1, bool(node.get("transA")), False
    return 1, not node.get("transB"), not node.get("transA")


def nodes_within(graph: Graph) -> Iterator[Node]:
    """In the order in which they run, those of subgraphs included."""
    for node in graph.nodes():
        yield node
        for body in node.subgraphs:
            yield from nodes_within(body)


def find_layers(graph: Graph) -> list[WeightLayer]:
    found = dict.fromkeys(layer for node in nodes_within(graph) for layer in layers_of(node))
    return [layer for layer in found if _may_round(layer)]


def _may_round(layer: WeightLayer) -> bool:
    """A Fourier basis runs as an FFT, which is faster than any product and needs exact weights."""
    matrices = layer.matrices
    if not np.isfinite(matrices).all():
        return False
    build, first = Builder(Methods(native_target(), True, {})), matrices[0]
    return not any(find_basis(build, constant(each)) for each in (first, first.T))
