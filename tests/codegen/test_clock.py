import pytest

from loopwise.codegen.module import Module
from loopwise.graph.types import INT64
from loopwise.kernel.loops import Function, Local, Memory, ReadClock, Store
from loopwise.kernel.tensors import Buffer, Role
from loopwise.runtime.machine import optimized, target_machine
from loopwise.targets.catalog import TARGETS


@pytest.mark.parametrize(
    ("name", "words"), [("avx2", ("rdtsc", "lfence")), ("neon", ("cntvct_el0", "isb"))]
)
def test_the_clock_is_one_that_user_code_may_read(name, words):
    target, now, out = TARGETS[name], Local(INT64), Buffer(INT64, (1,), Role.OUTPUT)
    module = Module(target)
    module.add_entry("now", Function([out], [], [ReadClock(now), Store(Memory(out, 0), now)]))
    machine = target_machine(target)
    assembly = machine.emit_assembly(optimized(module.text(), machine)).lower()
    assert all(word in assembly for word in words)
