"""`export`: a model or a stream as an object file, a C header and an example."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from loopwise import pipeline
from loopwise.codegen.driver import Driver
from loopwise.codegen.program import ModuleGenerator
from loopwise.codegen.weights import WeightLayout
from loopwise.errors import OptionError, UnsupportedError, quoted
from loopwise.frontends.snapshot import path_of
from loopwise.frontends.sources import ModelSource
from loopwise.graph import Array, Graph, dims
from loopwise.jit.step_compiler import growing_chunks, scan
from loopwise.kernel.program import Program
from loopwise.limits import model_in_memory
from loopwise.options import CycleDetection, Names, Options, Precision, Shapes
from loopwise.recurrence import end_stage
from loopwise.recurrence.draws import add_key_input, add_key_state, needs_key
from loopwise.recurrence.stages import is_sized_throughout
from loopwise.rewrite.deciding import deciding_inputs
from loopwise.rewrite.expansion import NeedsReference
from loopwise.runtime.step_stream import StepFeed
from loopwise.streaming import ChunkModel, Request, to_chunks
from loopwise.streaming.fixed_room import close_steps
from loopwise.streaming.steps import initial_state, require_state_pairs
from loopwise.targets.catalog import export_target
from loopwise.targets.target import Target
from loopwise.tools.export.example import example
from loopwise.tools.export.folder import require_room, write_folder
from loopwise.tools.export.header import header
from loopwise.tools.export.interface import describe
from loopwise.tools.export.objects import object_file
from loopwise.tools.export.text import default_prefix, require_prefix
from loopwise.tools.export.vector import make_vector


@dataclass(frozen=True, slots=True)
class Export:
    """What `export` wrote."""

    name: str  # The prefix of the C names.
    target: str
    object: Path
    header: Path
    example: Path
    memory_bytes: int  # What the caller provides for each instance.
    weight_bytes: int


@model_in_memory
def export(
    model: ModelSource,
    out: str | os.PathLike[str],
    *,
    name: str | None = None,
    target: str | None = None,
    time: Mapping[str, int] | None = None,
    chunk: int | None = None,
    hop: int | None = None,
    state: Mapping[str, str] | None = None,
    capacity: int | None = None,
    inputs: Names = None,
    outputs: Names = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
    precision: Precision = "float32",
    seed: int | None = None,
    cycle_detection: CycleDetection = "incremental",
) -> Export:
    """Write `<name>.o`, `<name>.h` and `example.c` to the folder `out`, for use from C.

    With `time`, `chunk`, `hop` or `state`, as for `stream`, the model is exported as a stream.
    `name` starts every C name, and by default comes from the model's file. `target` is "avx2",
    "avx512" or "neon". Inputs with a default keep it.
    """
    request = Request(time, chunk, hop, state, capacity)
    options = Options.of(
        shapes,
        constants,
        skip,
        preserve,
        1,
        cycle_detection,
        seed,
        inputs=inputs,
        outputs=outputs,
        precision=precision,
    )
    options = replace(options, seed=options.seed or 0)
    processor = export_target(target)
    prefix = default_prefix(Path(path_of(model) or "model").stem) if name is None else name
    require_prefix(prefix)
    if not isinstance(out, str | os.PathLike):
        raise OptionError(f"`out` must be the path of a folder, not {out!r}.")
    folder, names = Path(out), [f"{prefix}.o", f"{prefix}.h", "example.c"]
    require_room(folder, names)

    graph, chunks, initial = _native_graph(model, request, options), None, list[Array]()
    options = options.applied()
    if request == Request():
        program = _schedule_model(graph.clone(), options, processor)
    else:
        if request.state:
            chunks, initial = _steps_in_chunks(graph.clone(), request, options)
        else:
            chunks = to_chunks(graph.clone(), request, options, is_native=True)
        program = pipeline.schedule_chunks(chunks, options, processor)
    flushes = bool(chunks and chunks.flushes_denormals)
    weights = WeightLayout(program, shares_tables=False)
    generator = ModuleGenerator(
        program, [], processor, flushes, Driver.chunk_entries, weights=weights
    )
    interface = describe(prefix, generator, chunks, options.seed or 0)
    code = object_file(interface, generator, initial)
    source = example(interface, make_vector(graph, request, options, interface))
    contents = code, [header(interface).encode()], [source.encode()]
    write_folder(folder, dict(zip(names, contents, strict=True)))
    obj, head, demo = (folder / each for each in names)
    memory_bytes = interface.layout.memory_bytes
    return Export(prefix, processor.name, obj, head, demo, memory_bytes, program.weight_bytes)


def _native_graph(model: ModelSource, request: Request, options: Options) -> Graph:
    try:
        graph = pipeline.prepare(model, options, for_stream=request != Request())
    except NeedsReference as error:
        raise UnsupportedError(
            f"Cannot export a model that needs Python to run.\n{error}"
        ) from None
    return pipeline.without_defaults(graph, request.time or (), request.state or ())


def _steps_in_chunks(
    step: Graph, request: Request, options: Options
) -> tuple[ChunkModel, list[Array]]:
    """The model, and the first value of each state."""
    pairs = dict(request.state or {})
    require_state_pairs(step, pairs)
    if needs_key(step):
        pairs |= add_key_state(step, options.seed or 0)
    growth = close_steps(step, pairs, request)
    if growth.rates:
        if (request.chunk or 1) != 1:
            raise OptionError("A state that grows is exported for single steps. Leave out `chunk`.")
        inputs = {value.name: value for value in step.inputs}
        empty = np.zeros(0)
        first = [empty if x in growth.rates else initial_state(step, inputs[x]) for x in pairs]
        return growing_chunks(step, pairs, growth, options), first
    fed = (value for value in step.inputs if value.name not in pairs)
    feeds = tuple(StepFeed(v.name, dims.static(v.shape) or (), True, None) for v in fed)
    steps = scan(step, pairs, feeds, options)
    if (chunks := steps.in_chunks(int(request.chunk or 1), options)) is None:
        raise UnsupportedError(
            "Cannot export the model: the shapes or axes of a step depend on data, and exported "
            "code has fixed sizes.\n  Fix the inputs that decide them with --constants."
        )
    return chunks, [steps.initial[name] for name in pairs]


def _schedule_model(source: Graph, options: Options, target: Target) -> Program:
    if open_inputs := [value for value in source.inputs if dims.static(value.shape) is None]:
        flags = " ".join(
            f"--shapes {value.name}="
            + ",".join(str(n if isinstance(n, int) else 1) for n in value.shape or (1,))
            for value in open_inputs
        )
        raise OptionError(
            f"Cannot export the model: the shape of {', '.join(map(str, open_inputs))} is open.\n  "
            f"Give the sizes to export for, like {flags} (in Python, `shapes`),\n  "
            "or export a stream with --time, --chunk, --hop or --state."
        )
    if needs_key(source):
        add_key_input(source)
    shapes = {value.name: value.shape or () for value in source.inputs}
    graph = pipeline.specialize(source, options, shapes, {}, {})
    unsized = next((node for node in graph.nodes() if not is_sized_throughout(node)), None)
    deciding = sorted(deciding_inputs(graph))
    if stage := end_stage(graph):
        unsized = unsized or stage.graph.nodes()[-1]
    if stage or deciding:
        advice = f"Fix {quoted(deciding)} with --constants (in Python, `constants`)."
        raise UnsupportedError(
            f"Cannot export the model: the shapes or axes of {unsized or 'an operator'} depend on "
            "data, and exported code has fixed sizes.\n  "
            + (advice if deciding else "Cut the model before that operator.")
        )
    return pipeline.schedule(graph, options, target)
