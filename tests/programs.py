"""Schedules a model without generating code, so that tests can look at the plan."""

import re
from dataclasses import replace

from loopwise import pipeline
from loopwise.codegen.program import ModuleGenerator
from loopwise.options import Options
from loopwise.runtime.machine import optimized, target_machine
from loopwise.targets.catalog import TARGETS
from loopwise.targets.host import available_cores

ARM_WITH_PRODUCTS = replace(TARGETS["neon"], features="+neon,+dotprod,+bf16")
X86_WITH_PRODUCTS = replace(TARGETS["avx512"], features="+avx512vnni,+avx512bf16")


def program_of(model, shapes=None, example=None, target=TARGETS["avx512"], **keywords):
    options = Options.of(**keywords)
    graph = pipeline.prepare(model, options)
    shapes = {value.name: value.shape for value in graph.inputs} | (shapes or {})
    graph = pipeline.specialize(graph, options, shapes, {}, example or {})
    return pipeline.schedule(graph, options, replace(target, cores=available_cores()))


def hottest_loop(assembly, instruction):
    """The instructions of the innermost loop that has most of `instruction`."""
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s\1$", assembly, re.MULTILINE | re.DOTALL)
    body = max((body for _, body in loops), key=lambda body: body.count(instruction))
    return re.findall(r"^\t([a-z].*)", body, re.MULTILINE)


def assembly_of(model, target, **keywords):
    text = ModuleGenerator(program_of(model, target=target, **keywords), [], target).module.text()
    machine = target_machine(target)
    return machine.emit_assembly(optimized(text, machine))
