"""Holds a model's message against the stated limits, before anything is built from it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

import onnx

from loopwise import limits
from loopwise.formats.schemas import find_schema, standard_domain

_Key = tuple[str, str, str]  # A function's domain, name and overload.


@dataclass(slots=True)
class _Body:
    nodes: int = 0
    nesting: int = 0
    call_depth: int = 0
    calls: Counter[tuple[_Key, int]] = field(default_factory=Counter)  # With the level of each.


def _measure(label: str, nodes: Sequence[onnx.NodeProto], functions: Collection[_Key]) -> _Body:
    body, pending = _Body(), [(nodes, 0)]
    while pending:
        nodes, level = pending.pop()
        body.nodes, body.nesting = body.nodes + len(nodes), max(body.nesting, level)
        limits.NODES.check(label, body.nodes)
        if level > limits.NESTING.most:
            raise limits.NESTING.error(label)
        for node in nodes:
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                body.calls[key, level] += 1
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.GRAPH:
                    pending.append((attribute.g.node, level + 1))
                elif attribute.type == onnx.AttributeProto.GRAPHS:
                    pending += [(graph.node, level + 1) for graph in attribute.graphs]
    return body


def require_within_limits(model: onnx.ModelProto) -> None:
    """Calls of the model's own functions count as the nodes that they stand for."""
    versions = [entry.version for entry in model.opset_import if not standard_domain(entry.domain)]
    functions = {
        (f.domain, f.name, f.overload): f
        for f in reversed(model.functions)
        if f.domain or not any(find_schema(str(f.name), version) for version in versions)
    }
    main: _Key = ("", "", "the main graph")
    bodies, pending = {}, [main]
    while pending:
        if (key := pending.pop()) not in bodies:
            nodes = model.graph.node if key is main else functions[key].node
            bodies[key] = _measure("The model", nodes, functions)
            pending += [callee for callee, _ in bodies[key].calls]
    callees = {key: [callee for callee, _ in body.calls] for key, body in bodies.items()}
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        subject = f'The function "{error.args[1][0][1]}" calls itself, so the model'
        raise limits.CALL_DEPTH.error(subject) from None
    for key in order:
        body = bodies[key]
        for (callee, level), count in body.calls.items():
            body.nodes += count * (bodies[callee].nodes - 1)
            body.nesting = max(body.nesting, level + bodies[callee].nesting)
            body.call_depth = max(body.call_depth, 1 + bodies[callee].call_depth)
        subject = "With its functions expanded, the model"
        limits.NODES.check(subject, body.nodes)
        limits.NESTING.check(subject, body.nesting)
        limits.CALL_DEPTH.check("The model", body.call_depth)
