"""Runs the model on samples with the input of every layer as a further output."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from loopwise.graph import Graph, Node, Port, Value, dims
from loopwise.ops.emitter import Emitter
from loopwise.progress import report_progress
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.rewrite.folding import FILE_GROWTH, fold_constants
from loopwise.rewrite.specialize import fix_constants
from loopwise.runtime.feeds import Feeds
from loopwise.tools.quantize.layers import WeightLayer, layers_of
from loopwise.tools.quantize.moments import InputMoments, channels_last, moments_of, watched_value
from loopwise.tools.quantize.usage import WayOfUse


@dataclass(slots=True)
class Calibration:
    moments: dict[WeightLayer, InputMoments] = field(default_factory=dict)
    # In one call of the model: how often a layer's weights are read, and by how many rows in all.
    reads: dict[WeightLayer, float] = field(default_factory=dict)
    rows: dict[WeightLayer, float] = field(default_factory=dict)


class _Tap(NamedTuple):
    node: Node
    layer: WeightLayer
    value: Value  # The watched one, stacked by each loop that it has been led out of.
    loops: int = 0


def calibrate(
    graph: Graph, layers: Collection[WeightLayer], samples: Sequence[Feeds], usage: WayOfUse
) -> Calibration:
    graph, samples = _specialized(graph, samples, usage)
    taps = {f"loopwise.tap.{at}": tap for at, tap in enumerate(_taps(graph, layers))}
    for name, tap in taps.items():
        graph.add_output(tap.value, Port(name))
    found, run = Calibration(), usage.runner(graph, samples)
    calls = sum(map(usage.calls_in, samples))
    for number, sample in zip(count(1), samples):
        results = run(sample)
        for name, (node, layer, _, loops) in taps.items():
            report_progress(f"watching the layers on sample {number} of {len(samples)}")
            x = results.pop(name)
            if not x.size:
                continue
            stacked = loops + bool(usage.state)
            rows, moments = moments_of(node, layer, channels_last(node, layer, x, x.ndim - stacked))
            reads = rows if layer.is_recurrence else np.prod(x.shape[:stacked])
            found.rows[layer] = found.rows.get(layer, 0) + rows / calls
            found.reads[layer] = found.reads.get(layer, 0) + float(reads) / calls
            if moments and found.moments.setdefault(layer, moments) is not moments:
                found.moments[layer].add(moments)
    return found


def _specialized(
    source: Graph, samples: Sequence[Feeds], usage: WayOfUse
) -> tuple[Graph, Sequence[Feeds]]:
    """A copy with the sizes and settings that all samples share, which decide most branches."""
    graph, settings = source.clone(), {}
    for value in graph.inputs:
        feeds = [sample[value.name] for sample in samples if value.name in sample]
        if value.shape is None or len(feeds) < len(samples):
            continue
        shapes = [x.shape[x.ndim - len(value.shape) :] for x in feeds]
        own = zip(value.shape, zip(*shapes, strict=True), strict=True)
        value.shape = tuple(sizes[0] if len(set(sizes)) == 1 else dim for dim, sizes in own)
        if all(not x.ndim and x.dtype.kind in "biu" and x == feeds[0] for x in feeds):
            settings[value.name] = feeds[0]
    fix_constants(graph, settings)
    fold_constants(graph, FILE_GROWTH, for_file=True)
    remove_dead_code(graph)
    return graph, [{n: x for n, x in each.items() if n not in settings} for each in samples]


def _taps(graph: Graph, layers: Collection[WeightLayer]) -> Iterator[_Tap]:
    for node in graph.nodes():
        for layer in layers_of(node):
            if layer in layers and layer.op_type != "Gather":
                yield _Tap(node, layer, watched_value(node, layer))
        if node.op_type in ("If", "Loop", "Scan") and node.schema:
            yield from _led_out(node, layers)


def _led_out(node: Node, layers: Collection[WeightLayer]) -> list[_Tap]:
    """Gives `node` an output for each tap within it whose shape allows that."""
    outer: list[_Tap] = []
    for body in node.subgraphs:
        for tap in list(_taps(body, layers)) if body.fault is None else ():
            if not _can_leave(node, tap.value):
                continue
            for each in node.subgraphs:  # The branch that is not taken gives zeros.
                shown = tap.value if each is body else _zeros(tap.value)
                each.add_output(Emitter(each)("Identity", shown), Port(""))
            is_loop = node.op_type != "If"
            shape = tap.value.shape
            shape = (dims.Symbol(), *shape) if is_loop and shape is not None else shape
            value = Value("", tap.value.dtype, shape)
            outer.append(tap._replace(value=value, loops=tap.loops + is_loop))
    if outer:
        _add_outputs(node, [tap.value for tap in outer])
    return outer


def _can_leave(node: Node, value: Value) -> bool:
    """Only a Scan promises the same shapes at every step."""
    if node.op_type == "Scan" or dims.static(value.shape) is not None:
        return True
    given = {dim for outer in node.graph.inputs + node.graph.captures for dim in outer.shape or ()}
    is_invariant = (isinstance(dim, int) or dim in given for dim in value.shape or ())
    return node.op_type == "Loop" and value.shape is not None and all(is_invariant)


def _zeros(like: Value) -> Value:
    return Value.constant(np.zeros(dims.static(like.shape) or (), like.dtype))


def _add_outputs(node: Node, values: Sequence[Value]) -> None:
    attributes = dict(node.attributes)
    for name in attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
        attributes[name] = (*attributes[name], *[0] * len(values))
    graph, outputs = node.graph, [*node.outputs, *values]
    wider = Node(
        graph, node.op_type, node.inputs, outputs, attributes, node.name, "", node.captured
    )
    wider.rank = node.rank
    graph.unlink(node)
    graph.link(wider)
