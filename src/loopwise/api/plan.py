"""`plan`: the schedule of a model, with no machine code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loopwise import pipeline
from loopwise.codegen.targets import native_target
from loopwise.errors import OptionError
from loopwise.formats.sources import ModelSource
from loopwise.graph import Value, dims
from loopwise.kernel.program import Program, kernels
from loopwise.options import CycleDetection, Names, Options, Shapes
from loopwise.recurrence import end_stage
from loopwise.schedule.listing import format_program, is_in_place


@dataclass(frozen=True, slots=True)
class Plan:
    """What one run does, and the memory that it takes. `print` lists its commands."""

    kernels: int
    inplace: int  # How many of the kernels write over an operand's buffer.
    arena_bytes: int
    live_bytes: int  # The most that is live at once in this order, in whole cache lines.
    weight_bytes: int
    is_complete: bool  # False if a later stage is sized from data, and so planned during the run.
    program: Program = field(repr=False, compare=False)

    def __str__(self) -> str:
        summary = (
            f"{self.kernels} kernels, {self.inplace} in place; arena {self.arena_bytes:,} bytes, "
            f"{self.live_bytes:,} live at most; weights {self.weight_bytes:,} bytes"
        )
        rest = [] if self.is_complete else ["then a later stage, sized from these results"]
        return "\n".join([summary, format_program(self.program), *rest])


def plan(
    model: ModelSource,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
    threads: int | None = None,
    cycle_detection: CycleDetection = "incremental",
) -> Plan:
    """Schedule `model` as `compile` would. The model or `shapes` must fix every input's shape."""
    options = Options.of(shapes, constants, skip, preserve, threads, cycle_detection)
    source = pipeline.prepare(model, options)
    fixed = {v.name: _fixed_shape(v) for v in source.inputs if v not in source.defaults}
    graph = pipeline.specialize(source, options, fixed, {}, {})
    is_complete = end_stage(graph) is None
    program = pipeline.schedule(graph, options, native_target())
    every = kernels(program.commands)
    assert isinstance(program.arena_bytes, int)
    return Plan(
        kernels=len(every),
        inplace=sum(is_in_place(program, kernel) for kernel in every),
        arena_bytes=program.arena_bytes,
        live_bytes=program.live_bytes,
        weight_bytes=program.weight_bytes,
        is_complete=is_complete,
        program=program,
    )


def _fixed_shape(value: Value) -> tuple[int, ...]:
    if (shape := dims.static(value.shape)) is None:
        example = [size if isinstance(size, int) else 1 for size in value.shape or (1,)]
        raise OptionError(
            f"Cannot plan for the input {value}: its shape is not fixed, and so neither is the "
            f'memory.\n  Give the sizes to plan for, like shapes={{"{value.name}": {example}}}.'
        )
    return shape
