"""Finds recurrent loops, and moves out of them all that is not truly sequential."""

from loopwise.recurrence.delays import find_loops, resolve_delays
from loopwise.recurrence.passes import PASS_NAMES, convert_to_scans, optimize_loops

__all__ = ["PASS_NAMES", "convert_to_scans", "find_loops", "optimize_loops", "resolve_delays"]
