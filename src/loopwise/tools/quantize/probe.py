"""One compiled model that stands for every choice of formats, since its weights are fed to it."""

from collections.abc import Mapping, Sequence

import numpy as np

from loopwise.graph import Graph, Node, Value
from loopwise.graph.types import BOOL, FLOAT32
from loopwise.ops.emitter import Emitter
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.runtime.feeds import Feeds
from loopwise.tools.quantize.formats import Encoded
from loopwise.tools.quantize.layers import WeightLayer, layers_of
from loopwise.tools.quantize.spelling import Plan, round_rows, rows_of
from loopwise.tools.quantize.usage import WayOfUse


class Probe:
    """`products` are the layers whose inputs may be rounded too, each with its encoding.

    The state inside a recurrent operator is out of its reach, and stays unrounded.
    """

    def __init__(
        self,
        source: Graph,
        layers: Sequence[WeightLayer],
        products: Plan,
        samples: Sequence[Feeds],
        usage: WayOfUse,
    ) -> None:
        self._samples = samples
        self._products = {
            layer: each for layer, each in products.items() if not layer.is_recurrence
        }
        self._names = {layer: f"loopwise.weights.{at}" for at, layer in enumerate(layers)}
        self._unchanged: Feeds = {name: layer.weights.array for layer, name in self._names.items()}
        self._unchanged |= {self._switch(layer): np.zeros(1, BOOL) for layer in self._products}
        graph = source.clone()
        fed = {name: Value(name, x.dtype, x.shape) for name, x in self._unchanged.items()}
        graph.inputs += fed.values()
        self._connect(graph, fed)
        remove_dead_code(graph)
        self._run = usage.runner(graph, [sample | self._unchanged for sample in samples])

    def outputs(self, plan: Plan) -> list[Feeds]:
        feeds = dict(self._unchanged)
        for layer, encoded in plan.items():
            weights = layer.oriented(encoded.decoded()).reshape(layer.weights.shape)
            feeds[self._names[layer]] = np.ascontiguousarray(weights)
            if encoded.format.is_product and layer in self._products:
                feeds[self._switch(layer)] = np.ones(1, BOOL)
        return [self._run(sample | feeds) for sample in self._samples]

    def _switch(self, layer: WeightLayer) -> str:
        return f"{self._names[layer]}.rounds"

    def _connect(self, graph: Graph, fed: Mapping[str, Value]) -> None:
        emit = Emitter(graph)
        for node in graph.nodes():
            own = [layer for layer in layers_of(node) if layer in self._names]
            for layer in own:
                emit.editor.set_input(node, layer.slot, fed[self._names[layer]])
            for layer in filter(self._products.__contains__, own):
                _round_input(emit, node, layer, self._products[layer], fed[self._switch(layer)])
            if node.subgraphs:
                captured = emit.editor.add_captures(node, list(fed.values()))
                for body, inner in zip(node.subgraphs, captured, strict=True):
                    self._connect(body, dict(zip(fed, inner, strict=True)))


def _round_input(
    emit: Emitter, node: Node, layer: WeightLayer, encoded: Encoded, switch: Value
) -> None:
    """While `switch` is on, `node` sees its input as an integer product would."""
    gains = encoded.gains_of(0)
    rows, axis = rows_of(emit, node, layer, node.input(0), gains)
    codes, step, low = round_rows(emit, rows, axis)
    seen = emit(
        "Where", switch, emit("Add", emit("Mul", emit.cast(codes, FLOAT32), step), low), rows
    )
    if layer.op_type != "Conv":
        emit.editor.set_input(node, 0, emit("Mul", seen, 1 / gains))
        return
    filters, _, *kernel = layer.weights.shape
    shape = (-1, *[1] * len(kernel))
    operands = (
        emit("Mul", seen, 1 / gains.reshape(shape)),
        emit.reshape(node.input(1), (filters, *shape)),
    )
    emit.editor.replace_node(node, [emit("Conv", *operands, *filter(None, node.inputs[2:]))])
