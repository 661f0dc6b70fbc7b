"""Why a model cannot stream."""

from collections.abc import Mapping

from loopwise.errors import UnsupportedError
from loopwise.graph import Node

_MOST_KINDS, _MOST_NAMES = 8, 3  # That a message lists.
_COMPUTE_OFFLINE = "Compute it offline, and cut the stream there with `inputs` or `outputs`"


class StreamError(UnsupportedError):
    """The model cannot be run chunk by chunk with the same result."""


class Refusal(Exception):
    """Raised by a rule. `reason` continues a sentence that starts with the node."""

    def __init__(self, reason: str, remedy: str = _COMPUTE_OFFLINE) -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy


def describe(refusals: Mapping[Node, Refusal]) -> list[str]:
    """Lines of a message. Layers that are refused alike are told once."""
    kinds: dict[tuple[str, str], list[Node]] = {}
    for node, refusal in refusals.items():
        kinds.setdefault((node.op_type, refusal.remedy), []).append(node)
    lines = []
    for first, *others in list(kinds.values())[:_MOST_KINDS]:
        lines.append(f"{first} {refusals[first].reason}.")
        if others:
            lines.append(f"The same holds for {_listed(others)}.")
        lines.append(f"{refusals[first].remedy}.")
    if rest := [nodes[0] for nodes in list(kinds.values())[_MOST_KINDS:]]:
        lines.append(f"There are other reasons at {_listed(rest)}.")
    return lines


def _listed(nodes: list[Node]) -> str:
    more = f" and {len(nodes) - _MOST_NAMES} more" if len(nodes) > _MOST_NAMES else ""
    return ", ".join(map(str, nodes[:_MOST_NAMES])) + more
