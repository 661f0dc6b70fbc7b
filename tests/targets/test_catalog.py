import re

import pytest

import loopwise as lw
from loopwise.cli.demo_model import denoiser
from loopwise.codegen.program import ModuleGenerator
from loopwise.runtime.machine import optimized, target_machine
from loopwise.targets.catalog import TARGETS, export_target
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


@pytest.mark.parametrize(
    ("target", "system"),
    [(name, system) for name, each in TARGETS.items() for system in each.architecture.triples],
)
def test_every_system_gets_an_object_of_its_own_format(tmp_path, target, system):
    starts = {"windows": (b"\x64\x86", b"\x64\xaa"), "web": b"\0asm"}
    starts |= dict.fromkeys(("macos", "ios"), b"\xcf\xfa\xed\xfe")
    model = parse("g (float[1,1,T] x) => (float[1,1,T] y) { s = Sin(x)  y = Floor(s) }")
    written = lw.export(model, tmp_path, target=target, system=system, time={"x": 2})
    assert written.object.read_bytes().startswith(starts.get(system, b"\x7fELF"))
    assert (written.target, written.system) == (target, system)


def test_a_system_alone_brings_its_usual_processor():
    assert [export_target(None, system).name for system in ("iOS", "android")] == ["neon"] * 2
    assert export_target("Cortex_M4").system == "none"


@pytest.mark.parametrize(
    ("target", "system", "words"),
    [
        (None, "window", 'Did you mean "windows"'),
        ("armv7", "ios", '"linux".*"android"'),
        ("wasm", "linux", "Leave out `system`"),
    ],
)
def test_a_system_that_does_not_fit_is_refused(target, system, words):
    with pytest.raises(lw.OptionError, match=words):
        export_target(target, system)
