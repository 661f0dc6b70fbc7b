"""Sees through a `while` loop that only counts: `j = 0; while j < T: ...; j += 1`."""

from functools import reduce

import numpy as np

from loopwise.graph import Context, Dim, Node, Symbol, Value, dims
from loopwise.ops.inference import infer_subgraph
from loopwise.ops.loops import LoopParts, origin_of_copy

_NO_LIMIT = 1 << 31  # Exporters spell "no limit" as the largest int32 or int64.
_EXACT_FLOAT = (1 << 24) - 1
# For each comparison: the slot of its larger side, and whether equality passes.
_COMPARISONS = {"Less": (1, 0), "LessOrEqual": (1, 1), "Greater": (0, 0), "GreaterOrEqual": (0, 1)}


def number_in(value: Value) -> Dim | None:
    """The one integer that `value` is known to hold."""
    content = value.content
    if content is None or content.size != 1 or value.dtype not in ("int32", "int64"):
        return None
    number: Dim = content.reshape(-1).tolist()[0]
    return number


def assume_number(value: Value, number: Dim) -> None:
    """Inference then follows `number` as it does a size, and so finds what is linear in it."""
    value.known = np.array(number, object).reshape(dims.static(value.shape))


def progression(state: Value, update: Value, initial: Value) -> tuple[Dim, int] | None:
    """The first value and the increment of a state that only counts."""
    node, first = origin_of_copy(update).producer, number_in(initial)
    if node is None or node.op_type not in ("Add", "Sub") or not node.schema or first is None:
        return None
    for slot in (0, 1) if node.op_type == "Add" else (0,):
        increment = number_in(node.input(1 - slot))
        is_same = origin_of_copy(node.input(slot)) is state and update.rank == initial.rank
        if is_same and isinstance(increment, int) and increment:
            return first, increment if node.op_type == "Add" else -increment
    return None


def derived_steps(node: Node) -> Dim | None:
    """How many steps a Loop takes, if its condition only compares counters with sizes."""
    parts, context = LoopParts.of(node), node.context
    if parts.condition is None:
        return None
    body, step = parts.body.clone(context), Symbol("step")
    assume_number(body.inputs[0], step)
    for state, update, first in zip(body.inputs[2:], body.outputs[1:], parts.initial, strict=False):
        if found := progression(state, update, first):
            assume_number(state, found[0] + found[1] * step)
        elif origin_of_copy(update) is state and (bound := number_in(first)) is not None:
            assume_number(state, bound)  # TensorFlow passes even the limit on from step to step.
    infer_subgraph(node, body)
    counts = []
    for margin in _margins(body.outputs[0], body.inputs[1], step) or ():
        fall = dims.stride(-margin, step)
        if not isinstance(fall, int) or fall < 1:
            return None
        counts.append(dims.ceil_div(dims.substitute(margin, {step: 0}), fall) + 1)
    if not counts:
        return None
    steps, entry = reduce(dims.minimum, counts), _margins(parts.condition, None, step)
    # The first step is tested outside. That must agree with the test inside.
    if entry is None or not context.at_most(0, steps):
        return None
    if not all(_agree(context, margin, steps) for margin in entry or [1]):
        return None
    if parts.limit is None:
        return steps
    limit = number_in(parts.limit)
    if limit is None:
        return None
    is_beyond = isinstance(limit, int) and limit >= _NO_LIMIT - 1 and not isinstance(steps, int)
    return steps if is_beyond else dims.minimum(steps, dims.maximum(limit, 0))


def _agree(context: Context, margin: Dim, steps: Dim) -> bool:
    """Whether both are positive or neither is."""
    return margin == steps or (context.at_most(1, margin) and context.at_most(1, steps))


def _compared(node: Node, step: Symbol) -> list[Dim | None]:
    """TensorFlow compares integers as floats. That is exact if one of them is not too large."""
    sides = [node.input(0), node.input(1)]
    if sides[0].dtype != "float32":
        return list(map(number_in, sides))
    numbers = list(map(_whole_number_in, sides))
    fixed = (n for n in numbers if n is not None and step not in dims.symbols(n))
    at_most = node.context.at_most
    is_exact = any(at_most(-_EXACT_FLOAT, n) and at_most(n, _EXACT_FLOAT) for n in fixed)
    return numbers if is_exact else [None, None]


def _whole_number_in(real: Value) -> Dim | None:
    if real.array is not None and real.array.size == 1:
        number = real.array.item()
        return int(number) if number.is_integer() and abs(number) <= _EXACT_FLOAT else None
    node = origin_of_copy(real).producer
    return number_in(node.input(0)) if node and node.schema and node.op_type == "Cast" else None


def _margins(condition: Value, truth: Value | None, step: Symbol) -> list[Dim] | None:
    """Numbers that are all positive exactly when `condition` holds."""
    margins: list[Dim] = []
    pending, seen = [condition], set()
    while pending:
        value = origin_of_copy(pending.pop())
        node = value.producer
        if value in seen or value is truth or (value.array is not None and value.array.all()):
            continue
        seen.add(value)
        if node is None or not node.schema:
            return None
        if node.op_type == "And" or (node.op_type == "Cast" and node.input(0).dtype == "bool"):
            pending += [each for each in node.inputs if each]
            continue
        larger, slack = _COMPARISONS.get(node.op_type, (None, 0))
        if larger is None:
            return None
        sides = _compared(node, step)
        high, low = sides[larger], sides[1 - larger]
        if high is None or low is None:
            return None
        margins.append(high - low + slack)
    return margins
