"""`plan`: the schedule of a model, with no machine code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loopwise import pipeline
from loopwise.errors import OptionError
from loopwise.frontends.sources import ModelSource
from loopwise.graph import Graph, Value, dims
from loopwise.jit.mixed import sections_of
from loopwise.kernel.program import Program, kernels
from loopwise.limits import model_in_memory
from loopwise.options import CycleDetection, Names, Options, Precision, Shapes
from loopwise.recurrence import end_stage
from loopwise.recurrence.draws import add_key_input, needs_key
from loopwise.rewrite.expansion import NeedsReference
from loopwise.schedule.listing import format_program, is_in_place
from loopwise.targets.native import native_target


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
    reference_stages: tuple[str, ...] = ()  # The nodes of each stage that runs in Python.

    def __str__(self) -> str:
        summary = (
            f"{self.kernels} kernels, {self.inplace} in place; arena {self.arena_bytes:,} bytes, "
            f"{self.live_bytes:,} live at most; weights {self.weight_bytes:,} bytes"
        )
        rest = [
            f"then slowly, by NumPy or onnx.reference: {each}" for each in self.reference_stages
        ]
        if not rest and not self.is_complete:
            rest = ["then a later stage, sized from these results"]
        return "\n".join([summary, format_program(self.program), *rest])


@model_in_memory
def plan(
    model: ModelSource,
    *,
    inputs: Names = None,
    outputs: Names = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
    precision: Precision = "float32",
    threads: int | None = None,
    cycle_detection: CycleDetection = "incremental",
) -> Plan:
    """Schedule `model` as `compile` would. The model or `shapes` must fix every input's shape."""
    options = Options.of(
        shapes,
        constants,
        skip,
        preserve,
        threads,
        cycle_detection,
        inputs=inputs,
        outputs=outputs,
        precision=precision,
    )
    source, slow = _first_stage(model, options)
    if needs_key(source):
        add_key_input(source)
    fixed = {v.name: _fixed_shape(v) for v in source.inputs if v not in source.defaults}
    graph = pipeline.specialize(source, options, fixed, {}, {})
    is_complete = end_stage(graph) is None and not slow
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
        reference_stages=slow,
    )


def _first_stage(model: ModelSource, options: Options) -> tuple[Graph, tuple[str, ...]]:
    """The native graph that a run starts with, and the stages that are not native."""
    try:
        return pipeline.prepare(model, options), ()
    except NeedsReference:
        whole = pipeline.load(model, options)
    sections = sections_of(whole)
    first = sections[0].model if sections[0].is_native else Graph(whole.context)
    slow = tuple(str(each) for each in sections if not each.is_native)
    return pipeline.prepare(first, options.applied()), slow


def _fixed_shape(value: Value) -> tuple[int, ...]:
    if (shape := dims.static(value.shape)) is None:
        example = [size if isinstance(size, int) else 1 for size in value.shape or (1,)]
        raise OptionError(
            f"Cannot plan for the input {value}: its shape is not fixed, and so neither is the "
            f'memory.\n  Give the sizes to plan for, like shapes={{"{value.name}": {example}}}.'
        )
    return shape
