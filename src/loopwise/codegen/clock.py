"""Reads the processor's steady counter, once all earlier instructions are done."""

from loopwise.codegen.instructions import Instructions, Register
from loopwise.graph.types import INT64
from loopwise.targets.target import Target


def read_clock(code: Instructions, target: Target) -> Register:
    assert target.architecture.clock is not None
    read, barrier = (code.call_text(*each) for each in target.architecture.clock)
    code.lines.append(barrier)
    ticks = code.emit(read, INT64, 1)
    code.lines.append(barrier)
    return ticks
