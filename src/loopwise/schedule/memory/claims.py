"""The graph of one block's commands, on which claims to each other's memory are tried."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from loopwise.errors import EditError
from loopwise.graph import Context, Editor, Graph, Node, Value
from loopwise.kernel.program import Kernel
from loopwise.kernel.tensors import Buffer, Load
from loopwise.options import CycleDetection
from loopwise.schedule.memory.aliases import Aliasing, AliasTracker
from loopwise.schedule.memory.effects import CommandBlock, dependences

_ENTRY = -1  # Stands for whatever wrote a buffer before the block began.


@dataclass(eq=False, slots=True)
class Claim:
    """The wish of command `writer` to store `result` in the memory of `source`."""

    writer: int
    source: Buffer
    result: Buffer
    readers: list[int] | None = None  # Of the part that it would overwrite, if that is not all.
    is_copy: bool = False
    is_view: bool = False  # The result is a copy that never changes, so the source may live on.


class DataFlow:
    def __init__(self, block: CommandBlock, claims: Sequence[Claim], mode: CycleDetection) -> None:
        count = len(block.commands)
        readers, writers = block.users()
        # The first output of each node only says that it has run.
        outputs = [[Value()] for _ in range(count + 1)]
        inputs: list[list[Value | None]] = [
            [outputs[at][0] for at in earlier] for earlier in dependences(block.effects)
        ]
        inputs.append([])
        slots: dict[tuple[int, Value], int] = {}
        wholes: dict[Buffer, Value] = {}

        def contents(buffer: Buffer, users: list[int]) -> Value:
            """What the last write leaves. Readers of earlier contents are ahead of that write."""
            value, last = Value(buffer.origin), (writers[buffer] or [_ENTRY])[-1]
            outputs[last].append(value)
            for at in users:
                if at > last:
                    slots[at, value] = len(inputs[at])
                    inputs[at].append(value)
            return value

        def whole(buffer: Buffer) -> Value:
            if buffer not in wholes:
                wholes[buffer] = contents(buffer, readers[buffer])
            return wholes[buffer]

        self._edits: dict[Claim, tuple[int, Value]] = {}
        views: defaultdict[int, dict[int, int]] = defaultdict(dict)
        pairs: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for claim in claims:
            at, source, users = claim.writer, claim.source, claim.readers
            value = whole(source) if users is None else contents(source, users)
            slot = len(inputs[at])
            inputs[at].append(None)
            self._edits[claim] = slot, value
            if claim.is_view:
                views[at][slot] = outputs[at].index(whole(claim.result))
            else:
                pairs[at].append((slot, slots.get((at, value), slot)))

        graph = Graph(Context({}, lambda *_: None))
        self._nodes: list[Node] = []
        for at in range(count + 1):
            aliasing = Aliasing([slot for slot, _ in pairs[at]], views[at], pairs[at])
            self._nodes.append(
                Node(graph, "Command", inputs[at], outputs[at], {"aliasing": aliasing})
            )
        for node in (self._nodes[_ENTRY], *self._nodes[:count]):
            graph.append(node)
        self._tracker = AliasTracker(graph, mode)
        self.editor = Editor(graph, [self._tracker])

    def make(self, claim: Claim) -> None:
        self.editor.set_input(self._nodes[claim.writer], *self._edits[claim])

    def dependences(self) -> list[list[int]]:
        """The commands that each command must follow, given the claims that were granted."""
        self._tracker.validate()
        index = {node: at for at, node in enumerate(self._nodes[:_ENTRY])}
        earlier: list[dict[int, None]] = [{} for _ in index]
        for node, at in index.items():
            for later in self._tracker.successors(node):
                earlier[index[later]][at] = None
        return list(map(list, earlier))


def grant(wishes: Mapping[DataFlow, Iterable[Claim]]) -> bool:
    """Grant all the claims, or none if they are not safe together."""
    try:
        with ExitStack() as stack:
            for flow, claims in wishes.items():
                stack.enter_context(flow.editor.transaction())
                for claim in claims:
                    flow.make(claim)
                if len(wishes) > 1:  # No transaction may end before all are known to be sound.
                    flow.editor.listeners[0].validate()
    except EditError:
        return False
    return True


def resolved(hosts: Mapping[Buffer, Buffer]) -> dict[Buffer, Buffer]:
    """The last host of each buffer that lies in another, which may lie in a third."""
    ends: dict[Buffer, Buffer] = {}
    for buffer in hosts:
        chain = []
        while buffer in hosts and buffer not in ends:
            chain.append(buffer)
            buffer = hosts[buffer]
        ends.update(dict.fromkeys(chain, ends.get(buffer, buffer)))
    return ends


def redirect(kernel: Kernel, change: Callable[[Load], Load]) -> None:
    """Change each load. Equal ones become one, and stores of what is there already are dropped."""
    shared: dict[object, Load] = {}

    def visit(load: Load) -> Load:
        load = change(load)
        return shared.setdefault((load.tensor, load.index), load)

    kernel.change_loads(visit)
    kernel.keep_stores(lambda target, value: value is not target)


def rearrange(block: CommandBlock, order: Iterable[int]) -> None:
    """Put the commands in `order`, without the kernels that have no store left."""
    ordered = [block.commands[at] for at in order]
    block.commands[:] = [each for each in ordered if not isinstance(each, Kernel) or each.targets]
