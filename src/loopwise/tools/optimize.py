"""`optimize` and its relatives, which rewrite an ONNX model into a smaller one."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from loopwise import pipeline, recurrence
from loopwise.errors import UnsupportedError
from loopwise.frontends.onnx.declarations import confine_declarations
from loopwise.frontends.onnx.saving import save_graph
from loopwise.frontends.onnx.writer import count_copies, write_model
from loopwise.frontends.overwriting import require_inputs_kept
from loopwise.frontends.sources import ModelSource, load_graph
from loopwise.graph import Graph
from loopwise.graph.inputs import separate_dimensions
from loopwise.limits import model_in_memory
from loopwise.options import Names, Options, Shapes
from loopwise.rewrite.registry import find_transform
from loopwise.rewrite.rule import Rule
from loopwise.rewrite.simplify import simplify
from loopwise.rewrite.specialize import apply_options, require_preserved_names
from loopwise.rewrite.transform import Transform

TransformSource: TypeAlias = str | Transform | type[Transform]


@model_in_memory
def optimize(
    model: ModelSource,
    *,
    inputs: Names = None,
    outputs: Names = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
    transforms: Iterable[TransformSource] = (),
) -> onnx.ModelProto:
    """A smaller model with the same interface and results. `transforms` run besides our own."""
    options = Options.of(shapes, constants, skip, preserve, inputs=inputs, outputs=outputs)
    graph = prepared_graph(model, options)
    optimize_graph(graph, options, transforms)
    return write_model(graph)


@model_in_memory
def optimize_file(
    model: ModelSource,
    path: str | os.PathLike[str],
    *,
    inputs: Names = None,
    outputs: Names = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    skip: Names = None,
    preserve: Names = None,
    transforms: Iterable[TransformSource] = (),
    external_data: bool = False,
) -> list[Path]:
    """Optimizes a model of any size, writes it to `path` atomically, and returns the files."""
    require_inputs_kept(path, model, may_replace_onnx=True)
    options = Options.of(shapes, constants, skip, preserve, inputs=inputs, outputs=outputs)
    graph = prepared_graph(model, options)
    optimize_graph(graph, options, transforms)
    return save_graph(graph, path, external=external_data)


@model_in_memory
def apply_transform(
    transform: TransformSource, model: ModelSource, *, preserve: Names = None
) -> onnx.ModelProto:
    """The model after one transform, with no other pass."""
    graph = prepared_graph(model, Options.of(preserve=preserve))
    transform_graph(graph, transform)
    return write_model(graph)


def prepared_graph(model: ModelSource, options: Options) -> Graph:
    graph = load_graph(model)
    if graph.context.origin is not None and graph.context.origin.training_info:
        raise UnsupportedError(
            "Cannot optimize a model with training_info, whose graphs may read and update any "
            "weight.\n  Export it for inference."
        )
    recurrence.resolve_delays(graph)
    apply_options(graph, options)
    separate_dimensions(graph)
    require_preserved_names(graph)
    return graph


def transform_graph(graph: Graph, source: TransformSource) -> int:
    transform = find_transform(source)
    simplify(graph, Options(skip=frozenset({"all"})))  # Transforms need the types.
    count = transform.apply(graph)
    confine_declarations(graph)
    return count


def optimize_graph(
    graph: Graph,
    options: Options,
    transforms: Iterable[TransformSource] = (),
    progress: Callable[[str], None] = lambda step: None,
) -> Counter[str]:
    """Returns how often each rule and transform applied."""
    sources = [transforms] if isinstance(transforms, str | Transform | type) else transforms
    extra = [find_transform(source) for source in sources]
    # LOOPWISE_SKIP may name the passes of the native compiler too.
    options.require_known_passes([*dict.fromkeys([*pipeline.PASSES, *(x.name for x in extra)])])
    rules = [each for each in extra if isinstance(each, Rule)]
    applied = simplify(graph, options, rules=rules, progress=progress)
    if recurrence.has_loops(graph) and any(map(options.runs, recurrence.PASS_NAMES)):
        progress("Moving work out of loops")
        recurrence.optimize_loops(graph, options)
        applied += simplify(graph, options, rules=rules, progress=progress)
    for each in extra:
        if not isinstance(each, Rule) and options.runs(each.name) and (count := each.apply(graph)):
            applied[each.name or type(each).__name__] += count
            applied += simplify(graph, options, rules=rules, progress=progress)
    confine_declarations(graph)
    return applied


def operator_counts(graph: Graph) -> Counter[str]:
    """The nodes of each operator, as a file would hold them, subgraphs included."""
    counts: Counter[str] = Counter()
    for each in graph.walk():
        counts.update(f"{node.domain}.{node.op_type}".lstrip(".") for node in each.members)
        counts["Identity"] += count_copies(each, is_root=each is graph)
    return +counts
