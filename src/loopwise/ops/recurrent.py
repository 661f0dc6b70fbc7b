"""RNN, GRU and LSTM. The input's projection runs over all steps at once; the rest is a loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from loopwise.graph import Dim, Node, TensorType, dims
from loopwise.graph.types import INT64
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, filled
from loopwise.kernel.reductions import contract
from loopwise.kernel.scalar import Scalar, apply, as_scalar, maximum, minimum, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.activations import ACTIVATIONS
from loopwise.ops.base import AxisLabels, Op, Tensors, Types, operator
from loopwise.ops.matmul import operand
from loopwise.ops.operands import fixed, require, require_shape, shape_of, unknown_shape
from loopwise.ops.reduction import converted
from loopwise.ops.rounded_products import halved, rounded_factors

Activation: TypeAlias = Callable[[Scalar], Scalar]

# Two directions share a loop, which overlaps their latencies, while their weights fit the L1 cache.
_SHARED_LOOP_SHARE = 1 / 3  # Of that cache, for each direction.
# An attribute of ours: the layer continues a longer one, so its states outlast an empty input.
CONTINUES = "continues"
DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_FUNCTIONS: dict[str, tuple[Callable[..., Scalar], tuple[str, ...]]] = {
    "sigmoid": (partial(apply, "sigmoid"), ()),
    "tanh": (partial(apply, "tanh"), ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, ("alpha", "beta")),
    "scaledtanh": (lambda x, alpha, beta: alpha * apply("tanh", x * beta), ("alpha", "beta")),
    **{
        name.lower(): ACTIVATIONS[name]
        for name in (
            "Relu",
            "LeakyRelu",
            "ThresholdedRelu",
            "HardSigmoid",
            "Elu",
            "Softsign",
            "Softplus",
        )
    },
}
_DEFAULTS = {
    "leakyrelu": (0.01,),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
    "thresholdedrelu": (1.0,),
}


def named_activations(
    node: Node, usual: Sequence[str], directions: int
) -> list[tuple[str, dict[str, float]]]:
    """The activations of all directions in turn, each with the numbers that it takes."""
    count = len(usual) * directions
    names = node.attributes.get("activations") or [*usual, *usual]
    require(len(names) >= count, f"it needs {count} activations")
    given = {key: list(node.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    named = []
    for name in map(str.lower, names[:count]):
        require(name in _FUNCTIONS, f'"{name}" is no activation')
        defaults = zip(_FUNCTIONS[name][1], _DEFAULTS.get(name, (1.0, 0.0)), strict=False)
        named.append((name, {k: given[k].pop(0) if given[k] else number for k, number in defaults}))
    return named


@dataclass(slots=True)
class Cell:
    """One direction of a recurrent layer. Positions are [batch, unit]."""

    node: Node
    build: Builder
    inputs: Tensor  # [time, batch, gates * units]: the projected input and its biases.
    recurrence: Tensor  # [gates * units, units]
    recurrent_bias: Tensor  # [gates * units]
    peepholes: Tensor | None  # [3 * units]
    activations: Sequence[Activation]

    def unit(self, gate: int, at: Position) -> Dim:
        return gate * self.recurrence.shape[1] + at[1]

    def product(self, state: Tensor, gate: int) -> Tensor:
        """The state times the recurrent weights of one gate."""
        return self.build.compute(
            state.shape,
            lambda at: contract(
                state.shape[1:],
                lambda k: (state[at[0], *k], self.recurrence[self.unit(gate, at), *k]),
            ),
        )

    def gate(
        self, gate: int, function: int, time: Dim, addend: Callable[[Position], Scalar]
    ) -> Tensor:
        """The activation of a gate's input plus `addend`."""

        def element(at: Position) -> Scalar:
            total = self.inputs[time, at[0], self.unit(gate, at)] + addend(at)
            if (bound := self.node.get("clip")) is not None:
                total = minimum(maximum(total, -bound), bound)
            return self.activations[function](total)

        return self.build.compute((self.inputs.shape[1], self.recurrence.shape[1]), element)


