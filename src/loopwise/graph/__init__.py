"""Nodes, values and symbolic dimensions, and the editor that changes them."""

from loopwise.graph.context import Assumptions, Context, Schema
from loopwise.graph.core import Graph, Node, Port, Value
from loopwise.graph.dims import Dim, Shape, Symbol
from loopwise.graph.editor import Editor, Listener
from loopwise.graph.printer import format_graph
from loopwise.graph.types import Array, DType, TensorType, Weights
from loopwise.graph.verify import verify

__all__ = [
    "Array",
    "Assumptions",
    "Context",
    "DType",
    "Dim",
    "Editor",
    "Graph",
    "Listener",
    "Node",
    "Port",
    "Schema",
    "Shape",
    "Symbol",
    "TensorType",
    "Value",
    "Weights",
    "format_graph",
    "verify",
]
