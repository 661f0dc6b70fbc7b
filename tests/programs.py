"""Schedules a model without generating code, so that tests can look at the plan."""

from dataclasses import replace

from loopwise import pipeline
from loopwise.codegen.program import ModuleGenerator
from loopwise.options import Options
from loopwise.runtime.machine import optimized, target_machine
from loopwise.targets.catalog import TARGETS
from loopwise.targets.host import available_cores


def program_of(model, shapes=None, example=None, target=TARGETS["avx512"], skip=None, threads=None):
    options = Options.of(skip=skip, threads=threads)
    graph = pipeline.prepare(model, options)
    shapes = {value.name: value.shape for value in graph.inputs} | (shapes or {})
    graph = pipeline.specialize(graph, options, shapes, {}, example or {})
    return pipeline.schedule(graph, options, replace(target, cores=available_cores()))


def assembly_of(model, target, **keywords):
    text = ModuleGenerator(program_of(model, target=target, **keywords), [], target).module.text()
    machine = target_machine(target)
    return machine.emit_assembly(optimized(text, machine))
