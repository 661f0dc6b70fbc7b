"""Decides whether a stream may flush denormals to zero, which keeps silence as fast as sound.

    Log(x * x + 1e-10)    may: what flushing takes from the square is lost in the sum anyway
    Log(x * x + 1e-40)    may not

Each value gets `Magnitudes`. An operator that has no rule here may magnify anything.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from loopwise.graph import Dim, Graph, Node, Value
from loopwise.ops import definition
from loopwise.ops.recurrent import Recurrent
from loopwise.streaming import magnitudes as sizes
from loopwise.streaming.linear_loops import largest_response
from loopwise.streaming.magnitudes import FLAG, ROUNDING, SIGNAL, TINY, WHOLE, Magnitudes

_NEGLIGIBLE = 2.0**-40  # A loss that is eight orders of magnitude inside the bound on results.
_STEPS = 2.0**30  # Over which a recurrence may pile up losses, and the terms of an open sum.
_LONGEST_TRANSFORM = 2.0**20
_ROUNDS = 4  # For a loss to pass from one state of a loop to the next.

# Takes the node and the magnitudes of its operands, with None for those that are left out.
Rule: TypeAlias = Callable[..., Magnitudes | Sequence[Magnitudes]]


class _MayShow(Exception):
    """Flushing may change a result."""


def may_flush_denormals(graph: Graph) -> bool:
    """Whether no output can show it. `graph` covers all time, with any state inside its loops."""
    try:
        _follow(graph, [_fed(value) for value in graph.inputs])
    except _MayShow:
        return False
    return True


def _is_float(value: Value) -> bool:
    return value.dtype is None or value.dtype.kind not in "biu"


def _fed(value: Value) -> Magnitudes:
    return _as_type(value, SIGNAL)


def _as_type(value: Value, bounds: Magnitudes) -> Magnitudes:
    if not _is_float(value):
        return FLAG if value.dtype == np.bool_ else WHOLE
    if value.dtype == np.float16:  # Its denormals are normal in float32, and are never flushed.
        return bounds._replace(loss=0, least=2.0**-24, may_be_zero=True)
    return bounds


def _follow(graph: Graph, given: Sequence[Magnitudes]) -> list[Magnitudes]:
    """The magnitudes of the outputs, from those of the inputs and then the captures."""
    known = dict(zip([*graph.inputs, *graph.captures], given, strict=True))

    def of(value: Value) -> Magnitudes:
        if value not in known:
            if (array := value.array) is None or array.dtype.kind not in "biuf":
                raise _MayShow
            known[value] = sizes.of_constant(array)
        return known[value]

    for node in graph.nodes():
        if all(value.weights for value in node.outputs):
            continue
        results = _rule(node)(node, *(of(value) if value else None for value in node.inputs))
        listed = [results] * len(node.outputs) if isinstance(results, Magnitudes) else results
        for value, bounds in zip(node.outputs, listed, strict=False):
            _require(bounds.loss <= _NEGLIGIBLE)
            known[value] = _as_type(value, bounds.tempered())
    return list(map(of, graph.outputs))


def _require(condition: object) -> None:
    if not condition:
        raise _MayShow


def _rule(node: Node) -> Rule:
    op = definition(node)
    _require(op)
    if not node.subgraphs and not any(_is_float(v) for v in (*node.inputs, *node.outputs) if v):
        return lambda *_: WHOLE
    if isinstance(op, Recurrent):
        return _recurrent_layer
    if op and op.moves_data:
        return _moved
    _require(node.op_type in _RULES)
    return _RULES[node.op_type]


def _moved(node: Node, *operands: Magnitudes | None) -> Magnitudes:
    pairs = zip(node.inputs, operands, strict=True)
    floats = [bounds for value, bounds in pairs if value and bounds and _is_float(value)]
    return sizes.either(*floats) if floats else WHOLE


def _filled(node: Node, *operands: Magnitudes | None) -> Magnitudes:
    """Moves elements, and puts zeros or its attribute among them."""
    _require(node.get("reduction", "none") == "none")
    fill = sizes.of_constant(
        np.asarray(getattr(node.get("value", 0), "array", node.get("value", 0)))
    )
    has_operands = any(value and _is_float(value) for value in node.inputs)
    return sizes.either(fill, _moved(node, *operands)) if has_operands else fill


def _count(shape: Sequence[Dim] | None) -> float:
    fixed = [size for size in shape or () if isinstance(size, int)]
    return math.prod(fixed) * (1 if shape is not None and len(fixed) == len(shape) else _STEPS)


def _constant(number: float) -> Magnitudes:
    return sizes.of_constant(np.array(number, float))


def _scaled(x: Magnitudes, factor: float) -> Magnitudes:
    return x if factor == 1 else sizes.multiplied(x, _constant(factor))


def _biased(x: Magnitudes, bias: Magnitudes | None) -> Magnitudes:
    return sizes.added(x, bias) if bias else x


def _contracted(
    x: Magnitudes, w: Magnitudes, weights: Value, axes: Sequence[int] | None
) -> Magnitudes:
    """Sums of products with `weights` along its `axes`."""
    shape = [weights.shape[at] for at in axes] if weights.shape and axes else None
    term, count = sizes.multiplied(x, w), _count(shape)
    if weights.array is not None and axes is not None and 0 < w.most < math.inf:
        # Few weights are as large as the largest.
        count = float(np.abs(weights.array).sum(tuple(axes), float).max(initial=0)) / w.most
    return sizes.summed(term, count)


def _matmul(node: Node, x: Magnitudes, w: Magnitudes, bias: Magnitudes | None = None) -> Magnitudes:
    left, right = node.input(0), node.input(1)
    if left.weights and not right.weights:
        product = _contracted(w, x, left, [-2 if node.get("transA") else -1])
    else:
        axis = -1 if node.get("transB") or right.rank == 1 else -2
        product = _contracted(x, w, right, [axis])
    return _biased(_scaled(product, node.get("alpha", 1)), bias and _scaled(bias, node.get("beta")))


def _convolution(
    node: Node, x: Magnitudes, w: Magnitudes, bias: Magnitudes | None = None
) -> Magnitudes:
    weights, kept = node.input(1), int(node.op_type == "ConvTranspose")
    axes = [at for at in range(weights.rank) if at != kept] if weights.rank else None
    return _biased(_contracted(sizes.either(x, _constant(0)), w, weights, axes), bias)


def _einsum(node: Node, *operands: Magnitudes) -> Magnitudes:
    counts = [math.prod(n for n in v.shape or () if isinstance(n, int)) for v in node.inputs if v]
    return sizes.summed(reduce(sizes.multiplied, operands), min(math.prod(counts), _STEPS))


def _sum(node: Node, x: Magnitudes, *_: object) -> Magnitudes:
    """The bounds on a sum over the axes that the result lacks."""
    before, after = node.input(0).shape, node.outputs[0].shape
    if before is None or after is None:
        return sizes.summed(x, _STEPS)
    return sizes.summed(x, _count(list((Counter(before) - Counter(after)).elements())))


def _long_sum(_: Node, x: Magnitudes, *__: object) -> Magnitudes:
    return sizes.summed(sizes.either(x, _constant(0)), _STEPS)


def _fourier(node: Node, x: Magnitudes, *others: Magnitudes | None) -> Magnitudes:
    window = others[1] if node.op_type == "STFT" and others[1:] else None
    terms = sizes.multiplied(x, window) if window else x
    return sizes.summed(sizes.multiplied(terms, Magnitudes(0, -2, 2)), _LONGEST_TRANSFORM)


def _range(_: Node, start: Magnitudes, limit: Magnitudes, step: Magnitudes) -> Magnitudes:
    _require(not (start.loss or limit.loss or step.loss))
    return sizes.added(start, sizes.multiplied(step, WHOLE._replace(low=0)))


def _mean(_: Node, x: Magnitudes, *__: object) -> Magnitudes:
    return x._replace(least=0, may_be_zero=True).rounded()


def _interpolated(node: Node, x: Magnitudes, *_: object) -> Magnitudes:
    _require(node.get("coordinate_transformation_mode") != "tf_crop_and_resize")
    _require(all(value.weights or not _is_float(value) for value in node.inputs[1:] if value))
    if node.get("mode") == "nearest":
        return x
    return sizes.multiplied(x, Magnitudes(0, -4, 4))  # A cubic's weights add up to less.


def _largest(node: Node, x: Magnitudes, *_: object) -> Magnitudes:
    _require(not x.loss or not any(value.uses for value in node.outputs[1:]))  # Its places.
    return x


def _clip(
    node: Node, x: Magnitudes, low: Magnitudes | None = None, high: Magnitudes | None = None
) -> Magnitudes:
    for name, bound, limit in (("min", low, sizes.larger), ("max", high, sizes.smaller)):
        given = _constant(node.get(name)) if node.get(name) is not None else bound
        x = limit(x, given) if given else x
    return x


def _mul(node: Node, x: Magnitudes, y: Magnitudes) -> Magnitudes:
    return sizes.squared(x) if node.input(0) is node.input(1) else sizes.multiplied(x, y)


def _power(node: Node, x: Magnitudes, y: Magnitudes) -> Magnitudes:
    _require(node.input(1).weights and y.low == y.high and not y.loss)
    exponent = y.low
    if exponent == 2:
        return sizes.squared(x)
    _require(exponent > 0 or not x.loss)
    _require(exponent % 1 == 0 or x.low >= 0 or not x.loss)
    with np.errstate(all="ignore"):
        least, most = sorted((np.array([x.least, x.most], float) ** exponent).tolist())
    low = 0 if x.low >= 0 or exponent % 2 == 0 else -most
    if exponent <= 0:
        return Magnitudes(0, low, most, least if x.is_proved else 0).rounded()
    loss = x.loss ** min(exponent, 1) * max(exponent, 1)
    return x._replace(loss=loss, low=low, high=most, least=least).rounded()


def _gentle(node: Node, x: Magnitudes) -> Magnitudes:
    """A function that is no larger and no steeper than a small multiple of its operand."""
    slope = 2 * math.prod(max(abs(node.get(name, 1)), 1) for name in ("alpha", "gamma"))
    _require(node.op_type != "Celu" or abs(node.get("alpha")) > ROUNDING)
    return sizes.multiplied(x._replace(least=0), Magnitudes(0, -slope, slope))


def _leaky(x: Magnitudes, slope: Magnitudes) -> Magnitudes:
    return sizes.either(x, sizes.multiplied(x, slope))


def _squashing(_: Node, x: Magnitudes) -> Magnitudes:
    """A function that is close to its operand near zero, and lies between -1 and 1."""
    return Magnitudes(x.loss, -1 if x.low < 0 else 0, 1, min(x.least, 1) / 2).rounded()


def _exp(_: Node, x: Magnitudes) -> Magnitudes:
    high = math.exp(x.high) if x.is_proved and x.high < 80 else math.inf
    low = math.exp(min(x.low, 0)) if x.is_proved else 0
    return Magnitudes(0, low, 1 if x.high <= 0 else high).rounded()


def _exact(result: Magnitudes) -> Rule:
    """The rule for an operator that tells a denormal from zero."""

    def rule(_: Node, *operands: Magnitudes | None) -> Magnitudes:
        _require(not any(x.loss for x in operands if x))
        return result

    return rule


def _comparison(_: Node, x: Magnitudes, y: Magnitudes) -> Magnitudes:
    _require(x.hides(y.loss) or y.hides(x.loss))
    return FLAG


def _cast(node: Node, x: Magnitudes) -> Magnitudes:
    _require(node.outputs[0].dtype != np.bool_ or not x.loss)
    return x.rounded() if node.input(0).dtype == np.float64 else x


def _quantized(_: Node, x: Magnitudes, scale: Magnitudes, *__: object) -> Magnitudes:
    return sizes.divided(x, scale)


def _normalized(
    node: Node, x: Magnitudes, scale: Magnitudes, bias: Magnitudes | None = None
) -> Magnitudes:
    _require(not any(value.uses for value in node.outputs[1:]))
    centred = sizes.added(x, sizes.negated(x))
    spread = sizes.added(sizes.squared(centred), _constant(node.get("epsilon")))
    most = math.sqrt(_count(node.input(0).shape))
    unit = Magnitudes(sizes.divided(centred, sizes.root(spread)).loss, -most, most)
    return _biased(sizes.multiplied(unit, scale), bias)


def _batch_normalized(node: Node, x: Magnitudes, *parameters: Magnitudes) -> Magnitudes:
    _require(not node.get("training_mode") and not any(v.uses for v in node.outputs[1:]))
    scale, bias, mean, variance = parameters
    spread = sizes.root(sizes.added(variance, _constant(node.get("epsilon"))))
    centred = sizes.added(x, sizes.negated(mean))
    return sizes.added(sizes.multiplied(centred, sizes.divided(scale, spread)), bias)


def _recurrent_layer(
    node: Node, x: Magnitudes, w: Magnitudes, r: Magnitudes, *rest: Magnitudes | None
) -> list[Magnitudes]:
    """A layer's gates keep or shrink a loss. Its candidate must hide one under its bias."""
    usual = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}
    named = [name.lower() for name in node.get("activations") or ()]
    _require(named == list(usual[node.op_type] * 2)[: len(named)])
    given = node.optional(3)
    if given is None or given.array is None:
        raise _MayShow
    size = given.array.shape[1] // 2 // {"LSTM": 4, "GRU": 3, "RNN": 1}[node.op_type]
    own, recurrent = (half[:, -size:] for half in np.split(given.array, 2, 1))
    bias = sizes.of_constant(own if node.get("linear_before_reset") else own + recurrent)
    initial = [each for each in rest[2:4] if each]
    state = sizes.either(Magnitudes(TINY * sizes.ORDINARY * _STEPS, -1, 1), *initial)
    terms = (_contracted(x, w, node.input(1), [-1]), _contracted(state, r, node.input(2), [-1]))
    _require(bias.hides(sum(term.loss for term in terms)))
    return [state, state, sizes.either(state, SIGNAL)]  # An LSTM's cell has no bound.


