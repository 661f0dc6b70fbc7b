"""Turns a graph over all time into a graph over one chunk, with state."""

from loopwise.streaming import attention, rearranging, recurrences, resizing, scattering, sliding  # noqa: F401
from loopwise.streaming.chunks import ChunkModel, State
from loopwise.streaming.errors import StreamError
from loopwise.streaming.export import streaming_graph, whole_graph
from loopwise.streaming.lengths import Lengths
from loopwise.streaming.request import Request
from loopwise.streaming.rows import OpenBatch, to_rows
from loopwise.streaming.transform import PASS_NAMES, to_chunks

__all__ = [
    "PASS_NAMES",
    "ChunkModel",
    "Lengths",
    "OpenBatch",
    "Request",
    "State",
    "StreamError",
    "streaming_graph",
    "to_chunks",
    "to_rows",
    "whole_graph",
]
