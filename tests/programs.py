"""Schedules a model without generating code, so that tests can look at the plan."""

from dataclasses import replace

from loopwise import pipeline
from loopwise.options import Options
from loopwise.targets.catalog import TARGETS
from loopwise.targets.host import available_cores


def program_of(model, shapes=None, example=None, target=TARGETS["avx512"], skip=None, threads=None):
    options = Options.of(skip=skip, threads=threads)
    graph = pipeline.prepare(model, options)
    shapes = {value.name: value.shape for value in graph.inputs} | (shapes or {})
    graph = pipeline.specialize(graph, options, shapes, {}, example or {})
    return pipeline.schedule(graph, options, replace(target, cores=available_cores()))
