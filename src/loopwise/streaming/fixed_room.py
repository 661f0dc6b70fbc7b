"""Gives the growing states of a step model a fixed size, as streaming ONNX and C need.

C               present = Concat(past, new)    =>    present, next = Append(cache, new, held)
streaming ONNX  past = Slice(cache, 0, held);  next = Pad(present)
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from loopwise.errors import LoopwiseError, ModelError, OptionError, quoted
from loopwise.graph import Dim, Editor, Graph, Port, Symbol, Value, dims
from loopwise.graph.context import Proofs
from loopwise.graph.types import INT64
from loopwise.kernel.views import replaced
from loopwise.ops.operands import shape_of
from loopwise.ops.streaming import with_stream_operators
from loopwise.rewrite.dead_code import remove_dead_code
from loopwise.streaming.emitter import ChunkEmitter
from loopwise.streaming.errors import StreamError
from loopwise.streaming.growth import state_starts
from loopwise.streaming.preparation import settle
from loopwise.streaming.request import Request, close_shape
from loopwise.streaming.steps import require_state_pairs, size_by_default

_STEPS = "stream.steps"
_ADVICE = (
    "Use `lw.stream`; or give the caches and any mask their full length in `shapes`, if the model "
    "writes at a position; or start from the offline model, with `time` and `capacity`."
)


class Growth(NamedTuple):
    """How the states of a model grow."""

    rates: dict[str, tuple[int, int]]  # By state: the axis, and the frames that a step adds.
    room: int  # The most steps that fit.


@contextmanager
def suggesting_capacity(
    step: Graph, pairs: Mapping[str, str], shapes: Mapping[str, dims.Shape]
) -> Iterator[None]:
    """Adds advice to an error, if that may come from a state which grows."""
    try:
        yield
    except (OptionError, ModelError) as error:
        ones = {name: tuple(n == 1 for n in shape) for name, shape in shapes.items()}
        try:
            starts = state_starts(step.clone(), pairs, ones, 1)
        except LoopwiseError:
            raise error from None
        for name in (name for name, start in starts.items() if start.growing):
            raise OptionError(
                f'{error}\n  The state "{name}" seems to grow with each step. Give the most frames '
                "that it may hold, as in capacity=2048."
            ) from None
        raise


def close_steps(step: Graph, pairs: Mapping[str, str], request: Request) -> Growth:
    """Leave no size of an input open, but for the lengths of the states that grow."""
    require_state_pairs(step, pairs)
    if request.capacity is not None:
        for feed in (x for x in step.inputs if x.name not in pairs and request.open_size):
            close_shape(feed, None, request.open_size)
        if (growth := _close_states(step, pairs, int(request.capacity))).rates:
            return growth
    shapes = {x.name: x.shape or () for x in step.inputs if x.name not in pairs}
    with suggesting_capacity(step, pairs, shapes):
        for value in step.inputs:
            size_by_default(step, value)
            close_shape(value, None, request.open_size)
    return Growth({}, 0)


def _close_states(step: Graph, pairs: Mapping[str, str], capacity: int) -> Growth:
    """Fix all sizes of the states but those that grow, which must do so at a steady rate."""
    feeds = {x.name: x.shape or () for x in step.inputs if x.name not in pairs}
    ones = {name: tuple(n == 1 for n in shape) for name, shape in feeds.items()}
    starts = state_starts(step.clone(), pairs, ones, capacity)
    axes = {name: start.growing for name, start in starts.items() if start.growing}
    sizes = {name: dims.static(shape) for name, shape in feeds.items()}
    if unsized := [name for name, shape in sizes.items() if shape is None]:
        if axes:
            raise OptionError(
                "The feeds of a streaming model have static shapes, but a size is open in "
                f"{quoted(unsized)}.\n  Fix it in `shapes`, for one token a step. A feed that "
                f"grows with the cache, such as a mask, cannot be fixed.\n  {_ADVICE}"
            )
        return Growth({}, 0)
    for state in (value for value in step.inputs if value.name in pairs):
        shape = starts[state.name].array({x: n or () for x, n in sizes.items()}).shape
        if any(shape[axis] for axis in axes.get(state.name, ())):
            raise _refusal(state.name, "it does not start empty")
        grows = axes.get(state.name, ())
        state.shape = tuple(Symbol() if at in grows else n for at, n in enumerate(shape))
    if not axes:
        return Growth({}, 0)
    settle(probe := step.clone())
    inputs = {value.name: value for value in probe.inputs}
    outputs = {port.name: value for port, value in zip(probe.ports, probe.outputs, strict=True)}
    rates = {}
    for name, (axis, *_) in axes.items():
        old, new = shape_of(inputs[name]), outputs[pairs[name]].shape or ()
        rate = new[axis] - old[axis] if len(new) == len(old) else None
        if not isinstance(rate, int) or rate < 1 or replaced(new, axis) != replaced(old, axis):
            raise _refusal(name, "a step does not always add the same number of frames to it")
        rates[name] = axis, rate
    if not (room := capacity // max(rate for _, rate in rates.values())):
        raise OptionError(f"One step adds more frames than the `capacity` of {capacity}.")
    _require_fixed_feeds(step, rates, room)
    return Growth(rates, room)


def _refusal(name: str, reason: str) -> StreamError:
    return StreamError(f'Cannot give the state "{name}" a fixed size: {reason}.\n  {_ADVICE}')


def _require_fixed_feeds(step: Graph, rates: Mapping[str, tuple[int, int]], room: int) -> None:
    """A mask that has been given a fixed size fits the cache at one step only."""
    for steps in (0, room - 1):
        _set_lengths(probe := step.clone(), rates, steps)
        try:
            settle(probe)
        except ModelError as error:
            reason = f"the feeds do not fit it after {steps} steps.\n  {str(error).rstrip('.')}"
            raise _refusal(next(iter(rates)), reason) from None


def _set_lengths(step: Graph, rates: Mapping[str, tuple[int, int]], steps: Dim) -> list[Value]:
    states = [value for value in step.inputs if value.name in rates]
    for state in states:
        axis, rate = rates[state.name]
        state.shape = replaced(shape_of(state), axis, steps * rate)
        step.defaults.pop(state, None)
    return states


def pad_states(step: Graph, pairs: Mapping[str, str], growth: Growth) -> dict[str, str]:
    """For streaming ONNX. Gives the pairs, with one more that counts the steps."""
    emit, count = ChunkEmitter(step), Value(_STEPS, INT64, (1,))
    step.inputs.append(count)
    # A call beyond the capacity must not fail, so that `stream.exact` can tell of it.
    steps = emit.smaller(count, growth.room - 1)
    for cache in _set_lengths(step, growth.rates, growth.room):
        (axis, rate), uses = growth.rates[cache.name], list(cache.uses)
        past = emit("Slice", cache, [0], emit.affine(steps, rate), [axis])
        for reader, slot in uses:
            emit.editor.set_input(reader, slot, past)
        at = [port.name for port in step.ports].index(pairs[cache.name])
        spare = emit.affine(steps, -rate, (growth.room - 1) * rate)
        before, after = (
            [0] * n for n in (len(shape_of(cache)) + axis, len(shape_of(cache)) - axis - 1)
        )
        full = emit("Pad", step.outputs[at], emit("Concat", before, spare, after, axis=0))
        emit.editor.set_input(step.sink, at, emit("Reshape", full, emit.sizes(shape_of(cache))))
    step.add_output(emit.affine(count, offset=1), Port(f"next {_STEPS}"))
    return {**pairs, _STEPS: step.ports[-1].name}


def count_in_steps(step: Graph, growth: Growth) -> Symbol:
    """Make the lengths of the states multiples of one symbol: the steps that have run."""
    steps = Symbol("chunks", growth.room)
    _set_lengths(step, growth.rates, steps)
    step.context.assumptions = Proofs([steps])
    return steps


def append_to_states(step: Graph, pairs: Mapping[str, str], growth: Growth, anchor: Value) -> None:
    """For native code, after `count_in_steps`. `anchor` is any int64 scalar among the inputs."""
    step.context.find_schema = with_stream_operators(step.context).find_schema
    emit, editor = ChunkEmitter(step), Editor(step)
    emit.symbols, emit.has_open_shapes = {Symbol(): anchor}, True
    for past in [value for value in step.inputs if value.name in growth.rates]:
        axis, rate = growth.rates[past.name]
        at = [port.name for port in step.ports].index(pairs[past.name])
        present, shape = step.outputs[at], shape_of(past)
        join = present.producer
        if (
            not join
            or join.op_type != "Concat"
            or join.inputs[:1] != [past]
            or past in join.inputs[1:]
        ):
            raise _refusal(past.name, "it does not grow by a plain Concat")
        if any(node is not join and node.op_type not in ("Shape", "Size") for node in past.readers):
            raise _refusal(past.name, "the model also reads it without its new frames")
        cache = Value(past.name, past.dtype, replaced(shape, axis, growth.room * rate))
        step.inputs[step.inputs.index(past)] = cache
        operands = (
            cache,
            emit.concat([x for x in join.inputs[1:] if x], axis),
            emit.scalar(shape[axis]),
        )
        form = {"axis": axis, "frames": shape[axis] + rate}
        window, whole = emit.add("Append", operands, form, 2)
        editor.set_input(step.sink, at, whole)
        editor.replace_node(join, [window])
        editor.replace(past, emit.zeros(shape, past.dtype))
    remove_dead_code(step)
