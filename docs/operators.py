"""Writes operators.md from the operators that are defined: `python docs/operators.py`."""

from pathlib import Path

from onnx import defs

from loopwise.frontends.onnx.functions import has_function_body
from loopwise.frontends.onnx.own_functions import OWN_FUNCTIONS
from loopwise.frontends.onnx.reference import reference_knows
from loopwise.frontends.onnx.schemas import NEWEST_OPSET, OLDEST_OPSET, find_schema
from loopwise.frontends.onnx.vendor import RECIPES
from loopwise.graph import Context, Graph, Node
from loopwise.ops import OPERATORS

PAGE = Path(__file__).with_suffix(".md")
MARK = "<!-- `python docs/operators.py` writes what follows. -->"
NEEDS_SEQUENCES = {"SequenceMap"}  # In its function body.


def support(name):
    if name in OPERATORS and name not in OWN_FUNCTIONS:
        return "native"
    node = Node(Graph(Context({"": NEWEST_OPSET}, find_schema)), name, [], [], {})
    if has_function_body(node) and name not in NEEDS_SEQUENCES:
        return "expanded"
    return "reference" if reference_knows("", name, NEWEST_OPSET) else "not supported"


def table():
    """The support of each operator of the default domain."""
    names = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    return {name: support(name) for name in sorted(names)}


def main():
    note = f"The default domain has these operators in opsets {OLDEST_OPSET} to {NEWEST_OPSET}."
    rows = [f"| {name} | {kind} |" for name, kind in table().items()]
    lines = [MARK, "", note, "", "| operator | support |", "| --- | --- |"]
    lines += [*rows, "", "These of [ONNX Runtime](#onnx-runtimes-operators) are expanded too.", ""]
    lines += ["| operator | domain |", "| --- | --- |"]
    lines += [f"| `{name}` | {domain or 'default'} |" for domain, name in sorted(RECIPES)]
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + "\n".join([*lines, ""]))


if __name__ == "__main__":
    main()
