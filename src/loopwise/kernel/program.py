"""A `Program`: the commands of one run, and where their buffers lie. It knows nothing of LLVM."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from loopwise.graph.dims import Dim, Shape, Symbol, evaluate
from loopwise.kernel.printable import Printable
from loopwise.kernel.protocol import StreamProtocol
from loopwise.kernel.scalar import Apply, Scalar, transform, walk
from loopwise.kernel.tensors import Buffer, Load, loads, reductions

Step = TypeVar("Step")

_REPAIRED = 1 / 32


@dataclass(eq=False, slots=True)
class Loop(Printable, Generic[Step]):
    """Runs `body` once for each value of `counter`, in order."""

    counter: Symbol
    body: list[Step]
    is_parallel: bool = False  # The trips are independent, but for scratch that none outlives.
    threads: int | None = None  # Set if the trips are shared among threads.


@dataclass(eq=False, slots=True)
class Branch(Printable, Generic[Step]):
    condition: Buffer  # One boolean.
    if_true: list[Step]
    if_false: list[Step]


@dataclass(eq=False, slots=True)
class Fail:
    """Ends the run with an error for the user."""

    message: str


@dataclass(frozen=True, slots=True)
class Tiling:
    """How a kernel's loops map onto vector registers."""

    vector: Symbol | None = None  # A loop of the kernel, or an axis of its reductions.
    lanes: int = 1
    unroll: Mapping[Symbol, int] = field(default_factory=dict)  # Vectors or rows in one tile.
    # While this is odd, take the outermost tiles backwards: the last ones are still in cache.
    reverses_on: Symbol | None = None
    prefetches: bool = False  # Its weights are not in cache, so each panel asks for the next.
    slides: bool = False  # The rows of a tile read the same data under different taps.
    is_far: bool = False  # No cache could hold all the weights of a run.

    def width(self, axis: Symbol) -> int:
        """The elements that a whole tile covers along `axis`."""
        return self.unroll.get(axis, 1) * (self.lanes if axis is self.vector else 1)


class Sharing(NamedTuple):
    """How a kernel is spread over threads."""

    loop: Symbol  # The one that is cut.
    threads: Dim


@dataclass(eq=False, slots=True)
class Kernel(Printable):
    """A loop nest that stores each of `values` at its target, for each position of `loops`.

    This one form is a map; a reduce or a contract if the values hold a `Reduce`; and a scatter if
    a target's index comes from data. Positions may run in any order unless `ordered`.
    """

    loops: tuple[Symbol, ...]
    targets: list[Load]
    values: list[Scalar]
    origins: list[str]
    ordered: bool = False
    tiling: Tiling = field(default_factory=Tiling)
    sharing: Sharing | None = None
    # The states that it must find as the trip before left them. Only the checker reads this.
    inherited: set[Buffer] = field(default_factory=set)

    @property
    def roots(self) -> list[Scalar]:
        return [*self.targets, *self.values]

    def set_roots(self, roots: Sequence[Scalar]) -> None:
        count = len(self.targets)
        self.targets = [root for root in roots[:count] if isinstance(root, Load)]
        self.values = list(roots[count:])

    def change_loads(self, change: Callable[[Load], Scalar]) -> None:
        """Put what `change` gives in the place of each load and each target."""
        self.set_roots(transform(self.roots, Load, change))

    @property
    def stores(self) -> list[tuple[Load, Scalar]]:
        return list(zip(self.targets, self.values, strict=True))

    def keep_stores(self, is_needed: Callable[[Load, Scalar], bool]) -> None:
        stores = [store for store in self.stores if is_needed(*store)]
        self.targets, self.values = [t for t, _ in stores], [v for _, v in stores]

    @property
    def reads(self) -> list[Load]:
        return [load for load, _ in loads(self.sources)]

    @property
    def accesses(self) -> list[Load]:
        """The targets, and all that is read."""
        return [node for node in walk(self.roots) if isinstance(node, Load)]

    @property
    def sources(self) -> list[Scalar]:
        """All that is computed or read: the values, and the indexes of the targets."""
        return [*self.values, *(arg for target in self.targets for arg in target.args)]

    @property
    def guard(self) -> Scalar | None:
        """The condition of a repair: where it is false, the kernel stores what is there already."""
        match self.targets, self.values:
            case [target], [Apply(op="select", args=(condition, _, Load() as old)) as value]:
                is_kept = (old.tensor, old.index) == (target.tensor, target.index)
                if is_kept and not self.ordered and reductions([value]):
                    return condition
        return None

    @property
    def activity(self) -> float:
        """The share of its positions that the kernel is expected to compute."""
        return 1 if self.guard is None else _REPAIRED


Command: TypeAlias = "Kernel | Loop[Command] | Branch[Command] | Fail"


def blocks(step: Step) -> list[list[Step]]:
    """The body of a loop, or both sides of a branch. Other steps have none."""
    if isinstance(step, Loop):
        return [step.body]
    return [step.if_true, step.if_false] if isinstance(step, Branch) else []


def flatten(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step, followed by those nested in it."""
    for step in steps:
        yield step
        for block in blocks(step):
            yield from flatten(block)


def kernels(commands: Sequence[Command]) -> list[Kernel]:
    return [command for command in flatten(commands) if isinstance(command, Kernel)]


def uses_threads(commands: Sequence[Command]) -> bool:
    return any(
        each.sharing if isinstance(each, Kernel) else isinstance(each, Loop) and each.threads
        for each in flatten(commands)
    )


@dataclass(slots=True)
class Program(Printable):
    """Every load in its kernels is an `Access`."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    commands: list[Command]
    offsets: dict[Buffer, Dim]  # In bytes, into the arena, the weights or the state.
    arena_bytes: Dim
    weight_bytes: int
    state_bytes: int
    work: int  # Estimated processor cycles of one run.
    sizes: list[Symbol] = field(default_factory=list)  # Given with each run.
    controls: list[Symbol] = field(default_factory=list)  # The `Controls` of a stream.
    live_bytes: int = 0  # The most that is live in the arena at once, at typical sizes.
    # The accesses to an output that stand for a scratch buffer, which lies there until then.
    scratch_in_outputs: dict[Load, Buffer] = field(default_factory=dict)
    # Read from the last line of the arena, and changed by each run. Any value gives one result.
    turn: Symbol | None = None
    # The scratch of shared loops. Each part of the work has a copy, `own_bytes` after the last.
    own: Collection[Buffer] = ()
    own_bytes: Dim = 0
    state_strides: dict[Buffer, Shape] = field(default_factory=dict)  # In elements.
    # Where in the state the next chunk of each input is collected, and where those end. What lies
    # beyond is only added to, or can be computed again, so a push can be undone without saving it.
    staged: list[int] = field(default_factory=list)
    protocol: StreamProtocol | None = None
    # By output, an input whose very memory it may be given, if their shapes are equal.
    shareable: dict[str, str] = field(default_factory=dict)

    def most(self, size: Dim) -> int:
        """The largest value of a size that is static, or depends on the controls of a stream."""
        if isinstance(size, int):
            return size
        assert self.protocol is not None
        protocol, (chunks, _, _, more, _) = self.protocol, self.protocol.controls
        return int(evaluate(size, {chunks: protocol.most_chunks, more: protocol.runs.most - 1}))
