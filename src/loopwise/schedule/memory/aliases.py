"""Proves that overwriting a value is safe, and keeps it so through later edits.

A node names what it overwrites, or is a view of, in input slots kept for that purpose, so one
`set_input` makes or undoes a choice. A view has one base, and bases lead to a root. If a root or
any view of it is overwritten, all their other readers must be able to run first.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from loopwise.errors import EditError
from loopwise.graph import Graph, Listener, Node, Value
from loopwise.graph.order import put_before, reaches
from loopwise.options import CycleDetection

Use: TypeAlias = tuple[Node, int]


@dataclass(frozen=True, slots=True)
class Aliasing:
    """A node's attribute "aliasing". A slot that holds None has no effect."""

    overwrites: Collection[int] = ()
    views: Mapping[int, int] = field(default_factory=dict)  # By slot, the output that views it.
    # Pairs of an overwritten slot and an operand that may be the same value.
    tolerates_same: Collection[tuple[int, int]] = ()


_PLAIN = Aliasing()


def _aliasing(node: Node) -> Aliasing:
    found: Aliasing = node.attributes.get("aliasing", _PLAIN)
    return found


def _base(value: Value) -> Value | None:
    if (node := value.producer) is not None:
        for slot, output in _aliasing(node).views.items():
            if node.outputs[output] is value and node.inputs[slot]:
                return node.inputs[slot]
    return None


def root_of(value: Value) -> Value:
    while (base := _base(value)) is not None:
        value = base
    return value


class AliasTracker(Listener):
    """Notes the values that each edit touches, and vetoes a transaction that makes one unsafe.

    `incremental` keeps the ranks in order under the edges from readers to overwriters, so it
    searches only between the ends of an edge that goes against them. `fast` allows no other
    reader, and so needs no edge. `full` forgets all that it knew and sorts the whole graph.
    """

    def __init__(self, graph: Graph, mode: CycleDetection) -> None:
        self.graph, self.mode = graph, mode
        self._aliases: defaultdict[Value, dict[Use, None]] = defaultdict(dict)
        self._overwriters: dict[Value, Node] = {}  # By root, once proved.
        self._touched: dict[Value, None] = {}
        for node in graph.members:
            for slot, value in enumerate(node.inputs):
                if value and self._record(node, slot, value):
                    self._touched[value] = None

    def successors(self, node: Node) -> Iterator[Node]:
        """The readers of its results, and the overwriters of what it reads."""
        yield from node.successors()
        for value in node.inputs:
            if value and (later := self._overwriters.get(root_of(value), node)) is not node:
                yield later

    def node_added(self, node: Node) -> None:
        for slot, value in enumerate(node.inputs):
            if value:
                self._record(node, slot, value)
        self._touch(node)

    def node_removed(self, node: Node) -> None:
        for slot, value in enumerate(node.inputs):
            if value:
                self._aliases[value].pop((node, slot), None)
        self._touch(node)

    def input_changed(self, node: Node, slot: int, old: Value | None) -> None:
        if old:
            self._aliases[old].pop((node, slot), None)
            self._touched[old] = None
        if (output := _aliasing(node).views.get(slot)) is not None:
            self._touched[node.outputs[output]] = None
        if new := node.inputs[slot]:
            self._record(node, slot, new)
            self._touched[new] = None
            if self.mode == "incremental" and new.producer and node.inputs.count(new) == 1:
                self._touch_moved(new.producer, node)

    def validate(self) -> None:
        if self.mode == "full":
            self._search_everything()
        else:
            roots = dict.fromkeys(map(root_of, self._touched))
            self._touched |= roots
            # Their edges may now go against the ranks, so they come back one root at a time.
            for value in self._touched:
                self._overwriters.pop(value, None)
            # After a veto only the unproved stay, or a run of refusals would pile them up.
            self._touched = dict(roots)
            for root in roots:
                self._prove(root)
                del self._touched[root]
        self._touched = {}

    def _record(self, node: Node, slot: int, value: Value) -> bool:
        aliasing = _aliasing(node)
        if is_alias := slot in aliasing.overwrites or slot in aliasing.views:
            self._aliases[value][node, slot] = None
        return is_alias

    def _touch(self, node: Node) -> None:
        self._touched.update((value, None) for value in (*node.inputs, *node.outputs) if value)

    def _touch_moved(self, first: Node, second: Node) -> None:
        """To make room for an edge, the editor may have moved readers past their overwriters.

        Each node that it moved lies exactly one rank behind the node that pushed it.
        """
        moved = [second] if second.rank == first.rank + 1 else []
        seen = set(moved)
        for node in moved:
            self._touch(node)
            for later in node.successors():
                if later.rank == node.rank + 1 and later not in seen:
                    seen.add(later)
                    moved.append(later)

    def _family(self, root: Value) -> tuple[list[Value], Node | None]:
        """The root and its views, and their overwriter. Checks all rules but that of order."""
        family, claims = [root], list[Use]()
        for value in family:
            for node, slot in self._aliases.get(value, ()):
                if (output := _aliasing(node).views.get(slot)) is None:
                    claims.append((node, slot))
                else:
                    family.append(node.outputs[output])
        if not claims:
            return family, None
        (writer, claimed), *others = claims
        if others:
            raise EditError(f"{writer} and {others[0][0]} cannot both overwrite {root}.")
        preserved = self.graph.context.preserve
        if not root.producer or any(v.weights or v.name in preserved for v in family):
            raise EditError(f"{writer} cannot overwrite {root}: it is fed, constant or preserved.")
        aliasing = _aliasing(writer)
        for slot, operand in enumerate(writer.inputs):
            if operand and slot != claimed and root_of(operand) is root:
                is_same = operand is writer.inputs[claimed]
                if not (is_same and (claimed, slot) in aliasing.tolerates_same):
                    raise EditError(f"{writer} cannot overwrite {root} and read {operand}.")
        return family, writer

    def _other_readers(self, family: list[Value], writer: Node) -> Iterator[Node]:
        for value in family:
            for node, _ in value.uses:
                if node is self.graph.sink:
                    raise EditError(f"{writer} cannot overwrite {value}: it is an output.")
                if node is not writer:
                    yield node

    def _prove(self, root: Value) -> None:
        family, writer = self._family(root)
        if writer is None:
            return
        if self.mode == "fast":
            overwritten = (writer.inputs[slot] for slot in _aliasing(writer).overwrites)
            value: Value | None = next(each for each in overwritten if each in family)
            chain = set()
            while value is not root and value and value.producer:
                chain.add(value.producer)
                value = _base(value)
            if any(node not in chain for node in self._other_readers(family, writer)):
                raise EditError(f"{writer} cannot overwrite {root}: it is not its only reader.")
        else:
            late = [n for n in self._other_readers(family, writer) if n.rank >= writer.rank]
            if late and reaches([writer], late, self.successors):
                raise EditError(f"{writer} cannot overwrite {root}: it is read afterwards.")
            if late:
                put_before(max(late, key=lambda node: node.rank), writer, self.successors)
        self._overwriters[root] = writer

    def _search_everything(self) -> None:
        earlier = {node: list(node.predecessors()) for node in self.graph.members}
        values = (value for node in earlier for value in node.inputs if value)
        overwriters = {}
        for root in dict.fromkeys(map(root_of, values)):
            family, writer = self._family(root)
            if writer is not None:
                overwriters[root] = writer
                earlier[writer] += self._other_readers(family, writer)
        try:
            TopologicalSorter(earlier).prepare()
        except CycleError as error:
            raise EditError(f"{error.args[1][0]} would have to run before itself.") from None
        self._overwriters = overwriters
