"""Replaces lists of known structure by tensors, such as those of a scripted Python loop.

a, b = SequenceAt(SplitToSequence(x, [2, 3]), ...)                 =>    a, b = Split(x, [2, 3])
xs = SplitToSequence(x); Loop { f(SequenceAt(xs, i)) }             =>    Loop { f(Gather(x, i)) }
ys = Loop(SequenceEmpty()) { SequenceInsert(ys, y) }; Concat(ys)   =>    Loop { give y }
"""

from contextlib import suppress

from loopwise.errors import ModelError
from loopwise.graph import Editor, Graph, Node, Port, Value, dims
from loopwise.ops import infer_graph, infer_node
from loopwise.ops.emitter import Emitter, integers
from loopwise.ops.inference import nested_sizes
from loopwise.ops.loops import LoopParts
from loopwise.recurrence.form import has_preserved
from loopwise.recurrence.known_lists import Frames, Items, KnownList, fixed_position, pieces_of
from loopwise.recurrence.repeats import gather_repeats
from loopwise.rewrite.dead_code import drop_unread_captures, is_preserved, remove_dead_code

_MAKERS = ("SplitToSequence", "SequenceEmpty", "SequenceConstruct")
_READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")


def has_lists(root: Graph) -> bool:
    return any(_is(node, *_MAKERS) for graph in root.walk() for node in graph.members)


def replace_lists(root: Graph, *, for_file: bool = False) -> None:
    """Turn lists into tensors. `for_file` allows for runtimes' guesses after a Loop of no steps."""
    has_changed = True
    # What one round replaces gives the next one shapes to go by.
    while has_changed and has_lists(root):
        infer_graph(root)
        has_changed = _Replacer(root, {}, for_file).run()
        remove_dead_code(root)


