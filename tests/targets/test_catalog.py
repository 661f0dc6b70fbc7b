import re

import pytest

import loopwise as lw
from loopwise.cli.demo_model import denoiser
from loopwise.codegen.program import ModuleGenerator
from loopwise.runtime.machine import optimized, target_machine
from loopwise.targets.catalog import TARGETS
from tests.programs import program_of
from tests.support import parse

VECTOR_MULTIPLY_ADD = {
    "avx512": r"vfmadd\d+ps.*%zmm",
    "avx2": r"vfmadd\d+ps.*%ymm",
    "neon": r"fmla\s+v\d+\.4s",
}


@pytest.mark.parametrize("name", VECTOR_MULTIPLY_ADD)
def test_one_generator_gives_vector_code_for_every_target(name):
    target = TARGETS[name]
    program = program_of(denoiser(), {"audio": (1, 1, 1600)}, target=target)
    machine = target_machine(target)
    assembly = machine.emit_assembly(
        optimized(ModuleGenerator(program, [], target).module.text(), machine)
    )
    assert len(re.findall(VECTOR_MULTIPLY_ADD[name], assembly)) > 50
    assert not re.search(r"\b(expf|logf|tanhf)\b", assembly)


def test_a_target_that_cannot_run_here_is_refused(monkeypatch):
    monkeypatch.setenv("LOOPWISE_TARGET", "vax")
    with pytest.raises(lw.OptionError, match="vax"):
        lw.compile(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }"))
