"""Replaces the lists through which a scripted Python loop reads and collects its frames.

xs = SplitToSequence(x); Loop { f(SequenceAt(xs, i)) }             =>    Loop { f(Gather(x, i)) }
ys = Loop(SequenceEmpty()) { SequenceInsert(ys, y) }; Concat(ys)   =>    Loop { give y }
"""

from loopwise.graph import Editor, Graph, Node, Port, Value
from loopwise.ops import infer_graph, infer_node
from loopwise.ops.loops import LoopParts, origin_of_copy
from loopwise.recurrence.emit import END, Emitter, integers, rank_of
from loopwise.recurrence.form import add_capture, drop_unused, has_preserved
from loopwise.rewrite.dead_code import is_preserved, remove_dead_code


def replace_lists(root: Graph) -> None:
    graphs = list(root.walk())
    makers = ("SplitToSequence", "SequenceEmpty")
    if not any(_is(node, *makers) for graph in graphs for node in graph.members):
        return
    infer_graph(root)
    for graph in reversed(graphs):
        for node in graph.nodes():
            if node not in graph.members or has_preserved(node):
                continue
            infer_node(node)
            if _is(node, "SplitToSequence") and _is_unbind(node):
                _index_directly(node, node.outputs[0], node.input(0))
            elif _is(node, "Loop"):
                _stack_lists(node)
    remove_dead_code(root)


def _is(node: Node | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.schema is not None


def _is_unbind(split: Node) -> bool:
    """Whether it cuts into single frames."""
    length = split.optional(1)
    return length is None or (length.array is not None and length.rank == 0 and length.array == 1)


def _index_directly(split: Node, frames: Value, whole: Value) -> None:
    """Make the readers of `frames` read `whole`, a value of the same graph."""
    axis = split.get("axis")
    for reader, slot in list(frames.uses):
        emit = Emitter(reader.graph)
        if is_preserved(reader):
            continue
        if _is(reader, "SequenceAt") and reader.input(1).rank == 0:
            keeps_axis = split.optional(1) or split.get("keepdims")
            result = emit.op("Gather", whole, reader.input(1), axis=axis)
            result = emit.unsqueeze(result, axis) if keeps_axis else result
        elif _is(reader, "SequenceLength"):
            result = emit.op("Gather", emit.op("Shape", whole), integers(axis))
        else:
            if _is(reader, "Loop") and slot >= len(reader.operands) and not has_preserved(reader):
                body, captures = reader.get("body"), reader.captures
                inner = body.captures[slot - len(reader.operands)]
                _index_directly(split, inner, add_capture(body, captures, whole))
                drop_unused(body, captures)
                _stack_lists(_rebuilt(reader, reader.operands, captures, list(reader.outputs)))
            continue
        emit.editor.replace(reader.outputs[0], result)
        emit.editor.remove(reader)


def _rebuilt(
    loop: Node, operands: list[Value | None], captures: list[Value], outputs: list[Value]
) -> Node:
    """A Loop with the same body in place of `loop`. It takes over those of its results given."""
    loop.graph.unlink(loop)
    inputs = [*operands, *captures]
    node = Node(loop.graph, "Loop", inputs, outputs, loop.attributes, loop.name, "", len(captures))
    node.rank = loop.rank
    loop.graph.link(node)
    infer_node(node)
    return node


def _stack_lists(loop: Node) -> None:
    for slot in reversed(range(len(LoopParts.of(loop).initial))):
        if insert := _only_append(loop, slot):
            loop = _stack_list(loop, slot, insert)


def _only_append(loop: Node, slot: int) -> Node | None:
    """The one append to a state that starts as an empty list, and is only joined afterwards."""
    body, _, _, initial = LoopParts.of(loop)
    state, update = body.inputs[2 + slot], body.outputs[1 + slot]
    insert = update.producer
    if not _is(origin_of_copy(initial[slot]).producer, "SequenceEmpty"):
        return None
    if insert is None or not _is(insert, "SequenceInsert") or insert.optional(2):
        return None
    if insert.input(0) is not state or len(state.uses) + len(update.uses) != 2:
        return None
    frame = insert.input(1)
    if frame.dtype is None or frame.shape is None:
        return None
    for reader in loop.outputs[slot].readers:
        if not _is(reader, "ConcatFromSequence") or is_preserved(reader):
            return None
        axis, rank = reader.get("axis"), len(frame.shape) + reader.get("new_axis")
        if not -rank <= axis < rank:
            return None
        # Pieces that are joined along an axis of their own may differ in its size.
        if not reader.get("new_axis") and not isinstance(frame.shape[axis], int):
            return None
    return insert


def _stack_list(loop: Node, slot: int, insert: Node) -> Node:
    body, frame, stack = loop.get("body"), insert.input(1), Value()
    outputs = [*zip(body.outputs, body.ports, strict=True), (frame, Port(frame.name))]
    del outputs[1 + slot], body.inputs[2 + slot]
    body.clear_outputs()
    for output in outputs:
        body.add_output(*output)
    Editor(body).remove(insert)
    operands, results = loop.operands, [*loop.outputs, stack]
    del operands[2 + slot]
    collected = results.pop(slot)
    node, emit = _rebuilt(loop, operands, loop.captures, results), Emitter(loop.graph)
    for reader in collected.readers:
        axis = reader.get("axis") % (rank_of(frame) + reader.get("new_axis"))
        result = emit.move_axis(stack, 0, axis)
        if not reader.get("new_axis"):
            tail = emit.cut(emit.op("Shape", result), axis + 2, END)
            result = emit.op("Reshape", result, emit.concat([integers([0] * axis + [-1]), tail]))
        emit.editor.replace(reader.outputs[0], result)
        emit.editor.remove(reader)
    return node
