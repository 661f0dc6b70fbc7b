"""Runs a loop block by block: to bound what hoisting stores, or to take several frames a step.

These rewrites are for native code. They leave loops that may take no step at all.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from loopwise.graph import Dim, Graph, Port, Value, dims
from loopwise.ops.emitter import END, Emitter
from loopwise.ops.operands import shape_of
from loopwise.recurrence.form import Recurrence, add_capture, frame_of, write_loop
from loopwise.recurrence.hoisting import Tracks, Writer
from loopwise.targets.target import Caches

_BLOCK_SHARE = 1 / 2  # Of the L2 cache, where what is stored for one block should stay.
_BLOCK_MULTIPLE = 24  # Whole tiles of a matrix product, and whole steps of most delays.
_BLOCKS_WORTH_HAVING = 8


class Segment(NamedTuple):
    """What some consecutive steps of a loop read."""

    initial: list[Value]
    sequences: list[Value]
    captures: list[Value]


SegmentWriter: TypeAlias = Callable[[Emitter, Segment], list[Value]]


def block_size(steps: Dim, stored: float, caches: Caches) -> int | None:
    """The steps in a block, if each stores `stored` elements. None if the loop is always short."""
    room = _BLOCK_SHARE * caches.l2 / 4  # In float32.
    size = max(int(room // max(stored, 1)) // _BLOCK_MULTIPLE, 2) * _BLOCK_MULTIPLE
    return None if dims.at_most(steps, size * _BLOCKS_WORTH_HAVING) else size


def in_blocks(
    emit: Emitter, run: Segment, size: int, write_block: SegmentWriter, write_rest: SegmentWriter
) -> list[Value]:
    """A loop over whole blocks of `size` frames, and then one over the frames that are left."""
    steps, states = shape_of(run.sequences[0])[0], len(run.initial)
    count = emit.whole_blocks(run.sequences[0], size)
    whole = count * size
    blocks = [_regroup(emit, emit.cut(x, 0, whole), 1, (count, size)) for x in run.sequences]

    body = Graph(emit.context, "block")
    body.inputs = [Value("", value.dtype, value.shape) for value in run.initial]
    body.inputs += map(frame_of, blocks)
    outer = Recurrence(body, run.initial, blocks, [], blocks[0])
    captures = [add_capture(body, outer.captures, value) for value in run.captures]
    inner = Emitter(body, body.inputs + captures)
    for value in write_block(inner, Segment(outer.states, outer.frames, captures)):
        body.add_output(value, Port(value.name))
    inner.sweep()
    outputs = write_loop(emit, outer)
    results = [_regroup(emit, stack, 2, (whole,)) for stack in outputs[states:]]
    if whole == steps:
        return outputs[:states] + results

    tails = [emit.cut(sequence, whole, END) for sequence in run.sequences]
    emit.measure(tails)
    rest = write_rest(emit, Segment(outputs[:states], tails, list(run.captures)))
    return rest[:states] + [emit.concat(pair) for pair in zip(results, rest[states:], strict=True)]


def write_in_blocks(
    emit: Emitter, loop: Recurrence, size: int, write_block: Writer, write_rest: Writer
) -> list[Value]:
    assert not loop.is_backward

    def write(writer: Writer, emit: Emitter, part: Segment) -> list[Value]:
        shorter = replace(
            loop,
            body=loop.body.clone(emit.context),
            initial=part.initial,
            sequences=part.sequences[: len(loop.sequences)],
            captures=part.captures,
            clock=part.sequences[0],
        )
        return writer(emit, shorter)

    run = Segment(loop.initial, loop.sequences or [loop.clock], loop.captures)
    return in_blocks(emit, run, size, partial(write, write_block), partial(write, write_rest))


def can_regroup(emit: Emitter, loop: Recurrence) -> bool:
    frames = (*loop.frames, *loop.results)
    return all(
        value.dtype is not None
        and value.shape is not None
        and 0 not in value.shape
        and emit.can_spell(value.shape)
        for value in frames
    )


def _regroup(emit: Emitter, x: Value, axes: int, sizes: tuple[Dim, ...]) -> Value:
    """`x` with `sizes` in place of its first `axes` axes."""
    return emit("Reshape", x, emit.sizes((*sizes, *shape_of(x)[axes:])), allowzero=1)


def _lineage(loop: Recurrence) -> dict[Value, tuple[Value, int]] | None:
    """For each state: the computed value that it holds, and from how many steps before."""
    updates = loop.updates
    found: dict[Value, tuple[Value, int]] = {}
    for state in updates:
        chain: dict[Value, None] = {}
        while state in updates and state not in found:
            if state in chain:
                return None  # States that only trade places.
            chain[state] = None
            state = updates[state]
        source, age = found.get(state, (state, 0))
        for later, link in enumerate(reversed(chain), 1):
            found[link] = source, age + later
    return found


def shortest_delay(emit: Emitter, loop: Recurrence) -> int:
    """How many frames can be computed at once, because the body reads only older states."""
    lineage, sink = _lineage(loop), loop.body.sink
    if not lineage:
        return 1
    is_read = (s for s in lineage if any(n is not sink or at >= len(lineage) for n, at in s.uses))
    delay = min((lineage[state][1] for state in is_read), default=1)
    tracks = Tracks(emit, loop)
    if delay == 1 or not can_regroup(emit, loop):
        return 1
    return delay if all(map(tracks.form_of, loop.body.members)) else 1


def write_at_once(emit: Emitter, loop: Recurrence) -> list[Value]:
    """A loop of no more steps than its shortest delay, which is therefore no loop."""
    steps, updates, lineage = loop.steps, loop.updates, _lineage(loop)
    assert isinstance(steps, int)
    assert lineage is not None
    initial, tracks = dict(zip(loop.states, loop.initial, strict=True)), Tracks(emit, loop)

    def held(state: Value, later: int) -> Value:
        """What `state` holds after some steps, which it has from another initial state."""
        for _ in range(later):
            state = updates[state]
        return initial[state]

    for state, (_, age) in lineage.items():
        if age >= steps:
            frames = [emit.unsqueeze(held(state, step), 0) for step in range(steps)]
            tracks.sequences[state] = emit.concat(frames)
    for node in loop.body.nodes():
        form = tracks.form_of(node)
        assert form is not None
        tracks.run(node, form)
    last = []
    for state in loop.states:
        source, age = lineage[state]
        if age > steps:
            last.append(held(state, steps))
        else:
            row = emit.cut(tracks.sequence(source), steps - age, steps - age + 1)
            last.append(emit.squeeze(row, 0))
    return last + [tracks.sequence(value) for value in loop.results]
