"""Why a model cannot stream."""

from loopwise.errors import UnsupportedError
from loopwise.graph import Node


class StreamError(UnsupportedError):
    """The model cannot be run chunk by chunk with the same result."""


class Refusal(Exception):
    """Raised by a rule. `reason` continues a sentence that starts with the node."""

    def __init__(self, reason: str, remedy: str = "Export the model without it") -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy

    def about(self, node: Node, heading: str) -> StreamError:
        result = next((value.name for value in node.outputs if value.name and value.uses), None)
        cut = f', or cut the model there and compute "{result}" offline' if result else ""
        return StreamError(f"{heading}\n  {node} {self.reason}.\n  {self.remedy}{cut}.")
