"""Writes a network as operators on sequences, at the times that its plan gives."""

from functools import partial, reduce
from typing import Any

import numpy as np

from loopwise.errors import ModelError, OptionError, UnsupportedError
from loopwise.frontends.kaldi.columns import (
    Columns,
    filled,
    is_timeless,
    join,
    repeated,
    scaled,
    width,
)
from loopwise.frontends.kaldi.context import Extent, TimePlan, Times, extent_of
from loopwise.frontends.kaldi.descriptors import Compound, Descriptor, Filler, Read
from loopwise.frontends.kaldi.network import Layer, parse_network
from loopwise.frontends.onnx.schemas import find_schema
from loopwise.graph import Context, Dim, Graph, Node, Port, Symbol, Value
from loopwise.graph.types import FLOAT32, INT64
from loopwise.ops import infer_node
from loopwise.ops.delay import make_delay
from loopwise.ops.emitter import END, Emitter

_LARGEST_SUBSAMPLING = 1024
_ALWAYS = Times(0, 0, 1)  # Stands in for the times of a timeless layer.


def read_kaldi(
    data: bytes, label: str, subsampling: int = 1, online_ivectors: bool = False
) -> Graph:
    """A graph whose loops are still cycles through Delay."""
    is_integer = isinstance(subsampling, int | np.integer) and not isinstance(subsampling, bool)
    if not is_integer or not 1 <= subsampling <= _LARGEST_SUBSAMPLING:
        raise OptionError(
            f"`subsampling` must be a whole number from 1 to {_LARGEST_SUBSAMPLING}, not "
            f"{subsampling!r}.\n  Chain models use 3; most others use 1."
        )
    try:
        with np.errstate(all="ignore"):  # Weights that are not finite pass through, as in Kaldi.
            layers = parse_network(data)
            if online_ivectors and "ivector" not in layers:
                raise OptionError(f"{label} takes no i-vector.\n  Leave out `online_ivectors`.")
            return _Translation(layers, int(subsampling), online_ivectors).graph()
    except (ModelError, UnsupportedError) as error:
        kind = ModelError if isinstance(error, ModelError) else UnsupportedError
        raise kind(f"Cannot read {label} as a Kaldi model: {error}") from error


class _LayerEmitter(Emitter):
    """Appends nodes that are named after their layer. Real constants are float32."""

    scope = ""  # The name of the layer at hand.

    def insert(self, node: Node) -> list[Value]:
        node.outputs[0].name = node.name = f"{self.scope}/{node.op_type}_{len(self.graph.members)}"
        infer_node(node)
        self.graph.append(node)
        return list(node.outputs)

    def literal(self, data: Any) -> Value:
        dtype = FLOAT32 if np.asarray(data).dtype.kind == "f" else INT64
        return self.constant(np.array(data, dtype, order="C"))


