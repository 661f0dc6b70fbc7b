"""Raises a graph to a later opset in place, given a rule for each operator whose form changed.

ONNX's own converter is not used: it trusts declared shapes, and changes some meanings.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from loopwise.errors import UnsupportedError
from loopwise.graph import Graph, Node, Value
from loopwise.ops.emitter import Emitter, Operand


class Upgrader(Emitter):
    """Adds nodes of the new opset in the place of `node`, which has its old form.

    It infers nothing, since the rest of the graph may still be in the old opset.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node.graph)
        self.node = node

    def insert(self, node: Node) -> list[Value]:
        old = self.node
        while node.inputs and node.inputs[-1] is None:
            node.inputs.pop()
        if node.subgraphs:
            node.inputs, node.captured = node.inputs + old.captures, old.captured
        if old.name:
            node.name = old.name if node.op_type == old.op_type else f"{old.name}/{node.op_type}"
        return list(self.editor.insert(node, old.rank).outputs)

    def again(self, *operands: Operand, op_type: str = "", **changes: Any) -> list[Value]:
        """The node on `operands`, without the attributes that the new opset lacks."""
        op_type, attributes = op_type or self.node.op_type, {**self.node.attributes, **changes}
        known = self.context.schema(op_type)
        assert known is not None
        kept = {k: v for k, v in attributes.items() if k in known.origin.attribute_types}
        return self.add(op_type, operands, kept, len(self.node.outputs))

    def refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"Cannot raise {self.node} to opset {self.node.context.opset}: {reason}.\n  "
            "Export the model again, for inference and with a newer opset."
        )


Rule: TypeAlias = Callable[[Upgrader], Sequence[Value]]  # Gives what stands for the node's results.


class Upgrades:
    """The rules that lead to one opset."""

    def __init__(self, opset: int, adopted: Collection[str] = ()) -> None:
        """`adopted` operators stay as they are in a model whose own opset lacks them."""
        self.opset, self.adopted = opset, adopted
        self.rules: dict[str, tuple[int, Rule]] = {}

    def of(self, *op_types: str, before: int) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.rules |= dict.fromkeys(op_types, (before, rule))
            return rule

        return register

    def apply(self, root: Graph, later: int | None = None) -> None:
        """`later` is an opset beyond ours, to which no further rule is needed."""
        root.context.opsets = {**root.context.opsets, "": later or self.opset}
        for graph in reversed(list(root.walk())):
            for node in graph.nodes():
                if not node.domain:
                    self._upgrade(Upgrader(node))

    def _upgrade(self, emit: Upgrader) -> None:
        node = emit.node
        schema = node.context.schema(node.op_type)
        if node.schema is None or schema is None:
            if schema is not None and node.op_type not in self.adopted:
                raise emit.refusal("its own opset does not define that operator")
            return
        before, rule = self.rules.get(node.op_type, (0, None))
        if rule is not None and node.version < before:
            results = rule(emit)
        elif node.attributes.keys() <= schema.origin.attribute_types.keys() or node.subgraphs:
            node.schema = schema
            return
        else:
            results = emit.again(*node.operands)  # Only hints are left, such as `consumed_inputs`.
        for old, new in zip(node.outputs, results, strict=False):
            new.name, new.origin = old.name, old.origin
            new.learn_from(old)
        emit.editor.replace_node(node, results)
