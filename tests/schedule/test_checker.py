"""Faults planted in correct programs."""

import pytest

from loopwise.kernel.program import Fail, Kernel
from loopwise.kernel.scalar import Const
from loopwise.kernel.tensors import Access, Buffer, Role
from loopwise.schedule.checker import ProgramError, check_program
from tests.programs import program_of
from tests.schedule.memory.test_planning import (
    AS_WRITTEN,
    RESIDUAL,
    accumulator,
    cache_loop,
    loop_of,
    states_of,
    stream_and_program,
)
from tests.support import parse


def assert_caught(program, message):
    with pytest.raises(ProgramError, match=message):
        check_program(program)


def readdress(kernel, address_of):
    kernel.change_loads(lambda access: Access(access.buffer, (address_of(access),)))


def result(command):
    return command.targets[0].buffer


def test_a_read_before_the_write():
    program = program_of(RESIDUAL)
    program.commands[:2] = program.commands[1::-1]
    assert_caught(program, "not yet written")


def test_an_output_that_is_left_out():
    program = program_of(RESIDUAL)
    program.commands.pop()
    assert_caught(program, "never written")


def test_live_buffers_that_overlap():
    model = parse("g (float[32] x) => (float[32] y) { a = Exp(x)  b = Tanh(x)  y = Sub(a, b) }")
    program = program_of(model, skip="fuse,inplace")
    first, second = sorted(map(result, program.commands[:2]), key=program.offsets.get)
    program.offsets[second] = program.offsets[first] + 64
    assert_caught(program, "is overwritten")


def test_a_product_in_place():
    program = program_of(RESIDUAL)
    program.offsets[result(program.commands[1])] = program.offsets[result(program.commands[0])]
    assert_caught(program, "still to read")


def test_an_access_out_of_bounds():
    program = program_of(RESIDUAL)
    readdress(program.commands[-1], lambda load: load.address + (load.buffer.role is Role.OUTPUT))
    assert_caught(program, "out of bounds")


def test_an_arena_that_is_too_small():
    program = program_of(RESIDUAL)
    program.arena_bytes -= 64
    assert_caught(program, "out of bounds")


def test_loop_state_that_is_read_after_its_update():
    program = program_of(cache_loop("decay"), skip=AS_WRITTEN)
    body = loop_of(program).body
    body.append(next(kernel for kernel in body if kernel.inherited))
    assert_caught(program, "too late")


def test_loop_state_that_is_lost_between_trips():
    program = program_of(cache_loop("decay"), skip=AS_WRITTEN)
    body, (state,) = loop_of(program).body, states_of(program)
    stray = Buffer(state.dtype, (1,), Role.SCRATCH)
    body.append(Kernel((), [Access(stray, (0,))], [Const(0, state.dtype)], ["stray"]))
    program.offsets[stray] = program.offsets[state]
    assert_caught(program, "is overwritten")


def test_stream_states_that_overlap():
    _, program = stream_and_program(accumulator())
    first, second = (state for state in states_of(program) if state.dtype.kind == "f")
    program.offsets[second] = program.offsets[first]
    assert_caught(program, "some of which")


def test_a_check_after_stream_state_has_changed():
    _, program = stream_and_program(accumulator())
    program.commands.append(Fail("too late"))
    assert_caught(program, "spoils state")
