"""Lowers one step of a model so that it updates its caches where they lie.

    present = Concat(past, new);  y = MatMul(q, present)   =>   cache[held:] = new;  y = q @ cache

The next state is given the memory of the old one, and the parts that are there already are not
stored. If a part overwrites what is held, all that reads the old state is ordered before it. A
state for which that fails stays an input and an output.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from loopwise.graph import Dim, DType, Graph, Node, Shape, Symbol, Value, dims
from loopwise.graph.order import put_before
from loopwise.graph.types import BOOL, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, Methods, Place, Write, copies, view
from loopwise.kernel.scalar import Scalar, as_scalar
from loopwise.kernel.tensors import Buffer, Load, Position, Role, Tensor, extent, fresh_axes, loads
from loopwise.ops import definition
from loopwise.ops.lowering import lower_graph, require_native_type
from loopwise.ops.operands import shape_of
from loopwise.ops.reshaping import Reshaping
from loopwise.ops.slicing import Pad
from loopwise.options import Options
from loopwise.runtime.step_caches import LENGTHS, CachePlace, is_placeholder
from loopwise.schedule.estimates import Estimate
from loopwise.schedule.fusion.caches import AttendedCaches, parts_of
from loopwise.schedule.program import Lowered, fast_methods, input_buffer
from loopwise.schedule.stream import lower_prelude
from loopwise.streaming.timeless import Prelude
from loopwise.targets.target import ALIGNMENT, Target

SCATTERS = ("TensorScatter", "ScatterND", "ScatterElements")
_LONGEST_CHAIN = 300
_USUAL_PROMPT = 64


class StepLayout(NamedTuple):
    """The fields of a `CacheProgram` that lowering decides."""

    results: int
    records: int
    derived: int
    caches: tuple[CachePlace, ...]
    timeless: tuple[str, ...]
    replaced: dict[str, str]


@dataclass(eq=False)
class _Kept:
    """A state that is to be updated in place."""

    state: Value
    feeder: Value
    axis: int | None
    buffer: Buffer
    offset: int = 0
    homes: dict[Value, Tensor] = field(default_factory=dict)  # Of the values on the way.
    overwriters: dict[Value, None] = field(default_factory=dict)  # Those that do not just add.
    stays: bool = False  # Some of it needs no store.
    is_refused: bool = False

    @property
    def lengths(self) -> tuple[Dim, Dim]:
        assert self.axis is not None
        return shape_of(self.state)[self.axis], shape_of(self.feeder)[self.axis]

    def front(self, value: Value) -> Tensor:
        return view(shape_of(value), self.buffer.__getitem__)


def lower_step(
    graph: Graph,
    prelude: Prelude,
    pairs: Mapping[str, str],
    capacity: int,
    options: Options,
    target: Target,
) -> tuple[Lowered, StepLayout]:
    assert graph.context.assumptions is not None
    example = graph.context.assumptions.example
    estimate = Estimate({size: max(count, _USUAL_PROMPT) for size, count in example.items()})
    methods = fast_methods(graph, options, target, estimate)
    estimate.expect_long(AttendedCaches(graph, Builder(methods)).lengths)
    inputs = {value.name: value for value in graph.inputs}
    outputs = {port.name: value for port, value in zip(graph.ports, graph.outputs, strict=True)}
    placed: set[Value] = set()
    kept = []
    for name, feeder in pairs.items():
        each = _candidate(inputs[name], outputs[feeder], capacity) if name in inputs else None
        if each:
            _place(Builder(methods), each, each.feeder, each.front(each.feeder))
        if each and each.homes and placed.isdisjoint(each.homes):
            kept.append(each)
            placed.update(each.homes)
    early: set[Value] = set()
    while True:
        build = _StepBuilder(methods, kept, early)
        lowered = build.lowered(graph, prelude, pairs, estimate)
        readers = {value for each in kept for value in _order_readers(each)}
        sound = [each for each in kept if each.stays and not each.is_refused]
        if sound == kept and readers <= early:
            return lowered
        kept, early = sound, early | readers


def _candidate(state: Value, feeder: Value, capacity: int) -> _Kept | None:
    if state.rank != feeder.rank or state.dtype != feeder.dtype or state.known is not None:
        return None
    sizes = list(zip(shape_of(state), shape_of(feeder), strict=True))
    changing = [at for at, (a, b) in enumerate(sizes) if a != b or not isinstance(a, int)]
    if len(changing) > 1:
        return None
    room, axis = shape_of(state), changing[0] if changing else None
    if axis is not None:
        held = room[axis]
        room = views.replaced(room, axis, max(capacity, held if isinstance(held, int) else 0))
    buffer = Buffer(require_native_type(state, "a state"), room, Role.CACHE, state.name)
    return _Kept(state, feeder, axis, buffer)


def _is_view(node: Node) -> bool:
    """Whether its results are parts of its first operand, which cost no pass over memory."""
    if node.op_type == "Gather":
        return node.input(1).shape == () and node.input(1).weights is not None
    is_plain = node.op_type in ("Slice", "Split", "Transpose", "Identity", "Expand")
    return is_plain or isinstance(definition(node), Reshaping)


def _place(build: Builder, kept: _Kept, value: Value, home: Tensor, depth: int = 0) -> bool:
    """Whether `value` is made from the old state. If by an update, it gets `home`."""
    source = value
    while source.producer and _is_view(source.producer):
        source = source.producer.input(0)
    node = value.producer
    if source is kept.state or node is None or value in kept.homes or depth > _LONGEST_CHAIN:
        return source is kept.state
    parts: list[tuple[Value, Tensor]] = []
    if node.op_type in SCATTERS:
        parts = [(node.input(0), home)] if node.get("reduction") != "mean" else []
    elif node.op_type == "Pad" and node.get("mode") == "constant":
        if all(before == 0 and dims.at_most(0, after) for before, after in Pad.margins(node)):
            parts = [(node.input(0), view(shape_of(node.input(0)), home.__getitem__))]
    elif not node.subgraphs:
        parts = list(parts_of(build, node, value, home))
    if found := any([_place(build, kept, *part, depth + 1) for part in parts]):  # noqa: C419
        kept.homes[value] = view(home.shape, home.__getitem__)  # One object for each.
    return found


def _order_readers(kept: _Kept) -> Iterator[Value]:
    """Put all that reads a state before what overwrites it. Gives their results."""
    for result in kept.overwriters:
        writer = result.producer
        assert writer is not None
        older = [x for x in writer.inputs if x in kept.homes]
        for value in older:
            assert value is not None and value.producer is not None
            older += (x for x in value.producer.inputs if x in kept.homes and x not in older)
        aliases = [kept.state, *filter(None, older)]
        for alias in aliases:
            for reader, slot in alias.uses:
                if not kept.homes.keys().isdisjoint(reader.outputs):
                    kept.is_refused |= slot > 0 and reader.op_type != "Concat"
                elif reader is reader.graph.sink:
                    kept.is_refused = True
                elif slot == 0 and _is_view(reader):
                    aliases += reader.outputs
                elif values := [y for y in reader.outputs if y.uses and y.content is None]:
                    kept.is_refused |= not put_before(reader, writer)
                    yield from values if not kept.is_refused else ()


def _address(load: Load) -> Dim:
    return dims.flat_index(load.position, load.tensor.shape)


class _StepBuilder(Builder):
    """One attempt at the program. It notes in each state what it finds out about it."""

    def __init__(self, methods: Methods, kept: list[_Kept], early: set[Value]) -> None:
        """The values in `early` are stored at once, so that they never come to be computed late."""
        super().__init__(methods)
        self.kept = kept
        self._owners = {home: (each, y) for each in kept for y, home in each.homes.items()}
        self._owner_of = {y: each for each in kept for y in each.homes}
        self.homes = {
            y: Buffer(require_native_type(y, "a value"), shape_of(y), Role.SCRATCH, y.name)
            for y in early
        } | {y: home for each in kept for y, home in each.homes.items()}
        self._records: dict[DType, tuple[Buffer, Buffer]] = {}
        offset = 0
        for each in kept:
            nbytes = int(dims.bounds(each.buffer.nbytes)[0])
            each.offset, offset = offset, offset + nbytes + -nbytes % ALIGNMENT

    def store(self, home: Tensor, source: Tensor) -> None:
        if home not in self._owners:
            return super().store(home, source)
        kept, value = self._owners[home]
        assert value.producer is not None
        is_scatter = value.producer.op_type in SCATTERS

        def place(at: Position) -> Load:
            load = home[at]
            assert isinstance(load, Load)
            return load

        for write in copies(source, place, self.origin, final=False):
            target, given = write.target, write.value
            shape = tuple(extent(at) if isinstance(at, Symbol) else 1 for at in write.axes)
            if any(load.tensor is kept.buffer for load, _ in loads([given])):
                if (
                    isinstance(given, Load)
                    and not given.args
                    and _address(given) == _address(target)
                ):
                    kept.stays = True
                elif not any(value.producer.context.at_most(size, 0) for size in shape):
                    kept.is_refused = True  # It would move, perhaps onto itself.
                continue
            adds = kept.axis is not None and dims.at_most(
                kept.lengths[0], target.position[kept.axis]
            )
            if not adds:
                self._save(kept, shape, write.axes, target, as_scalar(_address(target)))
            if is_scatter or not adds:
                kept.overwriters[value] = None
            self.items.append(write)
        return None

    def scattered(
        self, result: Value | None, base: Tensor, values: Tensor, place_of: Place, op: str
    ) -> Tensor:
        kept = self._owner_of.get(result) if result else None
        if not (kept and result and result.producer):
            return super().scattered(result, base, values, place_of, op)
        home, node = kept.homes[result], result.producer
        axes = fresh_axes(home.shape)
        element = home[axes]
        assert isinstance(element, Load)
        whole = _address(element)
        strides = [dims.stride(whole, at) if isinstance(at, Symbol) else 0 for at in axes]
        corner = dims.substitute(whole, {at: 0 for at in axes if isinstance(at, Symbol)})
        steps = dims.static(Symbol() if stride is None else stride for stride in strides)
        if steps is None:
            kept.is_refused = True
            return home

        def address(at: Position) -> Scalar:
            terms = list(zip(place_of(at), steps, strict=True))
            fixed = corner + dims.total(i * n for i, n in terms if not isinstance(i, Scalar))
            return sum((i * n for i, n in terms if isinstance(i, Scalar)), as_scalar(fixed))

        def cell(flat: Scalar) -> Load:  # The last index may stand for the whole address.
            return Load(kept.buffer, (*[0] * (kept.buffer.rank - 1), flat))

        self.store(home, base)
        kept.overwriters[result] = None
        shape = values.shape
        if (
            node.op_type == "TensorScatter"
            and node.get("mode") == "linear"
            and kept.axis is not None
        ):
            axis = node.get("axis") % home.rank
            if element.position[kept.axis] == axes[axis]:  # Later rows lie beyond what is held.
                shape = views.replaced(shape, axis, dims.minimum(shape[axis], kept.lengths[0]))
        flat = address(saved := fresh_axes(shape))
        self._save(kept, shape, saved, cell(flat), flat)
        self.update(values, lambda at: cell(address(at)), op)
        return home

    def _save(self, kept: _Kept, shape: Shape, axes: Position, old: Load, address: Scalar) -> None:
        """Add the elements that are about to be overwritten to the record of their type."""
        dtype = kept.buffer.dtype
        if dtype not in self._records:
            places, values = (Buffer(each, (0,), Role.CACHE, "<record>") for each in (INT64, dtype))
            self._records[dtype] = places, values
        numbers = address + (kept.offset // dtype.itemsize + 1), old
        for record, number in zip(self._records[dtype], numbers, strict=True):
            entry = Load(record, (record.shape[0] + dims.flat_index(axes, shape),))
            self.items.append(Write(axes, entry, number, self.origin, final=False))
            record.shape = (record.shape[0] + dims.product(shape),)

    def lowered(
        self, graph: Graph, prelude: Prelude, pairs: Mapping[str, str], estimate: Estimate
    ) -> tuple[Lowered, StepLayout]:
        kept, stale = {each.state: each for each in self.kept}, Symbol("stale", 2)
        buffers = {value: input_buffer(value) for value in graph.inputs if value not in kept}
        feeds = [buffers.get(value) for value in graph.inputs]
        derived = lower_prelude(prelude, self, feeds, stale, Role.CACHE)
        given = [kept[x].front(x) if x in kept else buffers[x] for x in graph.inputs]
        tensors = lower_graph(graph, self, [*given, *map(derived.__getitem__, graph.captures)])
        values = {port.name: y for port, y in zip(graph.ports, graph.outputs, strict=True)}
        inputs = {value.name: value for value in graph.inputs}
        replaced = {
            name: feeder
            for name, feeder in pairs.items()
            if inputs.get(name) not in (*kept, values[feeder])
            and not is_placeholder(shape_of(values[feeder]))
        }
        results = []
        for port, tensor in zip(graph.ports, tensors, strict=True):
            if port.name not in pairs.values() or port.name in replaced.values():
                self.origin = f'output "{port.name}"'
                results.append(Buffer(tensor.dtype, tensor.shape, Role.OUTPUT, port.name))
                self.store(results[-1], tensor)

        groups = list(dict.fromkeys(each.lengths for each in self.kept if each.axis is not None))
        before = Buffer(BOOL, (0, *(held for held, _ in groups), stale), Role.INPUT, LENGTHS)
        after = Buffer(BOOL, (0, *(length for _, length in groups)), Role.CACHE, LENGTHS)
        records = [buffer for pair in self._records.values() for buffer in pair]
        made = list(dict.fromkeys(derived.values()))
        caches = tuple(
            CachePlace(
                each.state.name,
                each.buffer.dtype,
                dims.static(each.buffer.shape) or (),
                each.axis,
                0 if each.axis is None else groups.index(each.lengths),
                each.offset,
            )
            for each in self.kept
        )
        assert graph.context.assumptions is not None
        lowered = Lowered(
            [prelude.graph, graph],
            self.items,
            [*buffers.values(), before],
            [*results, after, *records, *made, *(each.buffer for each in self.kept)],
            estimate,
            {**graph.context.assumptions.example, stale: 1},
        )
        counts = len(results), len(self._records), len(made)
        read = tuple(value.name for value in prelude.graph.inputs if value.uses)
        return lowered, StepLayout(*counts, caches, read, replaced)