class _Translation:
    def __init__(self, layers: dict[str, Layer], subsampling: int, online_ivectors: bool) -> None:
        timed = ["input", "ivector"] if online_ivectors else ["input"]
        self.layers, self.subsampling = layers, subsampling
        self.plan = TimePlan(layers, subsampling, timed)
        self.emit = _LayerEmitter(Graph(Context({"": 18}, find_schema), "nnet3"))
        frames = Symbol("T")
        self.inputs: dict[str, Value] = {
            name: Value(name, FLOAT32, (frames,) * (name in timed) + (layers[name].dim,))
            for name in ("input", "ivector")
            if name in layers
        }
        self.results: dict[tuple[str, Times], Columns] = {}
        self.lengths: dict[Times, Dim] = {}
        self.loop: set[str] = set()
        self.forward: dict[tuple[str, Times], Value] = {}

    def graph(self) -> Graph:
        emit = self.emit
        emit.graph.inputs = list(self.inputs.values())
        for group in self.plan.groups:
            self.loop, emit.scope = set(group), group[0]
            for times in self.plan.times[group[0]] or [_ALWAYS]:
                for name in group:
                    emit.scope = name
                    self.results[name, times] = self._layer(name, times)
                self._close_loop()
        (times,) = self.plan.times["output"]
        output = self._sequence(self.results["output", times], times)
        emit.graph.add_output(emit("Identity", output), Port("output"))
        return emit.graph

    def _layer(self, name: str, times: Times) -> Columns:
        layer, emit = self.layers[name], self.emit
        if layer.component:
            return layer.component.compute(emit, self._evaluate(layer.source, times))
        x = self.inputs[name]
        if x.rank == 1:
            return [emit.unsqueeze(x, 0)]
        if times.first or times.last:
            x = emit("Pad", x, [-times.first, 0, times.last, 0], mode="edge")
        if self._is_cropped:
            x = self._sized(emit("Slice", x, [0], self._count(times), [0]), times)
        return [x]

    @property
    def _is_cropped(self) -> bool:
        """Frames that follow the last output's context are left on unless they could be seen."""
        return self.plan.end_matters and self.subsampling > 1

    def _count(self, times: Times) -> Value:
        """How many frames `times` holds, as a shape."""
        emit, step = self.emit, self.subsampling if self._is_cropped else times.stride
        steps = emit("Div", emit("Add", emit("Shape", self.inputs["input"], end=1), step - 1), step)
        extra = (times.last - times.first - step) // times.stride + 1
        return emit("Add", emit("Mul", steps, step // times.stride), extra)

    def _sized(self, x: Value, times: Times, dim: int = 0) -> Value:
        """States the length of `x`, which inference cannot do: it allows for an empty input."""
        if times not in self.lengths:
            count = self._count(times).known
            assert count is not None
            self.lengths[times] = count.item()
        x.shape = (self.lengths[times], dim or width([x]))
        return x

    def _sequence(self, blocks: Columns, times: Times) -> Value:
        joined = join(self.emit, blocks)
        if is_timeless(joined):
            return self._sized(repeated(self.emit, joined, self._count(times)), times)
        return joined

    def _evaluate(self, term: Descriptor, times: Times) -> Columns:
        emit = self.emit
        if isinstance(term, Filler):
            return [filled(term.value, term.dim)]
        if isinstance(term, Read):
            return scaled(emit, self._read(term, times), term.scale)
        operands = [self._evaluate(operand, times) for operand in term.operands]
        if term.kind == "Append":
            return [block for blocks in operands for block in blocks]
        if term.kind == "Sum":
            return [reduce(partial(emit, "Add"), (join(emit, x) for x in operands))]
        extent = extent_of(term.operands[0], self.plan.extents)
        before, after = times.outside(extent)
        if not (before or after) or self._is_zero_outside(term, operands[0], times):
            return operands[0]
        count = emit("Squeeze", self._count(times))
        places = emit.unsqueeze(emit("Range", 0, count, 1), 1)
        exists = emit("GreaterOrEqual", self._sized(places, times), before)
        if after:
            exists = emit("And", exists, emit("Less", places, emit("Sub", count, after)))
        other = join(emit, operands[1]) if term.kind == "Failover" else 0.0
        return [emit("Where", exists, join(emit, operands[0]), other)]

    def _is_zero_outside(self, term: Compound, blocks: Columns, times: Times) -> bool:
        """Whether padding and delays give the zeros of an IfDefined by themselves."""
        operand, extents = term.operands[0], self.plan.extents
        if term.kind != "IfDefined" or not isinstance(operand, Read):
            return False
        held = self._held(operand, times)
        return not any(map(is_timeless, blocks)) and not any(held.outside(extents[operand.node]))

    def _held(self, read: Read, times: Times) -> Times:
        """The one sequence of a layer that has the frames of `read`."""
        first, phases = times.first + read.offset, self.plan.times[read.node] or [_ALWAYS]
        return next(held for held in phases if (first - held.first) % held.stride == 0)

    def _read(self, read: Read, times: Times) -> Columns:
        """Frames that the layer does not have are zeros."""
        if read.node in self.loop and read.offset:
            return [self._delayed(read, times)]
        held, wanted = self._held(read, times), times.shifted(read.offset)
        padded = held.at_least(wanted.first, wanted.last)
        before, after = padded.outside(Extent(held.first, held.last))
        start, spare = padded.outside(Extent(wanted.first, wanted.last))

        def frames(x: Value) -> Value:
            if before or after:
                x = self.emit("Pad", x, [before, 0, after, 0])
            if padded != wanted:
                x = self.emit.cut(x, start, -spare or END, step=times.stride // held.stride)
            return x if held == wanted else self._sized(x, times)

        return [x if is_timeless(x) else frames(x) for x in self.results[read.node, held]]

    def _delayed(self, read: Read, times: Times) -> Value:
        emit, key = self.emit, (read.node, times)
        if key not in self.forward:
            self.forward[key] = self._sized(Value("", FLOAT32), times, self.layers[read.node].dim)
        steps, direction = abs(read.offset) // times.stride, "past" if read.offset < 0 else "future"
        return emit.insert(make_delay(emit.graph, self.forward[key], None, steps, direction, ""))[0]

    def _close_loop(self) -> None:
        graph = self.emit.graph
        for (name, times), reference in self.forward.items():
            value = self._sequence(self.results[name, times], times)
            graph.append(Node(graph, "Identity", [value], [reference], {}))
        self.forward.clear()