def _is(node: Node | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.schema is not None


class _Replacer:
    def __init__(self, graph: Graph, known: dict[Value, KnownList], for_file: bool) -> None:
        self.graph, self.known, self.for_file = graph, known, for_file
        self.emit = Emitter(graph)
        self.has_changed = False

    def run(self) -> bool:
        """Whether any reader of a list was replaced."""
        for node in self.graph.nodes():
            if node not in self.graph.members or has_preserved(node):
                continue
            infer_node(node)
            if _is(node, "Loop", "Scan", "If"):
                self._descend(node)
            elif node.schema:
                # A node that cannot run stays, and fails if a run ever reaches it.
                with suppress(ModelError):
                    self._visit(node)
        return self.has_changed

    def _visit(self, node: Node) -> None:
        if node.op_type not in _READERS:
            if made := self._list_from(node):
                self.known[node.outputs[0]] = made
        elif source := self.known.get(node.input(0)):
            self._replace(node, _read(self.emit, node, source))
        elif node.op_type == "ConcatFromSequence" and not self.for_file:
            self._replace(node, gather_repeats(self.emit, node))

    def _replace(self, reader: Node, result: Value | None) -> None:
        if result is not None:
            self.emit.editor.replace_node(reader, [result])
            self.has_changed = True

    def _list_from(self, node: Node) -> KnownList | None:
        match node.op_type:
            case "SequenceEmpty" | "SequenceConstruct":
                return Items(tuple(filter(None, node.inputs)))
            case "SplitToSequence":
                return pieces_of(self.emit, node)
            case "Identity":
                return self.known.get(node.input(0))
            case "SequenceInsert" | "SequenceErase":
                source = self.known.get(node.input(0))
                items = source and source.spelled_out(self.emit)
                return items and _edited(node, items.tensors)
        return None

    def _descend(self, node: Node) -> None:
        """Give the bodies the tensors behind the lists that they capture, and replace in them."""
        lists = {at: self.known[v] for at, v in enumerate(node.captures) if v in self.known}
        places = {at: _capture(node, each.tensors) for at, each in lists.items()}
        for body in node.subgraphs:
            inner = body.captures
            known = {inner[at]: lists[at].over(tuple(inner[places[at]])) for at in lists}
            if body.fault is None:
                with nested_sizes(body):
                    self.has_changed |= _Replacer(body, known, self.for_file).run()
                remove_dead_code(body)
        drop_unread_captures(self.emit.editor, node)
        infer_node(node)
        for slot in reversed(range(len(LoopParts.of(node).initial) if _is(node, "Loop") else 0)):
            start = self.known.get(LoopParts.of(node).initial[slot])
            insert = _only_append(node, slot)
            if insert and isinstance(start, Items) and self._can_stack(node, slot, insert, start):
                node = self._stack(node, slot, insert, start)

    def _can_stack(self, loop: Node, slot: int, insert: Node, start: Items) -> bool:
        """Whether every reader of the list could read the stacked frames instead."""
        frame = insert.input(1)
        if frame.dtype is None or frame.shape is None:
            return False
        if start.tensors and self.for_file and dims.static(frame.shape) is None:
            return False
        outer = {s for v in loop.inputs if v for size in v.shape or () for s in dims.symbols(size)}
        is_steady = [dims.symbols(size) <= outer for size in frame.shape]
        for reader in loop.outputs[slot].readers:
            if not _is(reader, *_READERS) or is_preserved(reader):
                return False
            if not _is(reader, "ConcatFromSequence"):
                if start.tensors or not all(is_steady):
                    return False
                continue
            axis, rank = reader.get("axis"), len(frame.shape) + reader.get("new_axis")
            # Pieces that are joined along an axis of their own may differ in its size.
            if not -rank <= axis < rank or not (reader.get("new_axis") or is_steady[axis]):
                return False
        return True

    def _stack(self, loop: Node, slot: int, insert: Node, start: Items) -> Node:
        collected = loop.outputs[slot]
        node, emit = _giving_frames(loop, slot, insert), self.emit
        frames = Frames(node.outputs[-1], 0, keeps_axis=False)
        for reader in collected.readers:
            result = _read(emit, reader, frames)
            assert result is not None
            if start.tensors and (first := _read(emit, reader, start)):
                result = emit.concat([first, result], reader.get("axis"))
            self._replace(reader, result)
        return node


def _read(emit: Emitter, reader: Node, source: KnownList) -> Value | None:
    if reader.op_type == "SequenceAt":
        return source.at(emit, reader.input(1))
    if reader.op_type == "SequenceLength":
        return source.length(emit)
    return source.joined(emit, reader.get("axis"), is_new_axis=bool(reader.get("new_axis")))


def _edited(node: Node, items: tuple[Value, ...]) -> Items | None:
    """The list after a SequenceInsert or SequenceErase at a constant position."""
    is_insert = node.op_type == "SequenceInsert"
    last = len(items) - (not is_insert)
    at = fixed_position(node.optional(1 + is_insert) or integers(last), len(items), last)
    if at is None:
        return None
    rest = (node.input(1), *items[at:]) if is_insert else items[at + 1 :]
    return Items(items[:at] + rest)


def _capture(node: Node, tensors: tuple[Value, ...]) -> slice:
    """Make the bodies of `node` capture `tensors`. Gives their place among the captures."""
    first = node.captured
    node.graph.unlink(node)
    node.inputs += tensors
    node.captured += len(tensors)
    node.graph.link(node)
    for slot, tensor in enumerate(tensors, len(node.inputs) - len(tensors)):
        if tensor.producer and tensor.producer.rank >= node.rank:  # An edit restores the order.
            Editor(node.graph).set_input(node, slot, None)
            Editor(node.graph).set_input(node, slot, tensor)
    for body in node.subgraphs:
        for tensor in tensors:
            body.captures.append(Value(tensor.name))
            body.captures[-1].learn_from(tensor)
    return slice(first, node.captured)


def _only_append(loop: Node, slot: int) -> Node | None:
    """The one append to a state that nothing else in the body reads."""
    body = loop.get("body")
    state, update = body.inputs[2 + slot], body.outputs[1 + slot]
    insert = update.producer
    if insert is None or not _is(insert, "SequenceInsert") or insert.optional(2):
        return None
    return insert if insert.input(0) is state and len(state.uses) + len(update.uses) == 2 else None


def _giving_frames(loop: Node, slot: int, insert: Node) -> Node:
    """A Loop in place of `loop`, whose last result stacks what `insert` appended to a state."""
    body, frame = loop.get("body"), insert.input(1)
    outputs = [*zip(body.outputs, body.ports, strict=True), (frame, Port(frame.name))]
    del outputs[1 + slot], body.inputs[2 + slot]
    body.set_outputs(outputs)
    Editor(body).remove(insert)
    inputs, results = list(loop.inputs), [*loop.outputs, Value()]
    del inputs[2 + slot], results[slot]
    loop.graph.unlink(loop)
    node = Node(loop.graph, "Loop", inputs, results, loop.attributes, loop.name, "", loop.captured)
    node.rank = loop.rank
    loop.graph.link(node)
    infer_node(node)
    return node
