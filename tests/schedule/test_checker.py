"""Faults planted in correct programs."""

import pytest

import loopwise as lw
from loopwise import pipeline
from loopwise.kernel.program import Fail, Loop, kernels
from loopwise.kernel.scalar import transform
from loopwise.kernel.tensors import Access, Role
from loopwise.schedule.checker import ProgramError, check_program
from tests.programs import program_of
from tests.schedule.test_memory import RESIDUAL, cache_loop
from tests.support import noise, parse


def assert_caught(program, message):
    with pytest.raises(ProgramError, match=message):
        check_program(program)


def readdress(kernel, address_of):
    def change(node):
        return Access(node.buffer, (address_of(node),)) if isinstance(node, Access) else node

    kernel.set_roots(transform(kernel.roots, change))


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
    program = program_of(cache_loop("decay"))
    (loop,) = [command for command in program.commands if isinstance(command, Loop)]
    loop.body.append(next(kernel for kernel in loop.body if kernel.inherited))
    assert_caught(program, "too late")


def test_loop_state_that_scratch_overwrites_between_trips():
    program = program_of(cache_loop("decay"))
    (loop,) = [command for command in program.commands if isinstance(command, Loop)]
    (state,) = set().union(*(kernel.inherited for kernel in loop.body))
    program.arena_bytes += 4096
    program.offsets[result(loop.body[-1])] = program.offsets[state]
    assert_caught(program, "overwrit")


@pytest.fixture
def stream_program(monkeypatch):
    model = parse(
        """g (float[16] x, float[16] h, float[16] c)
            => (float[16] y, float[16] h2, float[16] c2) {
            h2 = Add(h, x)  c2 = Mul(c, x)  y = Add(h2, c2)
        }"""
    )
    programs, schedule = [], pipeline.schedule_stream
    monkeypatch.setattr(
        pipeline, "schedule_stream", lambda *args: programs.append(schedule(*args)) or programs[-1]
    )
    lw.stream(model, state={"h": "h2", "c": "c2"}).push({"x": noise(1, 16)})
    return programs[0]


def test_stream_states_that_overlap(stream_program):
    first, second = (b for b in stream_program.offsets if b.role is Role.STATE and b.nbytes == 64)
    stream_program.offsets[second] = stream_program.offsets[first]
    assert_caught(stream_program, "some of which")


def test_a_check_after_stream_state_has_changed(stream_program):
    assert any(kernel.inherited for kernel in kernels(stream_program.commands))
    stream_program.commands.append(Fail("too late"))
    assert_caught(stream_program, "spoils state")
