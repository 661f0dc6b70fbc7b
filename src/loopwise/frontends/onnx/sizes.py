"""Holds a model's message against the stated limits, before anything is built from it."""

import operator
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import onnx
from onnx import AttributeProto

from loopwise import limits
from loopwise.frontends.onnx.schemas import find_schema, standard_domain

_Key = tuple[str, str, str]  # A function's domain, name and overload.


class _Depth(NamedTuple):
    subgraphs: int = 0
    loops: int = 0
    calls: int = 0


@dataclass(slots=True)
class _Census:
    nodes: int = 0
    deepest: _Depth = field(default_factory=_Depth)
    calls: Counter[tuple[_Key, _Depth]] = field(default_factory=Counter)

    def add(self, subject: str, nodes: int, depth: _Depth) -> None:
        self.nodes += nodes
        self.deepest = _Depth(*map(max, self.deepest, depth))
        limits.NODES.check(subject, self.nodes)
        bounds = limits.NESTING, limits.LOOP_NESTING, limits.CALL_DEPTH
        for limit, levels in zip(bounds, depth, strict=True):
            if levels > limit.most:
                raise limit.error(subject)


def _measure(nodes: Sequence[onnx.NodeProto], functions: Collection[_Key]) -> _Census:
    body, pending = _Census(), [(nodes, _Depth())]
    while pending:
        nodes, depth = pending.pop()
        body.add("The model", len(nodes), depth)
        for node in nodes:
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                body.calls[key, depth._replace(calls=1)] += 1
            for attribute in node.attribute:
                if attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
                    is_loop = node.op_type in ("Loop", "Scan")
                    inner = _Depth(depth.subgraphs + 1, depth.loops + is_loop)
                    pending += [(each.node, inner) for each in (attribute.g, *attribute.graphs)]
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
            bodies[key] = _measure(nodes, functions)
            pending += [callee for callee, _ in bodies[key].calls]
    callees = {key: [callee for callee, _ in body.calls] for key, body in bodies.items()}
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        subject = f'The function "{error.args[1][0][1]}" calls itself, so the model'
        raise limits.CALL_DEPTH.error(subject) from None
    for key in order:
        for (callee, depth), count in bodies[key].calls.items():
            inner = bodies[callee]
            total = _Depth(*map(operator.add, depth, inner.deepest))
            bodies[key].add("With its calls expanded, the model", count * (inner.nodes - 1), total)
