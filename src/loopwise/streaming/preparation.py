"""Brings a model into the form in which time can be followed through it."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

from loopwise.errors import ModelError
from loopwise.frontends.onnx.upgrades_to_13 import TO_OPSET_13
from loopwise.graph import Graph, Symbol, Value
from loopwise.ops import definition
from loopwise.ops.operands import shape_of
from loopwise.recurrence import convert_to_scans, standardize_loops
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.rewrite.expansion import expand_functions
from loopwise.rewrite.folding import fold_constants
from loopwise.rewrite.opsets import raise_opset
from loopwise.rewrite.phases import restore_phases
from loopwise.rewrite.specialize import fix_constants
from loopwise.rewrite.vendor import expand_vendor_operators
from loopwise.streaming.counting import respell_counts
from loopwise.streaming.errors import StreamError
from loopwise.streaming.fed_lengths import tie_fed_length
from loopwise.streaming.lengths import TimeAxis
from loopwise.streaming.rounding import round_lengths_in_integers

_FOLDING_GROWTH = 1 << 16
_LONG = 1 << 15
_COMMON_STRIDES = 960
_OFFSETS = 16
_MOST_ROUNDS = 16


def in_recent_opset(graph: Graph) -> Graph:
    """`graph` itself, in an opset that streams can be written in."""
    expand_vendor_operators(graph)
    raise_opset(graph, TO_OPSET_13.opset)
    return graph


def freeze_structure(graph: Graph) -> None:
    """Inputs with a default keep it for good, if shapes may depend on them."""

    def decides_shape(value: Value) -> bool:
        ops = ((definition(node), slot) for node, slot in value.uses)
        is_static = any(op and slot in op.static_operands for op, slot in ops)
        return is_static or (value.dtype is not None and value.dtype.kind in "biu")

    fix_constants(graph, {v.name: w.array for v, w in graph.defaults.items() if decides_shape(v)})


def settle(graph: Graph, time: TimeAxis | None = None) -> None:
    """Infer every shape, and leave only operators that have a definition or are opaque."""
    standardize_loops(graph, for_file=True)
    expand_functions(graph)
    restore_phases(graph)
    fold = partial(fold_constants, graph, _FOLDING_GROWTH, for_file=True)
    fold()
    if round_lengths_in_integers(graph):
        fold()
    # Each round may reveal shapes, or decide an If, behind which the next finds more.
    for _ in range(_MOST_ROUNDS if time and graph.context.as_of != 1 else 0):
        assert time is not None
        if not (
            respell_counts(graph, time)
            or round_lengths_in_integers(graph)
            or tie_fed_length(graph, time)
        ):
            break
        remove_dead_code(graph)
        fold()
    convert_to_scans(graph)
    remove_dead_code(graph)


def over_all_time(
    graph: Graph,
    axes: Mapping[str, int],
    chunk: int,
    extends_tables: bool = False,
    like: TimeAxis | None = None,
) -> tuple[Graph, TimeAxis]:
    """A copy in which every size is a function of one symbol, the length of the input.

    `like` gives the one example to try, and a batch that sizes may follow too.
    """
    timed = [shape_of(value)[axes[value.name]] for value in graph.inputs if value.name in axes]
    name = next((dim.name for dim in timed if isinstance(dim, Symbol) and dim.name != "?"), "time")
    declared = [dim for dim in timed if isinstance(dim, int) and dim > 0]
    errors = []
    for example in [like.example] if like else (*_examples(chunk), *declared[:1]):
        copy = graph.clone()
        time = TimeAxis(Symbol(name), example, extends_tables, like.batch if like else None)
        copy.context.assumptions = time.assumptions
        for value in copy.inputs:
            if value.name in axes:
                shape, axis = shape_of(value), axes[value.name]
                value.shape = (*shape[:axis], time.symbol, *shape[axis + 1 :])
        try:
            settle(copy, time)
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
