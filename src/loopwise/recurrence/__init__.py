"""Finds recurrent loops, and moves out of them all that is not truly sequential."""

from loopwise.recurrence.delays import order_loops, resolve_delays
from loopwise.recurrence.lists import has_lists
from loopwise.recurrence.open_ended import settle_loops
from loopwise.recurrence.passes import (
    PASS_NAMES,
    LoopChange,
    convert_to_scans,
    has_loops,
    optimize_loops,
    standardize_loops,
)
from loopwise.recurrence.stages import NextStage, end_stage

__all__ = [
    "PASS_NAMES",
    "LoopChange",
    "NextStage",
    "convert_to_scans",
    "end_stage",
    "has_lists",
    "has_loops",
    "optimize_loops",
    "order_loops",
    "resolve_delays",
    "settle_loops",
    "standardize_loops",
]
