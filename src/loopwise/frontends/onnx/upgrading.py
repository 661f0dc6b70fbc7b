"""Raises a graph to a later opset in place, given a rule for each operator whose form changed.

ONNX's own converter is not used: it trusts declared shapes, and changes some meanings.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from loopwise.errors import UnsupportedError
from loopwise.graph import Array, Editor, Graph, Node, Value

Operand: TypeAlias = Value | Array | list[int] | tuple[int, ...] | None


class Site:
    """A node in its old form, and the means to add nodes of the new opset in its place."""

    def __init__(self, editor: Editor, node: Node) -> None:
        self.editor, self.node = editor, node

    def add(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        """A node of one result. Lists of integers and arrays become constants."""
        return self.add_several(op_type, operands, attributes, 1)[0]

    def add_several(
        self, op_type: str, operands: Sequence[Operand], attributes: dict[str, Any], count: int
    ) -> Sequence[Value]:
        inputs = [_as_value(operand) for operand in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        given = {name: content for name, content in attributes.items() if content is not None}
        captures = self.node.captures if "body" in given else []
        results = [Value() for _ in range(count)]
        node = Node(self.editor.graph, op_type, inputs + captures, results, given)
        node.captured = len(captures)
        if self.node.name:
            is_same = op_type == self.node.op_type
            node.name = self.node.name if is_same else f"{self.node.name}/{op_type}"
        return self.editor.insert(node, self.node.rank).outputs

    def like(self, *operands: Operand, op_type: str = "", **changes: Any) -> Sequence[Value]:
        """The node again, on `operands`. An attribute that is changed to None is left out."""
        node = self.node
        attributes = {**node.attributes, **changes}
        known = node.context.schema(op_type or node.op_type)
        assert known is not None
        kept = {k: v for k, v in attributes.items() if k in known.origin.attribute_types}
        return self.add_several(op_type or node.op_type, operands, kept, len(node.outputs))

    def refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"Cannot raise {self.node} to opset {self.node.context.opset}: {reason}.\n  "
            "Export the model again, for inference and with a newer opset."
        )


Rule: TypeAlias = Callable[[Site], Sequence[Value]]  # Gives what stands for the node's results.


class Upgrades:
    """The rules that lead to one opset. `like` drops the attributes that it no longer has."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.rules: dict[str, tuple[int, Rule]] = {}

    def of(self, *op_types: str, before: int) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.rules |= dict.fromkeys(op_types, (before, rule))
            return rule

        return register

    def apply(self, root: Graph) -> None:
        root.context.opsets = {**root.context.opsets, "": self.opset}
        for graph in reversed(list(root.walk())):
            editor = Editor(graph)
            for node in graph.nodes():
                if not node.domain:
                    self._upgrade(Site(editor, node))

    def _upgrade(self, site: Site) -> None:
        node = site.node
        schema = node.context.schema(node.op_type)
        if node.schema is None or schema is None:
            if schema is not None:
                raise site.refusal("its own opset does not define that operator")
            return
        before, rule = self.rules.get(node.op_type, (0, None))
        if rule is not None and node.version < before:
            results = rule(site)
        elif node.attributes.keys() <= schema.origin.attribute_types.keys() or node.subgraphs:
            node.schema = schema
            return
        else:
            results = site.like(*node.operands)  # Only hints are left, such as `consumed_inputs`.
        for old, new in zip(node.outputs, results, strict=False):
            new.name, new.origin = old.name, old.origin
            new.learn_from(old)
            site.editor.replace(old, new)
        site.editor.remove(node)


def _as_value(operand: Operand) -> Value | None:
    if operand is None or isinstance(operand, Value):
        return operand
    return Value.constant(operand if isinstance(operand, np.ndarray) else np.array(operand, "i8"))
