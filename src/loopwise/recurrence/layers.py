"""Runs a long RNN, GRU or LSTM block by block, since each projects all its input at once."""

import numpy as np

from loopwise.graph import Node, Value, dims
from loopwise.ops import definition
from loopwise.ops.emitter import Emitter
from loopwise.ops.operands import shape_of
from loopwise.ops.recurrent import CONTINUES, Recurrent
from loopwise.recurrence.blocks import Segment, block_size, in_blocks
from loopwise.targets.target import Caches

_WEIGHT_SLOTS = (1, 2, 3, 7)


def layer_in_blocks(emit: Emitter, node: Node, caches: Caches) -> list[Value] | None:
    op = definition(node)
    assert isinstance(op, Recurrent)
    shapes = [dims.static(value.shape) for value in map(node.optional, _WEIGHT_SLOTS) if value]
    has_numbers = "activation_alpha" in node.attributes or "activation_beta" in node.attributes
    backwards = op.directions(node)
    if node.optional(4) or node.get("layout") or (has_numbers and len(backwards) > 1):
        return None
    if None in shapes or node.input(0).shape is None:
        return None
    (steps, batch, _), (_, rows, units) = shape_of(node.input(0)), shape_of(node.input(2))
    size = block_size(steps, max(dims.bounds(batch * rows)[0], dims.bounds(rows)[0]), caches)
    if size is None or 0 in shape_of(node.input(0)) or not emit.context.at_most(1, steps):
        return None
    zero = np.zeros((), node.input(0).dtype)
    zeros = emit("Expand", zero, emit.sizes((len(backwards), batch, units)))
    initial = [node.optional(5 + slot) or zeros for slot in range(op.states)]
    runs = [
        _direction(emit, node, initial, index, size, is_backward=is_backward)
        for index, is_backward in enumerate(backwards)
    ]
    joined = [emit.concat(parts, int(not at)) for at, parts in enumerate(zip(*runs, strict=True))]
    return joined[: len(node.outputs)]


def _direction(
    emit: Emitter, node: Node, initial: list[Value], index: int, size: int, *, is_backward: bool
) -> list[Value]:
    slots = [slot for slot in _WEIGHT_SLOTS if node.optional(slot)]
    attributes = {**node.attributes, "direction": "forward", CONTINUES: 1}
    if "activations" in attributes:
        attributes["activations"] = attributes["activations"][
            index * len(node.get("activations")) // 2 :
        ]

    def write(emit: Emitter, part: Segment) -> list[Value]:
        given = dict(zip(slots, part.captures, strict=True)) | dict(enumerate(part.initial, 5))
        inputs = [*part.sequences, *map(given.get, range(1, max(given) + 1))]
        sequence, *last = emit.add(node.op_type, inputs, attributes, 1 + len(initial), node.name)
        return [*last, sequence]

    whole = Segment(
        [emit.cut(state, index, index + 1) for state in initial],
        [emit.flip(node.input(0)) if is_backward else node.input(0)],
        [emit.cut(node.input(slot), index, index + 1) for slot in slots],
    )
    *last, sequence = in_blocks(emit, whole, size, write, write)
    return [emit.flip(sequence) if is_backward else sequence, *last]
