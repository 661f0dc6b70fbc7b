"""`export`: a model or a stream as an object file for C, or as a module for JavaScript."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from loopwise import pipeline
from loopwise.codegen.exported import exported_entries
from loopwise.codegen.program import ModuleGenerator
from loopwise.codegen.weights import WeightLayout
from loopwise.errors import OptionError, UnsupportedError, quoted
from loopwise.frontends.snapshot import path_of
from loopwise.frontends.sources import ModelSource
from loopwise.graph import Array, Graph, dims
from loopwise.jit.step_compiler import growing_chunks, scan
from loopwise.limits import model_in_memory
from loopwise.options import CycleDetection, Names, Options, Precision, Shapes
from loopwise.recurrence import end_stage
from loopwise.recurrence.draws import add_key_input, add_key_state, needs_key
from loopwise.recurrence.stages import is_sized_throughout
from loopwise.rewrite.deciding import deciding_inputs
from loopwise.rewrite.expansion import NeedsReference
from loopwise.runtime.drafts import explained
from loopwise.runtime.step_stream import StepFeed
from loopwise.streaming import ChunkModel, Request, to_chunks
from loopwise.streaming.denormals import may_flush_denormals
from loopwise.streaming.fixed_room import close_steps
from loopwise.streaming.steps import initial_state, require_state_pairs
from loopwise.targets.catalog import export_target
from loopwise.targets.target import Target
from loopwise.tools.export.example import cmake_lists, example
from loopwise.tools.export.folder import is_foreign, require_room, write_folder
from loopwise.tools.export.header import header
from loopwise.tools.export.interface import describe
from loopwise.tools.export.objects import object_file
from loopwise.tools.export.text import default_prefix, require_prefix
from loopwise.tools.export.vector import make_vector
from loopwise.tools.export.web import web_files, web_names


@dataclass(frozen=True, slots=True)
class Export:
    """What `export` wrote."""

    name: str  # The prefix of the C names.
    target: str
    object: Path  # For wasm: the module,
    header: Path  # its types,
    example: Path  # and a page.
    memory_bytes: int  # What each instance takes.
    weight_bytes: int
    system: str  # "web" for wasm, and "none" for a microcontroller.
    files: tuple[Path, ...]
    flash_bytes: int | None  # On a microcontroller: the code and the weights.
    stack_bytes: int | None  # There and in wasm: the most that a call takes.


@model_in_memory
def export(
    model: ModelSource,
    out: str | os.PathLike[str],
    *,
    name: str | None = None,
    target: str | None = None,
    system: str | None = None,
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
    """Write `<name>.o`, `<name>.h`, `example.c` and `CMakeLists.txt` to the folder `out`.

    With `time`, `chunk`, `hop` or `state`, as for `stream`, the model is exported as a stream.
    `name` starts every C name, and by default comes from the model's file. Inputs with a default
    keep it.

    `target` is "avx2", "avx512", "sse", "neon", "armv7", "cortex-m4" or "cortex-m55", and `system`
    is "linux", "windows", "macos", "ios" or "android". Both are this machine's by default. The
    target "wasm" gives `<name>.wasm`, `<name>.mjs`, their types and `example.html` instead.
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
    processor = export_target(target, system)
    prefix = default_prefix(Path(path_of(model) or "model").stem) if name is None else name
    require_prefix(prefix)
    if not isinstance(out, str | os.PathLike):
        raise OptionError(f"`out` must be the path of a folder, not {out!r}.")
    folder, is_web = Path(out), processor.object_format == "wasm"
    names = [f"{prefix}.wasm", *web_names(prefix)] if is_web else _c_names(prefix, folder)
    require_room(folder, names)

    source, options = pipeline.load(model, options), options.applied()
    source = pipeline.without_defaults(source, request.time or (), request.state or ())
    graph = _native_graph(source, request, options)
    generator, chunks, initial = _generate(graph, request, options, processor)
    interface = describe(prefix, generator, chunks, options.seed or 0)
    code = object_file(interface, generator, initial)
    if is_web:
        texts = web_files(interface, code.tag)
    else:
        vector = make_vector(source, request, options, interface)
        texts = [header(interface), example(interface, vector), cmake_lists(interface)]
    contents: list[Sequence[bytes | memoryview]] = [code.parts, *([t.encode()] for t in texts)]
    write_folder(folder, dict(zip(names, contents, strict=False)))
    files = tuple(folder / each for each in names)
    head, demo = (files[2], files[-1]) if is_web else files[1:3]
    sizes = interface.layout.memory_bytes, generator.program.weight_bytes
    needs = code.flash_bytes, code.stack_bytes
    return Export(
        prefix, processor.name, files[0], head, demo, *sizes, processor.system, files, *needs
    )


def _c_names(prefix: str, folder: Path) -> list[str]:
    """A project's own CMakeLists.txt stays."""
    build = "CMakeLists.txt"
    with explained(folder):
        return [
            f"{prefix}.o",
            f"{prefix}.h",
            "example.c",
            *[build] * (not is_foreign(folder / build)),
        ]


def _generate(
    graph: Graph, request: Request, options: Options, target: Target
) -> tuple[ModuleGenerator, ChunkModel | None, list[Array]]:
    """Also gives the chunks of a stream, and the first value of each state unless all are zero."""
    chunks, initial = None, list[Array]()
    if target.is_microcontroller:  # Transformed weights take several times the flash.
        options = replace(options, skip=options.skip | {"winograd"})
    if request == Request():
        fixed = _fixed_model(graph.clone(), options)
        target = _keeping_denormals(target, lambda: may_flush_denormals(fixed))
        program = pipeline.schedule(fixed, options, target)
    else:
        if request.state:
            chunks, initial = _steps_in_chunks(graph.clone(), request, options, target)
        else:
            use = {"is_driven": True, "is_native": True, "is_exported": True}
            chunks = to_chunks(
                graph.clone(), request, options, is_frugal=target.is_microcontroller, **use
            )
        target = _keeping_denormals(target, lambda: chunks.flushes_denormals)
        program = pipeline.schedule_chunks(chunks, options, target)
    flushes = bool(chunks and chunks.flushes_denormals)
    weights = WeightLayout(program, shares_tables=False)
    generator = ModuleGenerator(program, [], target, flushes, exported_entries, weights=weights)
    return generator, chunks, initial


def _keeping_denormals(target: Target, may_flush: Callable[[], bool]) -> Target:
    """Without its vector unit, if that flushes denormals and an output could show it."""
    if target.exact_features is None or may_flush():
        return target
    return replace(target, features=target.exact_features, registers=8)


def _native_graph(source: Graph, request: Request, options: Options) -> Graph:
    try:
        return pipeline.prepare(source, options, for_stream=request != Request())
    except NeedsReference as error:
        raise UnsupportedError(
            f"Cannot export a model that needs Python to run.\n{error}"
        ) from None


def _steps_in_chunks(
    step: Graph, request: Request, options: Options, target: Target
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
    cut = steps.in_chunks if target.is_microcontroller else steps.in_runs
    if (chunks := cut(int(request.chunk or 1), options)) is None:
        raise UnsupportedError(
            "Cannot export the model: the shapes or axes of a step depend on data, and exported "
            "code has fixed sizes.\n  Fix the inputs that decide them with --constants."
        )
    return chunks, [steps.initial[name] for name in pairs]


def _fixed_model(source: Graph, options: Options) -> Graph:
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
    return graph
