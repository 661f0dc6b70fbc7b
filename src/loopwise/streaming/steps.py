"""A one-step model with explicit state, as an offline model: a Scan over a new axis 0."""

from collections.abc import Collection, Mapping

import numpy as np

from loopwise.errors import OptionError
from loopwise.graph import Array, Graph, Node, Port, Symbol, Value, dims
from loopwise.graph.core import Twins, copy_node
from loopwise.streaming.emitter import static_sizes
from loopwise.streaming.preparation import settle
from loopwise.streaming.request import require_among


def require_state_pairs(step: Graph, pairs: Mapping[str, str]) -> None:
    inputs, outputs = [v.name for v in step.inputs], [port.name for port in step.ports]
    for name, feeder in pairs.items():
        require_among(name, inputs, "state", "input")
        require_among(feeder, outputs, "state", "output")


def initial_state(step: Graph, state: Value) -> Array:
    """The default of a state input whose shape is static, or else zeros."""
    if state not in step.defaults:
        return np.zeros(static_sizes(state), state.dtype)
    default = step.defaults[state].array
    try:
        return np.broadcast_to(default, static_sizes(state)).copy()
    except ValueError:
        raise OptionError(
            f"Cannot start the state {state} from its default, which has the shape "
            f"{list(default.shape)}.\n  Feed a batch of the default's size, or remove the default."
        ) from None


def size_by_default(step: Graph, state: Value) -> None:
    """Give the open dimensions of a state input the sizes that its default has, if it has one."""
    if state in step.defaults:
        default = step.defaults[state].shape
        pairs = zip(default if state.shape is None else state.shape, default, strict=False)
        state.shape = tuple(own if isinstance(own, int) else size for own, size in pairs)


def scan_over_steps(
    step: Graph,
    pairs: Mapping[str, str],
    unstacked: Collection[str] = (),
    exposes_state: bool = False,
) -> Graph:
    """`pairs` says which output feeds each state input. The inputs of `step` have static shapes.

    The inputs in `unstacked` hold for all steps. The state starts at its default, or at zero, and
    ends unseen, unless `exposes_state` makes inputs and outputs of it.
    """
    require_state_pairs(step, pairs)
    settle(step)
    inputs = {value.name: value for value in step.inputs}
    outputs = {port.name: value for port, value in zip(step.ports, step.outputs, strict=True)}
    for name, feeder in pairs.items():
        old, new = inputs[name], outputs[feeder]
        if new.dtype not in (None, old.dtype) or dims.static(new.shape) not in (None, old.shape):
            raise OptionError(f'`state` feeds "{feeder}" ({new.type}) to {old}, but they differ.')
    held = [
        v
        for v in step.inputs
        if v.name not in pairs and (v in step.defaults or v.name in unstacked)
    ]
    stepped = [value for value in step.inputs if value.name not in pairs and value not in held]
    results = [name for name in outputs if name not in pairs.values()]

    if not stepped or not results:
        raise OptionError(f"`state` leaves the model no {'output' if stepped else 'input'}.")

    graph, body, twins = Graph(step.context, step.name), Graph(step.context, "step"), Twins()
    body.inputs = [twins[value] for value in (*map(inputs.__getitem__, pairs), *stepped)]
    body.captures = [twins[value] for value in held]
    for node in step.nodes():
        body.append(copy_node(node, body, twins))
    for name in (*pairs.values(), *results):
        body.add_output(twins[outputs[name]], Port(name))
    for value in twins.values():
        value.origin = None

    steps = Symbol("steps")
    graph.inputs = [
        Value(value.name, value.dtype, (steps, *static_sizes(value))) for value in stepped
    ]
    outer = {value: value.copy() for value in held}
    graph.defaults = {
        outer[value]: step.defaults[value] for value in held if value in step.defaults
    }
    graph.inputs += outer.values()
    initial = [
        Value(value.name, value.dtype, value.shape)
        if exposes_state
        else Value.constant(initial_state(step, value))
        for value in map(inputs.__getitem__, pairs)
    ]
    values = [*(Value() for _ in pairs), *map(Value, results)]
    attributes = {"body": body, "num_scan_inputs": len(stepped)}
    graph.append(
        Node(graph, "Scan", initial + graph.inputs, values, attributes, captured=len(held))
    )
    for value in values[len(pairs) :]:
        graph.add_output(value, Port(value.name))
    if exposes_state:
        graph.inputs += initial
        for feeder, value in dict(zip(pairs.values(), values, strict=False)).items():
            graph.add_output(value, Port(feeder))
    return graph
