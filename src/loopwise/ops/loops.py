"""Scan and Loop: a body that runs once for each step, with states carried from one to the next."""

from collections.abc import Sequence
from typing import NamedTuple

from loopwise import limits
from loopwise.errors import ModelError
from loopwise.graph import Dim, Graph, Node, Shape, Symbol, TensorType, Value, dims
from loopwise.graph.types import BOOL, INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, filled, view
from loopwise.kernel.early_exit import loop_while
from loopwise.kernel.scalar import Scalar, as_scalar, maximum, select
from loopwise.kernel.tensors import Load, Position, Tensor
from loopwise.ops.base import Op, Tensors, Types, operator
from loopwise.ops.inference import infer_graph, infer_subgraph
from loopwise.ops.lowering import lower_graph, require_native_type
from loopwise.ops.operands import agree, axis_index, require, require_single, shape_of

# An attribute of ours: the Loop's results have room for its limit, however early it ends.
PADDED = "padded"


class ScanAxis(NamedTuple):
    """How a Scan moves along one of its sequences. The axis may count from the end."""

    axis: int
    is_backward: bool


class ScanParts(NamedTuple):
    body: Graph
    initial: list[Value]
    sequences: list[Value]
    reads: list[ScanAxis]
    writes: list[ScanAxis]

    @staticmethod
    def of(node: Node) -> "ScanParts":
        """In opset 8, the tracks are those of one member of the batch."""
        body, count = node.get("body"), node.get("num_scan_inputs")
        given = [value for value in node.operands[node.version < 9 :] if value]
        require(0 < count <= len(given), f"it cannot scan {count} of its inputs")
        require(len(body.inputs) == len(given), "its body's inputs are not its own")
        require(len(body.outputs) == len(node.outputs), "its body's outputs are not its own")
        states = len(given) - count
        require(states <= len(node.outputs), "its body gives fewer states than it takes")
        reads, writes = _tracks(node, "input", count), len(node.outputs) - states
        return ScanParts(
            body, given[:states], given[states:], reads, _tracks(node, "output", writes)
        )


def _tracks(node: Node, side: str, count: int) -> list[ScanAxis]:
    name = "directions" if node.version < 9 and side == "input" else f"scan_{side}_directions"
    axes = node.get(f"scan_{side}_axes") or (0,) * count
    directions = node.get(name) or (0,) * count
    require(len(axes) == len(directions) == count, f"it needs one axis and direction per {side}")
    require(set(directions) <= {0, 1}, "its directions must be 0 or 1")
    return [ScanAxis(axis, bool(flag)) for axis, flag in zip(axes, directions, strict=True)]


def _receive(inner: Value, outer: Value, shape: Shape | None) -> None:
    """Type an input of a body. Its elements change from step to step."""
    inner.dtype = inner.dtype if outer.dtype is None else outer.dtype
    inner.shape, inner.weights, inner.known = shape, None, None


def _stacked(frame: Value, axis: int, count: Dim) -> Shape | None:
    if frame.shape is None:
        return None
    axis = axis_index(axis, len(frame.shape) + 1)
    return (*frame.shape[:axis], count, *frame.shape[axis:])


def _require_same_type(old: Value, new: Value) -> None:
    is_typed = old.dtype is not None and new.dtype is not None
    require(not is_typed or old.dtype == new.dtype, f"its state {old} becomes {new}")


