"""Drops the optional outputs that a file leaves blank, so that no pass counts them.

y, "", "", "", "" = BatchNormalization(...)    =>    y = BatchNormalization(...)

Before opset 14, that operator trains if it has more than one output.
"""

from loopwise.graph import Node
from loopwise.rewrite.dead_code import with_nested


def drop_blank_outputs(root: Node) -> None:
    """Changes `root` and the nodes of its subgraphs in place."""
    for node in with_nested(root):
        if len(node.outputs) > 1 and _gives_only_its_first(node):
            node.outputs = node.outputs[:1]


def _gives_only_its_first(node: Node) -> bool:
    """The file's names decide: a node that a pass has made has none."""
    if node.origin is None or node.schema is None or any(node.origin.output[1:]):
        return False
    if node.get("training_mode") or any(value.uses for value in node.outputs[1:]):
        return False
    formal = node.schema.origin.schema.outputs
    return len(formal) > 1 and all(each.option.name == "Optional" for each in formal[1:])
