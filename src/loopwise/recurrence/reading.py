"""Brings a Scan, or a Loop that only its limit can end, into the one form.

Loop(T) { f(Gather(x, i, axis=1)) }    =>    Scan(Transpose(x)) { f(frame) }
"""

import numpy as np

from loopwise.graph import Dim, Editor, Node, Port, Symbol, Value, dims
from loopwise.ops.base import Undetermined
from loopwise.ops.emitter import END, Emitter
from loopwise.ops.loops import LoopParts, ScanAxis, ScanParts
from loopwise.ops.operands import rank_of, shape_of
from loopwise.ops.slicing import Slice
from loopwise.recurrence.counters import assume_number, derived_steps, progression
from loopwise.recurrence.form import (
    Recurrence,
    add_capture,
    bypass_identities,
    count_to,
    drop_unused,
    extract_body,
    frame_of,
)
from loopwise.recurrence.invariants import hoist_invariants

_FEW_STEPS = 1024


def read_scan(emit: Emitter, node: Node) -> tuple[Recurrence, list[ScanAxis]] | None:
    """The form, and where the time of each of its results goes in the node's own."""
    body, initial, sequences, reads, writes = ScanParts.of(node)
    is_typed = all(_is_typed(value) for value in initial + sequences)
    pairs = zip(node.outputs[len(initial) :], writes, strict=True)
    if not is_typed or any(track.axis and value.shape is None for value, track in pairs):
        return None
    is_backward = all(track.is_backward for track in reads)
    ordered = []
    for sequence, track in zip(sequences, reads, strict=True):
        moved = emit.move_axis(sequence, track.axis % rank_of(sequence), 0)
        ordered.append(moved if track.is_backward == is_backward else emit.flip(moved))
    twin = body.clone(emit.context)
    loop = Recurrence(twin, initial, ordered, node.captures, ordered[0], node.name, is_backward)
    _tidy(loop)
    return loop, [ScanAxis(axis, flag != is_backward) for axis, flag in writes]


def read_counted(emit: Emitter, node: Node) -> tuple[Recurrence, list[ScanAxis]] | None:
    parts = LoopParts.of(node)
    limit = _limit(emit, node) if all(map(_is_typed, parts.initial)) else None
    if limit is None:
        return None
    counter, flag, *states = parts.body.inputs
    body, free = extract_body(
        emit.graph,
        parts.body.nodes(),
        [*states, counter, flag],
        parts.body.outputs[1:],
        dict(zip(parts.body.outputs, parts.body.ports, strict=True)),
    )
    outer = dict(zip(parts.body.captures, node.captures, strict=True))
    captures = [outer.get(value) or value.copy() for value in free]
    flag, counter = body.inputs.pop(), body.inputs[-1]
    truth = Value.constant(np.ones((1,) * rank_of(flag), bool))
    Editor(body).replace(flag, add_capture(body, captures, truth))
    clock = count_to(emit, limit)
    emit.measure([clock])
    counts = emit.unsqueeze(clock, *[1] * rank_of(counter))
    loop = Recurrence(body, parts.initial, [counts], captures, clock, node.name)
    loop.limit = limit
    for state, first in zip(loop.states, loop.initial, strict=True):
        state.shape = first.shape
    _tidy(loop)
    loop.infer()
    step = Symbol("step", loop.steps)
    counters = {counter: step, **_scan_what_counts(emit, loop, step)}
    for value, number in counters.items():
        assume_number(value, number)
    loop.infer()
    hoist_invariants(emit, body, loop.captures, loop.steps)
    count = len(loop.sequences)
    _scan_what_is_indexed(emit, loop, step)
    is_indexing = len(loop.sequences) > count
    for value in counters:
        value.known = None
    loop.infer()
    if any(not _same_shape(emit, old, new) for old, new in loop.updates.items()):
        return None
    _tidy(loop)
    if not loop.results and not is_indexing and dims.bounds(loop.steps)[1] > _FEW_STEPS:
        return None  # It needs no memory for its steps, and should not come to.
    return loop, [ScanAxis(0, False)] * len(loop.results)


def _limit(emit: Emitter, node: Node) -> Value | None:
    parts = LoopParts.of(node)
    if parts.is_counted:
        return parts.limit
    steps = derived_steps(node)
    if steps is None or not emit.can_spell([steps]):
        return None
    return emit.squeeze(emit.sizes([steps]), 0)


