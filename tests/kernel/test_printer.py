from dataclasses import dataclass

from loopwise.graph import Symbol
from loopwise.graph.types import FLOAT32
from loopwise.kernel import format_ir
from loopwise.kernel.loops import Assign, For, Function, Local, Memory, Return, Store
from loopwise.kernel.program import Kernel
from loopwise.kernel.scalar import Reduce
from loopwise.kernel.tensors import Buffer, Computed, Role
from tests.programs import program_of
from tests.support import parse

X, Y = Buffer(FLOAT32, (4, 8), Role.INPUT, "x"), Buffer(FLOAT32, (4,), Role.OUTPUT, "y")
ROW, COLUMN = Symbol("i", 4), Symbol("i", 8)


def test_a_kernel_names_its_loops_and_what_it_uses_twice():
    total = Reduce("add", (COLUMN,), (X[ROW, COLUMN],))
    assert str(Kernel((ROW,), [Y[ROW,]], [total * total], ["Square"])).splitlines() == [
        "out0: float32[4]  # y",
        "in0: float32[4, 8]  # x",
        "kernel i0 < 4:  # Square",
        "  v0 = reduce_add(in0[i0, i1] for i1 < 8)",
        "  out0[i0] = (v0 * v0)",
    ]


def test_a_tensor_prints_its_formula():
    text = str(Computed((4,), (ROW,), X[ROW, ROW // 2] + 0.5, "Add"))
    assert text.endswith("compute i0 < 4:  # Add\n  tmp0[i0] = (in0[i0, (i0 // 2)] + 0.5)")


def test_a_program_states_where_its_buffers_lie():
    text = str(program_of(parse("g (float[4, 8] x) => (float[4, 8] y) { y = Softmax(x) }")))
    assert "] at 0  # Softmax" in text and "Tiling(vector=" in text


def test_a_load_that_outlives_a_store_is_shown_before_it():
    old = Memory(Y, 0, lanes=4)
    body = [Store(old, -old), Store(Memory(X, 0, lanes=4, stride=8), old)]
    assert format_ir(Function([X, Y], [], body)).splitlines()[2:] == [
        "function(in0, out0):",
        "  v0 = out0[0, lanes=4]",
        "  out0[0, lanes=4] = neg(v0)",
        "  in0[0, lanes=4, stride=8] = v0",
    ]


def test_a_statement_that_it_does_not_know_prints_by_its_fields():
    @dataclass
    class While:
        condition: object
        body: list

    count = Local(FLOAT32)
    loop = While(count < 3, [Assign(count, count + 1), Return(2)])
    assert format_ir(For(ROW, [loop])).splitlines()[1:] == [
        "for i0 < 4:",
        "  While(condition=(r0 < 3.0))",
        "  body:",
        "    r0 = (r0 + 1.0)",
        "    Return(status=2)",
    ]


def test_a_deep_expression_needs_no_recursion_and_no_long_line():
    value = X[0, 0]
    for _ in range(3000):
        value = value * value + 1
    assert max(map(len, str(value).splitlines())) < 100
