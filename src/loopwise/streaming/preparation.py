"""Brings a model into the form in which time can be followed through it."""

import math
from collections.abc import Iterator, Mapping

from loopwise.errors import ModelError
from loopwise.frontends.onnx.functions import function_body
from loopwise.frontends.onnx.metadata import drop_functions
from loopwise.frontends.onnx.upgrades_to_13 import TO_OPSET_13
from loopwise.graph import Editor, Graph, Symbol, Value
from loopwise.ops import definition
from loopwise.ops.operands import shape_of, unknown_shape
from loopwise.recurrence import convert_to_scans, resolve_delays
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.rewrite.expansion import expand_functions
from loopwise.rewrite.folding import fold_constants, infer, inline_node
from loopwise.rewrite.phases import restore_phases
from loopwise.rewrite.specialize import fix_constants
from loopwise.streaming.errors import StreamError
from loopwise.streaming.lengths import TimeAxis
from loopwise.streaming.rounding import round_lengths_in_integers

_FOLDING_GROWTH = 1 << 16
_LONG = 1 << 15
_COMMON_STRIDES = 960
_OFFSETS = 16


def in_recent_opset(graph: Graph) -> Graph:
    """`graph` itself, in an opset that streams can be written in."""
    if "" not in graph.context.opsets:
        graph.context.opsets = {**graph.context.opsets, "": 18}
    if graph.context.opset < TO_OPSET_13.opset:
        _inline_own_functions(graph)
        drop_functions(graph)
        _infer_for_any_size(graph)
        TO_OPSET_13.apply(graph)
    return graph


def _inline_own_functions(graph: Graph) -> None:
    """Their bodies are in the old opset too."""
    editor, pending = Editor(graph), graph.nodes()
    while pending:
        node = pending.pop()
        body = None if node.schema else function_body(node)
        if body is None:
            for subgraph in node.subgraphs:
                _inline_own_functions(subgraph)
            continue
        arguments = [value for value in node.operands if value]
        if len(arguments) != len(body.inputs) or len(node.outputs) > len(body.outputs):
            raise ModelError(f"{node} has more inputs or outputs than the function that it calls.")
        pending += inline_node(editor, node, body, arguments)


def _infer_for_any_size(graph: Graph) -> None:
    """Types and ranks. Any axis may turn out to be time, so no declared size is used."""
    declared = [value.shape for value in graph.inputs]
    for value in graph.inputs:
        value.shape = value.shape and unknown_shape(len(value.shape))
    for node in graph.nodes():
        infer(node, for_file=True)
    graph.context.sizes.clear()
    for value, shape in zip(graph.inputs, declared, strict=True):
        value.shape = shape


def freeze_structure(graph: Graph) -> None:
    """Inputs with a default keep it for good, if shapes may depend on them."""

    def decides_shape(value: Value) -> bool:
        ops = ((definition(node), slot) for node, slot in value.uses)
        is_static = any(op and slot in op.static_operands for op, slot in ops)
        return is_static or (value.dtype is not None and value.dtype.kind in "biu")

    fix_constants(graph, {v.name: w.array for v, w in graph.defaults.items() if decides_shape(v)})


def settle(graph: Graph) -> None:
    """Infer every shape, and leave only operators that have a definition or are opaque."""
    resolve_delays(graph)
    expand_functions(graph)
    restore_phases(graph)
    fold_constants(graph, _FOLDING_GROWTH, for_file=True)
    if round_lengths_in_integers(graph):
        fold_constants(graph, _FOLDING_GROWTH, for_file=True)
    convert_to_scans(graph)
    remove_dead_code(graph)


def over_all_time(graph: Graph, axes: Mapping[str, int], chunk: int) -> tuple[Graph, TimeAxis]:
    """A copy in which every size is a function of one symbol, the length of the input."""
    timed = [shape_of(value)[axes[value.name]] for value in graph.inputs if value.name in axes]
    name = next((dim.name for dim in timed if isinstance(dim, Symbol) and dim.name != "?"), "time")
    declared = [dim for dim in timed if isinstance(dim, int) and dim > 0]
    errors = []
    for example in (*_examples(chunk), *declared[:1]):
        copy, time = graph.clone(), TimeAxis(Symbol(name), example)
        copy.context.assumptions = time.assumptions
        for value in copy.inputs:
            if value.name in axes:
                shape, axis = shape_of(value), axes[value.name]
                value.shape = (*shape[:axis], time.symbol, *shape[axis + 1 :])
        try:
            settle(copy)
        except ModelError as error:
            errors.append(error)
        else:
            return copy, time
    raise StreamError(
        f'Cannot stream the model along "{name}": it does not take a long input.\n  {errors[0]}'
    ) from errors[0]


def _examples(chunk: int) -> Iterator[int]:
    """Lengths at which to settle what inference cannot prove. The model must accept one."""
    step = math.lcm(chunk, _COMMON_STRIDES) if chunk <= _COMMON_STRIDES else chunk
    long = step << max(_LONG // step, 1).bit_length()
    yield long
    # A table of positions allows only short inputs; unpadded strides, only some remainders.
    yield from (length for length in (3840, 960, 480, 192, 96, 48, 16) if length < long)
    yield from (long * 49, long * 11, long * 27, long * 25)
    yield from range(long + 1, long + _OFFSETS)