def _scan_what_counts(emit: Emitter, loop: Recurrence, step: Symbol) -> dict[Value, Dim]:
    """Give each state that only counts a sequence. Returns their frames, with their values."""
    frames: dict[Value, Dim] = {}
    for (state, update), initial in zip(loop.updates.items(), loop.initial, strict=True):
        if found := progression(state, update, initial):
            offsets = emit.cast(emit("Mul", loop.clock, found[1]), state.dtype)
            sequence = emit("Add", emit.unsqueeze(offsets, *range(1, rank_of(state) + 1)), initial)
            frames[_read_instead(loop, state, sequence)] = found[0] + found[1] * step
    return frames


def _read_instead(loop: Recurrence, value: Value, sequence: Value) -> Value:
    frame = frame_of(sequence, value.name)
    loop.body.inputs.append(frame)
    loop.sequences.append(sequence)
    Editor(loop.body).replace(value, frame)
    return frame


def _is_typed(value: Value) -> bool:
    return value.dtype is not None and value.shape is not None


def _same_shape(emit: Emitter, old: Value, new: Value) -> bool:
    if old.shape is None or new.shape is None or old.rank != new.rank:
        return False
    return all(map(emit.context.equal, old.shape, new.shape))


def _tidy(loop: Recurrence) -> None:
    body = loop.body
    bypass_identities(body)
    for slot, (state, update) in enumerate(loop.updates.items()):
        if update is state and len(state.uses) > 1:
            fixed, editor = add_capture(body, loop.captures, loop.initial[slot]), Editor(body)
            editor.replace(state, fixed)
            editor.set_input(body.sink, slot, state)
    drop_unused(body, loop.captures)
    used = [pair for pair in zip(loop.frames, loop.sequences, strict=True) if pair[0].uses]
    body.inputs = loop.states + [frame for frame, _ in used]
    loop.sequences = [sequence for _, sequence in used]
    declared: list[tuple[Value, Port]] = list(zip(body.outputs, body.ports, strict=True))
    loop.ports = {value: port for value, port in declared if port.origin is not None}


def _scan_what_is_indexed(emit: Emitter, loop: Recurrence, step: Symbol) -> None:
    outer, editor = dict(zip(loop.body.captures, loop.captures, strict=True)), Editor(loop.body)
    for node in loop.body.nodes():
        if node.op_type not in ("Gather", "Slice") or not node.schema:
            continue
        source = outer.get(node.input(0))
        window = window_of(node) if source is not None and _is_typed(source) else None
        sequence = source and window and _windows(emit, loop, source, step, *window)
        if sequence and window:
            if node.op_type == "Gather":
                place, rank = window[0] + 1, rank_of(node.input(1))
                if rank != 1:
                    sequence = emit.squeeze(sequence, place)
                    sequence = emit.unsqueeze(sequence, *range(place, place + rank))
            _read_instead(loop, node.outputs[0], sequence)
            editor.remove(node)


def window_of(node: Node) -> tuple[int, Dim, int] | None:
    """The axis, the first position and the length of the one run of elements that `node` takes."""
    shape = shape_of(node.input(0))
    if node.op_type == "Gather":
        index, axis = node.input(1).known, node.get("axis") % len(shape)
        if index is None or index.size != 1:
            return None
        first = index.item() + (shape[axis] if dims.at_most(index.item(), -1) else 0)
        return axis, first, 1
    try:
        spans = [span for span in Slice.spans(node) if span[1:] != (0, shape[span.axis], 1)]
    except Undetermined:
        return None
    if len(spans) != 1 or spans[0].step != 1 or not isinstance(spans[0].length, int):
        return None
    return spans[0].axis, spans[0].first, spans[0].length


def _windows(
    emit: Emitter, loop: Recurrence, source: Value, step: Symbol, axis: int, first: Dim, length: int
) -> Value | None:
    """The sequence of `source[first : first + length]` along `axis`, as `step` advances."""
    stride, start = dims.stride(first, step), dims.substitute(first, {step: 0})
    if not isinstance(stride, int) or not stride or not emit.can_spell([start]):
        return None
    size, last = shape_of(source)[axis], start + stride * (loop.steps - 1)
    low, high = (start, last) if stride > 0 else (last, start)
    if not (emit.context.at_most(0, low) and emit.context.at_most(high + length, size)):
        return None
    if length == 1 and abs(stride) == 1:
        run = emit.cut(source, low, END if high + 1 == size else high + 1, axis)
        if shape_of(run)[axis] == loop.steps:
            moved = emit.move_axis(run, axis, 0)
            return emit.unsqueeze(moved if stride > 0 else emit.flip(moved), axis + 1)
    firsts = emit("Add", emit("Mul", loop.clock, stride), emit.sizes([start]))
    positions = emit("Add", emit.unsqueeze(firsts, 1), range(length))
    return emit.move_axis(emit("Gather", source, positions, axis=axis), axis, 0)
