"""Terms: small trees of operators, which serve both as patterns and as replacements.

op.Transpose(op.Transpose("x", perm="first"), perm="second")    # strings are variables
op.Transpose(x, perm=(1, 0))                                    # values are operands
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from loopwise.graph import Array, Node, Value
from loopwise.ops import definition
from loopwise.rewrite.dead_code import is_preserved


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    op_types: tuple[str, ...]
    operands: tuple[Any, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    bind: str = ""  # In a pattern, the variable for the node; in a replacement, the node's name.
    domain: str = ""
    count: int = 1

    def results(self, count: int) -> list[Result]:
        """The results of a replacement that has several."""
        term = replace(self, count=count)
        return [Result(term, slot) for slot in range(count)]


class Result(NamedTuple):
    term: Term
    slot: int


Replacement: TypeAlias = Value | Term | Result | Array


@dataclass(frozen=True, slots=True)
class Operator:
    """Makes terms. `op.Add | op.Sub` matches either."""

    op_types: tuple[str, ...]
    domain: str = ""

    def __call__(self, *operands: Any, bind: str = "", **attributes: Any) -> Term:
        return Term(self.op_types, operands, attributes, bind, self.domain)

    def __or__(self, other: Operator) -> Operator:
        return Operator(self.op_types + other.op_types, self.domain)


class _Operators:
    """`op.Relu` is a standard operator, and `op("Swish", "my.domain")` any other."""

    def __getattr__(self, op_type: str) -> Operator:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return Operator((op_type,))

    def __call__(self, op_type: str, domain: str = "") -> Operator:
        return Operator((op_type,), domain)


op = _Operators()


def like(node: Node, *operands: Any, **changes: Any) -> Term:
    """A replacement with the operator, name and attributes of `node`. None drops an attribute."""
    # A changed weight goes by the name of the one that it replaces.
    names = {slot: value.name for slot, value in enumerate(node.inputs) if value and value.weights}
    operands = tuple(
        Value.constant(item, names.get(slot, "")) if isinstance(item, np.ndarray) else item
        for slot, item in enumerate(operands)
    )
    return Term((node.op_type,), operands, {**node.attributes, **changes}, node.name, node.domain)


class Match(NamedTuple):
    variables: dict[str, Any]
    nodes: tuple[Node, ...]  # The root comes first.


_Goals: TypeAlias = tuple[tuple[Any, Value | None], ...]


def matches(pattern: Term, root: Node) -> Iterator[Match]:
    """Each way in which `pattern` fits the nodes that end in `root`."""
    return _match_node(pattern, root, (), Match({}, ()))


def _match_node(pattern: Term, node: Node, goals: _Goals, match: Match) -> Iterator[Match]:
    if node.op_type not in pattern.op_types or node.domain != pattern.domain:
        return
    wanted, operands = pattern.operands, node.operands
    if wanted and wanted[-1] is ...:
        wanted = wanted[:-1]
    elif any(operands[len(wanted) :]) or _has_other_attributes(node, pattern):
        return
    variables = dict(match.variables)
    for name, expected in pattern.attributes.items():
        actual = node.get(name)
        if actual != (
            variables.setdefault(expected, actual) if isinstance(expected, str) else expected
        ):
            return
    if is_preserved(node) or (pattern.bind and variables.setdefault(pattern.bind, node) != node):
        return
    operands += [None] * (len(wanted) - len(operands))
    match = Match(variables, (*match.nodes, node))
    yield from _solve((*zip(wanted, operands, strict=False), *goals), match)
    facts = definition(node)
    if facts and facts.commutative and operands[0] is not operands[1]:
        yield from _solve((*zip(wanted, operands[::-1], strict=False), *goals), match)


def _has_other_attributes(node: Node, pattern: Term) -> bool:
    defaults = node.schema.defaults if node.schema else {}
    return any(
        name not in pattern.attributes and content != defaults.get(name)
        for name, content in node.attributes.items()
    )


def _solve(goals: _Goals, match: Match) -> Iterator[Match]:
    for position, (pattern, value) in enumerate(goals):
        if isinstance(pattern, Term):
            if value and value.producer and value.producer.outputs[0] is value:
                yield from _match_node(pattern, value.producer, goals[position + 1 :], match)
            return
        if isinstance(pattern, str):
            name = pattern.removesuffix("?")
            if (value is None and name == pattern) or match.variables.get(name, value) is not value:
                return
            match = Match({**match.variables, name: value}, match.nodes)
        elif value is None or not _is_literal(value, pattern, match.nodes[0]):
            return
    yield match


def _is_literal(value: Value, number: float, root: Node) -> bool:
    """Whether `value` is `number`, rounded to its type. The sign of zero counts."""
    weights = value.weights
    if weights is None or math.prod(weights.shape) != 1 or weights.dtype.kind not in "biuf":
        return False
    if weights.shape and root.outputs[0].shape is None:
        return False  # It might add axes, and no later check could tell.
    if weights.dtype.kind != "f":
        return bool(weights.array.item() == number)
    return weights.array.tobytes() == np.array(number, weights.dtype).tobytes()