def _branches(node: Node, _: Magnitudes, *captures: Magnitudes) -> list[Magnitudes]:
    results = [_follow(branch, captures) for branch in node.subgraphs if branch.fault is None]
    _require(results)
    return [sizes.either(*choices) for choices in zip(*results, strict=True)]


def _loop(node: Node, *operands: Magnitudes | None) -> list[Magnitudes]:
    """A loss in the state may pile up from step to step, but must not grow by a factor."""
    _require(node.version >= 9 or node.op_type == "Loop")
    body, lead = node.get("body"), 2 * (node.op_type == "Loop")
    given = [each for each in operands[lead:] if each]
    count = len(node.operands) - lead - node.get("num_scan_inputs", 0)
    values = body.inputs[lead : lead + count]

    def step(states: Sequence[Magnitudes]) -> list[Magnitudes]:
        return _follow(body, [*[WHOLE, FLAG][:lead], *states, *given[count:]])[lead // 2 :]

    states = [_as_type(v, sizes.either(x, SIGNAL)) for v, x in zip(values, given, strict=False)]
    # Once, for a state that the model itself makes huge.
    states = [sizes.either(*pair) for pair in zip(states, step(states), strict=False)]
    first = max((x.loss for x in states), default=0)
    for turn in range(_ROUNDS + 1):
        results = step(states)
        pairs = list(zip(states, results, strict=False))
        if all(y.loss <= x.loss * (1 + 1 / _STEPS) for x, y in pairs):
            break
        room = _STEPS if turn == _ROUNDS - 1 else 1
        states = [x._replace(loss=max(x.loss, y.loss) * room) for x, y in pairs]
    else:
        response = largest_response(
            node, [*zip(values, body.outputs[lead // 2 :], strict=False)], _STEPS
        )
        states = [x._replace(loss=first * _STEPS * response) for x in states]
        results = step(states)
    return [*map(sizes.either, states, results), *results[count:]]


def _folded(combine: Callable[[Magnitudes, Magnitudes], Magnitudes]) -> Rule:
    return lambda _, *operands: reduce(combine, operands)


def _always(result: Magnitudes) -> Rule:
    return lambda *_: result


def _reduced(
    terms: Callable[[Magnitudes], Magnitudes], node: Node, x: Magnitudes, *_: object
) -> Magnitudes:
    total = _sum(node, terms(x))
    return sizes.root(total) if node.op_type == "ReduceL2" else total


_GROUPS: dict[str, Rule] = {
    "Where DepthToSpace SpaceToDepth GatherElements GatherND": _moved,
    "Pad Trilu ConstantOfShape ScatterND ScatterElements": _filled,
    "Shape Size IsNaN IsInf": _always(WHOLE),
    "Add Sum": _folded(sizes.added),
    "Sub": lambda _, x, y: sizes.added(x, sizes.negated(y)),
    "Mean": lambda node, *operands: _mean(node, reduce(sizes.added, operands)),
    "Mul": _mul,
    "Div": _folded(sizes.divided),
    "Reciprocal": lambda _, x: sizes.inverted(x),
    "Pow": _power,
    "Sqrt": lambda _, x: sizes.root(x),
    "Neg": lambda _, x: sizes.negated(x),
    "Abs": lambda _, x: sizes.absolute(x),
    "Max": _folded(sizes.larger),
    "Min": _folded(sizes.smaller),
    "Clip": _clip,
    "Relu": lambda _, x: sizes.larger(x, _constant(0)),
    "LeakyRelu": lambda node, x: _leaky(x, _constant(node.get("alpha"))),
    "PRelu": lambda _, x, slope: _leaky(x, slope),
    "Elu Selu Celu Gelu HardSwish Mish": _gentle,
    "Tanh Softsign": _squashing,
    "Erf Sin Atan": lambda _, x: Magnitudes(2 * x.loss, -2, 2).rounded(),
    "Cos": _always(Magnitudes(TINY, -1, 1)),
    "Sigmoid Softmax": _always(Magnitudes(TINY, 0, 1)),
    "HardSigmoid": lambda node, x: Magnitudes(_scaled(x, node.get("alpha")).loss + TINY, 0, 1),
    "Softplus": lambda _, x: Magnitudes(TINY, 0, max(x.high, 0) + 1, is_proved=x.is_proved),
    "LogSoftmax": lambda _, x: Magnitudes(TINY, -2 * x.most - 32, 0, is_proved=x.is_proved),
    "Exp": _exp,
    "Log": _exact(Magnitudes(0, -750, 750, ROUNDING)),
    "Sign Ceil Floor ArgMax ArgMin Hardmax": _exact(Magnitudes(0, -math.inf, math.inf, 1)),
    "Round": lambda _, x: x._replace(
        loss=0, low=x.low - 1, high=x.high + 1, least=1, may_be_zero=True
    ),
    "Range": _range,
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike": _always(SIGNAL),
    "QLinearConv QLinearMatMul": _exact(WHOLE),
    "Einsum": _einsum,
    "Less LessOrEqual Greater GreaterOrEqual Equal": _comparison,
    "Cast": _cast,
    "QuantizeLinear": _quantized,
    "DequantizeLinear": lambda _, x, scale, *__: sizes.multiplied(WHOLE, scale),
    "MatMul Gemm": _matmul,
    "Conv ConvTranspose": _convolution,
    "ReduceSum": _sum,
    "CumSum Col2Im": _long_sum,
    "DFT STFT": _fourier,
    "ReduceL1": partial(_reduced, sizes.absolute),
    "ReduceL2 ReduceSumSquare": partial(_reduced, sizes.squared),
    "ReduceMean GlobalAveragePool": _mean,
    "AveragePool": lambda node, x: _mean(node, sizes.either(x, _constant(0))),
    "ReduceMax ReduceMin MaxPool GlobalMaxPool": _largest,
    "Resize": _interpolated,
    "LayerNormalization InstanceNormalization GroupNormalization": _normalized,
    "BatchNormalization": _batch_normalized,
    "If": _branches,
    "Scan Loop": _loop,
}
_RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
