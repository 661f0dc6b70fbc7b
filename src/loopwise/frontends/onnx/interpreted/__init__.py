"""NumPy definitions of the operators on sequences, strings and maps, and of `ai.onnx.ml`.

Where the specification is silent or vague, they give what ONNX Runtime gives.
"""

from loopwise.frontends.onnx.interpreted import containers, features, linear, strings, trees
from loopwise.frontends.onnx.interpreted.base import DEFINITIONS, attributes_of

__all__ = [
    "DEFINITIONS",
    "attributes_of",
    "containers",
    "features",
    "linear",
    "strings",
    "trees",
]