def _respelled(tensors: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """Sizes that are only assumed to be equal get one spelling."""
    return [
        tensor if tensor.shape == model.shape else view(model.shape, tensor.__getitem__)
        for tensor, model in zip(tensors, like, strict=True)
    ]


@operator()
class Scan(Op):
    def infer(self, node: Node) -> Types:
        body, initial, sequences, reads, writes = ScanParts.of(node)
        lead = int(node.version < 9)  # The batch axis of opset 8.
        for inner, outer in zip(body.inputs, initial, strict=False):
            _receive(inner, outer, outer.shape and outer.shape[lead:])
        lengths: list[Dim] = []
        for inner, outer, track in zip(body.inputs[len(initial) :], sequences, reads, strict=True):
            frame = None
            if outer.shape is not None:
                shape = shape_of(outer, at_least=lead + 1)[lead:]
                axis = axis_index(track.axis, len(shape))
                frame = views.replaced(shape, axis)
                lengths.append(shape[axis])
            _receive(inner, outer, frame)
        count = lengths[0] if lengths else Symbol()
        for length in lengths[1:]:
            count = agree(node, count, length, "the lengths of its sequences")
        infer_subgraph(node, body)
        for old, new in zip(body.inputs[: len(initial)], body.outputs, strict=False):
            _require_same_type(old, new)
            if old.shape is not None and new.shape is not None:
                for pair in zip(old.shape, shape_of(new, len(old.shape)), strict=True):
                    agree(node, *pair, f"the sizes of {old} before and after a step")
        batch = self._batch(node) if lead else ()
        types = [value.type for value in initial]
        for frame_value, track in zip(body.outputs[len(initial) :], writes, strict=True):
            stack = _stacked(frame_value, track.axis, count)
            types.append(TensorType(frame_value.dtype, stack and (*batch, *stack)))
        return types

    @staticmethod
    def _batch(node: Node) -> Shape:
        sizes = [shape_of(v, at_least=1)[0] for v in node.operands if v and v.shape is not None]
        for size in sizes[1:]:
            agree(node, sizes[0], size, "the batch sizes of its inputs")
        return (sizes[0] if sizes else Symbol(),)

    def lower(self, node: Node, build: Builder, *operands: Tensor | None) -> Tensors:
        parts = ScanParts.of(node)
        given = [tensor for tensor in operands[node.version < 9 :] if tensor]
        states, end = len(parts.initial), len(parts.body.inputs)
        if node.version < 9:
            return _lower_batched_scan(node, build, operands[0], given[:end], given[end:])
        sequences = [
            _in_step_order(build, tensor, track)
            for tensor, track in zip(given[states:end], parts.reads, strict=True)
        ]

        def body(step: Dim, old: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            frames = [views.pick(build, sequence, 0, step) for sequence in sequences]
            results = lower_graph(parts.body, build, [*old, *frames, *given[end:]])
            return _respelled(results[:states], old), results[states:]

        last, stacks = build.loop(sequences[0].shape[0], given[:states], body)
        for stack, track in zip(stacks, parts.writes, strict=True):
            ordered = views.flip(build, stack, 0) if track.is_backward else stack
            perm = list(range(1, stack.rank))
            perm.insert(track.axis % stack.rank, 0)
            last.append(views.transpose(build, ordered, perm) if perm[0] else ordered)
        return last


def _in_step_order(build: Builder, sequence: Tensor, track: ScanAxis) -> Tensor:
    axis = track.axis % sequence.rank
    if axis:
        others = [each for each in range(sequence.rank) if each != axis]
        sequence = views.transpose(build, sequence, [axis, *others])
    return views.flip(build, sequence, 0) if track.is_backward else sequence


def _lower_batched_scan(
    node: Node, build: Builder, lengths: Tensor | None, given: list[Tensor], captures: list[Tensor]
) -> list[Tensor]:
    """Opset 8: a loop over the batch around the loop over time. Results past a length are zero."""
    parts = ScanParts.of(node)
    states = len(parts.initial)
    batch, count = given[states].shape[:2]
    if lengths:
        build.forbid(
            lengths.shape,
            lambda at: (lengths[at] < 0) | (lengths[at] > as_scalar(count)),
            f"{node} is given a length beyond its inputs' in {node.input(0)}.",
        )
    tables = [build.addressable(tensor) for tensor in given[states:]]

    def run_member(member: Dim, _: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        length = lengths[member,] if lengths else as_scalar(count)

        def read(table: Tensor, track: ScanAxis, step: Dim) -> Tensor:
            time: Dim | Scalar = count - 1 - step if track.is_backward else step
            if track.is_backward and lengths:
                time = maximum(length - as_scalar(step + 1), 0)
            return build.compute(table.shape[2:], lambda at: Load(table, (member, time, *at)))

        def within(step: Dim, new: Tensor, old: Tensor | None) -> Tensor:
            def element(at: Position) -> Scalar:
                return select(as_scalar(step) < length, new[at], old[at] if old else 0)

            return build.compute((old or new).shape, element)

        def body(step: Dim, old: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            frames = [read(*pair, step) for pair in zip(tables, parts.reads, strict=True)]
            results = lower_graph(parts.body, build, [*old, *frames, *captures])
            kept = [within(step, *pair) for pair in zip(results, old, strict=False)]
            return kept, [within(step, result, None) for result in results[states:]]

        initial = [views.pick(build, state, 0, member) for state in given[:states]]
        last, stacks = build.loop(count, initial, body)
        return [], last + stacks

    return build.loop(batch, [], run_member)[1]


class LoopParts(NamedTuple):
    body: Graph
    limit: Value | None
    condition: Value | None
    initial: list[Value]

    @staticmethod
    def of(node: Node) -> "LoopParts":
        body, initial = node.get("body"), [value for value in node.operands[2:] if value]
        require(len(body.inputs) == len(initial) + 2, "its body's inputs are not its own")
        require(len(body.outputs) == len(node.outputs) + 1, "its body's outputs are not its own")
        require(len(initial) <= len(node.outputs), "its body gives fewer states than it takes")
        return LoopParts(body, node.optional(0), node.optional(1), initial)

    @property
    def is_counted(self) -> bool:
        """Whether only the limit can end the loop."""
        return self.runs_to_limit and (self.condition is None or _is_true(self.condition))

    @property
    def runs_to_limit(self) -> bool:
        """Whether it does so once it has started."""
        again = origin_of_copy(self.body.outputs[0])
        return self.limit is not None and (again is self.body.inputs[1] or _is_true(again))

    @property
    def steps(self) -> Dim | None:
        """The number of steps, if it does not depend on data."""
        return self.most if self.is_counted else None

    @property
    def most(self) -> Dim | None:
        """The limit, if there is one that does not depend on data."""
        content = self.limit.content if self.limit else None
        return None if content is None or content.size != 1 else dims.maximum(content.item(), 0)


def origin_of_copy(value: Value) -> Value:
    while value.producer and value.producer.op_type == "Identity" and value.producer.schema:
        value = value.producer.input(0)
    return value


def _is_true(value: Value) -> bool:
    return value.array is not None and value.array.size == 1 and bool(value.array.all())


@operator("Loop")
class WhileLoop(Op):
    def infer(self, node: Node) -> Types:
        parts = LoopParts.of(node)
        body, states = parts.body, parts.body.inputs[2:]
        for inner, outer, dtype in zip(body.inputs, parts[1:3], (INT64, BOOL), strict=False):
            if isinstance(outer, Value) and outer.shape is not None:
                agree(
                    node, dims.product(outer.shape), 1, f"the number of elements in {outer} and 1"
                )
            inner.dtype, inner.weights, inner.known = dtype, None, None
            inner.shape = _declared_single(inner)
        for inner, outer in zip(states, parts.initial, strict=True):
            _receive(inner, outer, outer.shape)
        try:
            changing = _settle_states(node, body, node.captures)
        except ModelError:
            if parts.steps != 0:
                raise
            # The body never runs, and need not fit empty sequences. Its frames still have shapes.
            changing = _settle_states(node, body, list(map(not_empty, node.captures)))
        if isinstance(parts.steps, int):
            limits.TRIPS.check(node, parts.steps)
        count = parts.most if node.get(PADDED) else parts.steps
        count = Symbol() if count is None else count
        again = body.outputs[0]
        require(
            again.dtype is None or again.dtype == BOOL, f"its condition {again} is not a boolean"
        )
        require_single(node, again)
        finals = [value.type for value in states]
        stacks = [
            TensorType(v.dtype, _stacked(v, 0, count)) for v in body.outputs[len(states) + 1 :]
        ]
        return [_without(each, changing) for each in finals + stacks]

    def lower(self, node: Node, build: Builder, *operands: Tensor | None) -> Tensors:
        parts = LoopParts.of(node)
        given, states = [tensor for tensor in operands[2:] if tensor], len(parts.initial)
        counter, flag = (shape_of(value) for value in parts.body.inputs[:2])
        if parts.steps == 0:
            empty = [(shape_of(v), require_native_type(v, node)) for v in node.outputs[states:]]
            return given[:states] + [filled(shape, 0, dtype) for shape, dtype in empty]
        limit, condition = (*operands[: len(node.operands)], None, None)[:2]

        def body(step: Dim, old: Sequence[Tensor]) -> tuple[Scalar, list[Tensor], list[Tensor]]:
            number = view(counter, lambda _: as_scalar(step))
            truth = view(flag, lambda _: as_scalar(1, BOOL))
            again, *results = lower_graph(parts.body, build, [number, truth, *old, *given[states:]])
            return allowed(again, step + 1), _respelled(results[:states], old), results[states:]

        def allowed(wish: Tensor | None, step: Dim) -> Scalar:
            goes_on = _only_element(wish) if wish else as_scalar(1, BOOL)
            return goes_on & (as_scalar(step) < _only_element(limit)) if limit else goes_on

        if parts.steps is not None:
            last, stacks = build.loop(parts.steps, given[:states], lambda *step: body(*step)[1:])
        else:
            last, stacks = loop_while(
                build, allowed(condition, 0), parts.most, given[:states], body
            )
        return last + stacks


def _only_element(tensor: Tensor) -> Scalar:
    return tensor[(0,) * tensor.rank]


def _declared_single(value: Value) -> Shape:
    """A body may take its counter and its condition as scalars or as vectors of one element."""
    return (1,) if value.origin is not None and value.origin.type.tensor_type.shape.dim else ()


def not_empty(value: Value) -> Value:
    """What a body that never runs is taken to read, so that its shapes can be inferred."""
    if value.shape is None or 0 not in value.shape:
        return value
    return Value(value.name, value.dtype, tuple(size or 1 for size in value.shape))


def _settle_states(node: Node, body: Graph, captures: list[Value]) -> set[Symbol]:
    """Infer a Loop's body until the shapes of its states hold. Gives the sizes that vary."""
    changing: set[Symbol] = set()
    for inner, outer in zip(body.captures, captures, strict=True):
        inner.learn_from(outer)
    while True:
        infer_graph(body)
        is_settled = True
        for old, new in zip(body.inputs[2:], body.outputs[1:], strict=False):
            _require_same_type(old, new)
            shape = None
            if old.shape is not None and new.shape is not None and old.rank == new.rank:
                shape = tuple(
                    before if before in changing or node.context.equal(before, after) else Symbol()
                    for before, after in zip(old.shape, new.shape, strict=True)
                )
                changing.update(d for d in set(shape) - set(old.shape) if isinstance(d, Symbol))
            is_settled &= shape == old.shape
            old.shape = shape
        if is_settled:
            return changing


def _without(found: TensorType, changing: set[Symbol]) -> TensorType:
    """Sizes that vary from step to step mean nothing outside the body."""
    shape = found.shape and tuple(
        Symbol() if dims.symbols(dim) & changing else dim for dim in found.shape
    )
    return TensorType(found.dtype, shape)