class Recurrent(Op):
    gates = 1
    states = 1
    default_activations: tuple[str, ...] = ("Tanh",)

    def step(self, cell: Cell, time: Dim, states: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def late_bias(self, node: Node) -> int:
        """How many gates, at the end, add their recurrent bias inside the step."""
        return 0

    @staticmethod
    def directions(node: Node) -> tuple[bool, ...]:
        """For each direction, whether it runs backwards."""
        require(node.get("direction") in DIRECTIONS, f'"{node.get("direction")}" is no direction')
        return DIRECTIONS[node.get("direction")]

    def activations(self, node: Node) -> list[Activation]:
        named = named_activations(node, self.default_activations, len(self.directions(node)))
        return [partial(_FUNCTIONS[name][0], **numbers) for name, numbers in named]

    def infer(self, node: Node) -> Types:
        x, count = node.input(0), len(self.directions(node))
        self.activations(node)
        is_batch_first = node.get("layout", 0)
        shape = unknown_shape(3) if x.shape is None else shape_of(x, 3)
        steps, batch = shape[1::-1] if is_batch_first else shape[:2]
        units = node.get("hidden_size") or shape_of(node.input(2), 3)[2]
        state = (batch, count, units) if is_batch_first else (count, batch, units)
        rows = self.gates * units
        weights = [(count, rows, shape[2]), (count, rows, units), (count, 2 * rows), (batch,)]
        expected = [*weights, state, state, (count, 3 * units)]
        for value, wanted in zip(node.inputs[1:], expected, strict=False):
            require_shape(node, value, wanted)
        sequence = (batch, steps, count, units) if is_batch_first else (steps, *state)
        return [TensorType(x.dtype, each) for each in (sequence, state, state)]

    def axis_labels(self, node: Node) -> AxisLabels:
        pair = ["batch", None] if node.get("layout", 0) else [None, "batch"]
        state = [*pair, None]
        sequence = [*state, None] if node.get("layout", 0) else [None, *state]
        operands = [state, (), (), (), ["batch"], state, state]
        words = "runs backwards through", "Use a forward recurrence"
        return AxisLabels(operands, [sequence, state], *words)

    def lower(self, node: Node, build: Builder, x: Tensor, *given: Tensor | None) -> Tensors:
        rest = [tensor and operand(build, tensor) for tensor in (*given, *[None] * 5)]
        lengths, initial = rest[3], rest[4 : 4 + self.states]
        source = operand(build, x)
        if node.get("layout", 0):
            source = views.transpose(build, source, (1, 0, 2))
            initial = [state and views.transpose(build, state, (1, 0, 2)) for state in initial]
        if lengths:
            limit = as_scalar(source.shape[0])
            build.forbid(
                lengths.shape,
                lambda at: (lengths[at] < 0) | (lengths[at].to(INT64) > limit),
                f"{node} is given a length beyond its input's in {node.input(4)}.",
            )
        backwards = self.directions(node)
        cells = [self._cell(node, build, source, rest, index) for index in range(len(backwards))]
        empty = filled((source.shape[1], cells[0].recurrence.shape[1]), 0, source.dtype)
        runs = [
            _Direction(
                cell, flag, [views.pick(build, s, 0, index) if s else empty for s in initial]
            )
            for index, (cell, flag) in enumerate(zip(cells, backwards, strict=True))
        ]
        room = int(_SHARED_LOOP_SHARE * build.methods.target.caches.l1) // 4
        shares_loop = dims.at_most(dims.product(cells[0].recurrence.shape), room)
        for group in [runs] if shares_loop else [[run] for run in runs]:
            self._run(build, group, lengths)
        steps = source.shape[0]
        may_be_empty = lengths is not None or not dims.at_most(1, steps)
        if may_be_empty and any(initial) and not node.get(CONTINUES):
            for run in runs:
                run.states = [_zero_if_empty(build, each, lengths, steps) for each in run.states]
        results = [_stack(build, [run.sequence for run in runs if run.sequence], 1)]
        results += [_stack(build, [run.states[i] for run in runs], 0) for i in range(self.states)]
        if node.get("layout", 0):
            perms = [(2, 0, 1, 3), (1, 0, 2), (1, 0, 2)]
            results = [views.transpose(build, *pair) for pair in zip(results, perms, strict=False)]
        return [converted(build, result, x.dtype) for result in results]

    def _cell(
        self, node: Node, build: Builder, x: Tensor, operands: list[Tensor | None], direction: int
    ) -> Cell:
        weights, recurrence, bias, peepholes = (
            tensor and views.pick(build, tensor, 0, direction)
            for tensor in (*operands[:3], operands[6])
        )
        assert weights is not None
        assert recurrence is not None
        rows, units = recurrence.shape[0], fixed(recurrence.shape[1])
        both = bias or filled((2 * rows,), 0, x.dtype)
        early = rows - self.late_bias(node) * units

        def input_bias(at: Position) -> Scalar:
            is_early = as_scalar(at[0]) < as_scalar(early)
            return both[at] + select(is_early, both[at[0] + rows,], 0)

        folded = build.compute((rows,), input_bias)
        uses = rows, x.shape[0] * x.shape[1]
        frames, filters, product = rounded_factors(build, (x, weights), (2, 1), uses)
        inputs = build.compute(
            (*x.shape[:2], rows),
            lambda at: (
                contract(
                    frames.shape[2:], lambda k: (frames[*at[:2], *k], filters[at[2], *k]), product
                )
                + folded[at[2:]]
            ),
        )
        count = len(self.default_activations)
        activations = self.activations(node)[direction * count :][:count]
        late = views.cut(build, both, 0, rows, rows)
        return Cell(node, build, inputs, halved(build, recurrence), late, peepholes, activations)

    def _run(self, build: Builder, runs: list["_Direction"], lengths: Tensor | None) -> None:
        steps = runs[0].cell.inputs.shape[0]

        def body(step: Dim, states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            advanced, results = [], []
            for index, run in enumerate(runs):
                time = steps - 1 - step if run.is_backward else step
                old = states[index * self.states :][: self.states]
                new = self.step(run.cell, time, old)
                results.append(_within(build, lengths, time, new[0], None))
                advanced += [
                    _within(build, lengths, time, *pair) for pair in zip(new, old, strict=True)
                ]
            return advanced, results

        last, sequences = build.loop(steps, [s for run in runs for s in run.states], body)
        for index, (run, sequence) in enumerate(zip(runs, sequences, strict=True)):
            run.states = last[index * self.states :][: self.states]
            run.sequence = views.flip(build, sequence, 0) if run.is_backward else sequence


@dataclass(slots=True)
class _Direction:
    cell: Cell
    is_backward: bool
    states: list[Tensor]
    sequence: Tensor | None = None


def _within(
    build: Builder, lengths: Tensor | None, time: Dim, new: Tensor, old: Tensor | None
) -> Tensor:
    """`new` for the sequences that reach `time`; `old`, or zero, for those that have ended."""
    if lengths is None:
        return new
    return build.compute(
        new.shape,
        lambda at: select(
            as_scalar(time) < lengths[at[:1]].to(INT64), new[at], old[at] if old else 0
        ),
    )


def _zero_if_empty(build: Builder, state: Tensor, lengths: Tensor | None, steps: Dim) -> Tensor:
    """A sequence of no frames ends in zeros and not in its initial state, as in ONNX Runtime."""

    def element(at: Position) -> Scalar:
        length = lengths[at[:1]].to(INT64) if lengths else as_scalar(steps)
        return select(length > 0, state[at], 0)

    return build.compute(state.shape, element)


def _stack(build: Builder, tensors: list[Tensor], axis: int) -> Tensor:
    shape = (*tensors[0].shape[:axis], 1, *tensors[0].shape[axis:])
    return views.concatenate(build, [views.reshape(build, each, shape) for each in tensors], axis)


@operator()
class RNN(Recurrent):
    def step(self, cell: Cell, time: Dim, states: Sequence[Tensor]) -> list[Tensor]:
        return [cell.gate(0, 0, time, cell.product(states[0], 0).__getitem__)]


@operator()
class GRU(Recurrent):
    gates = 3
    default_activations = ("Sigmoid", "Tanh")

    def late_bias(self, node: Node) -> int:
        return int(bool(node.get("linear_before_reset")))

    def step(self, cell: Cell, time: Dim, states: Sequence[Tensor]) -> list[Tensor]:
        (old,), build = states, cell.build
        update, reset = (cell.gate(g, 0, time, cell.product(old, g).__getitem__) for g in (0, 1))
        if self.late_bias(cell.node):
            linear, bias = cell.product(old, 2), cell.recurrent_bias
            new = cell.gate(
                2, 1, time, lambda at: reset[at] * (linear[at] + bias[cell.unit(2, at),])
            )
        else:
            masked = build.compute(old.shape, lambda at: reset[at] * old[at])
            new = cell.gate(2, 1, time, cell.product(masked, 2).__getitem__)
        return [
            build.compute(old.shape, lambda at: (1 - update[at]) * new[at] + update[at] * old[at])
        ]


@operator()
class LSTM(Recurrent):
    gates = 4
    states = 2
    default_activations = ("Sigmoid", "Tanh", "Tanh")

    def step(self, cell: Cell, time: Dim, states: Sequence[Tensor]) -> list[Tensor]:
        (hidden, old), build, peepholes = states, cell.build, cell.peepholes

        def gate(index: int, memory: Tensor) -> Tensor:
            """Gates 0, 1 and 2 are input, output and forget."""
            product = cell.product(hidden, index)
            if peepholes is None:
                return cell.gate(index, 0, time, product.__getitem__)
            return cell.gate(
                index,
                0,
                time,
                lambda at: product[at] + peepholes[cell.unit(index, at),] * memory[at],
            )

        admit = gate(0, old)
        is_coupled = cell.node.get("input_forget")
        keep = build.compute(old.shape, lambda at: 1 - admit[at]) if is_coupled else gate(2, old)
        news = cell.gate(3, 1, time, cell.product(hidden, 3).__getitem__)
        memory = build.compute(old.shape, lambda at: keep[at] * old[at] + admit[at] * news[at])
        emit = gate(1, memory)
        squash = cell.activations[2]
        return [build.compute(old.shape, lambda at: emit[at] * squash(memory[at])), memory]
