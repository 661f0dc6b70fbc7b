import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise.codegen import program as generation
from loopwise.codegen.half_floats import half_conversions
from loopwise.runtime.machine import optimized, target_machine
from loopwise.targets.catalog import TARGETS
from tests.programs import program_of
from tests.support import parse
from tests.tools.export.tools import on_x86

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
TYPES = {"bool": 9, "int8": 3, "uint32": 12, "int64": 7, "uint64": 13, "float16": 10, "double": 11}


def cast(x, dtype):
    codes = [onnx.helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in (x.dtype, dtype)]
    old, new = (onnx.TensorProto.DataType.Name(code).lower() for code in codes)
    model = parse(f"g ({old}[N] x) => ({new}[N] y) {{ y = Cast<to={codes[1]}>(x) }}")
    return lw.compile(model).run({"x": x})["y"]


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected)).all()


@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_every_float16_and_every_tie_converts_exactly(wide, target):
    with np.errstate(all="ignore"):
        exact = EVERY_HALF.astype(np.float32)
        ties = (exact[1:] + exact[:-1]) / 2
        extremes = np.float32([65519.9, 65520, 1e30, -1e30, 1e-40, -1e-10])
        x = np.concatenate([exact, ties, *(np.nextafter(ties, ties * k) for k in (0, 2)), extremes])
        assert_same(cast(EVERY_HALF, wide), exact.astype(wide))
        assert_same(cast(x.astype(wide), np.float16), x.astype(np.float16))


def called_but_undefined(text, target):
    machine = target_machine(target)
    assembly = machine.emit_assembly(optimized(text, machine))
    called = re.findall(r"\t(?:callq|jmp|bl|b)\t(\w+)", assembly)
    return set(called) - set(re.findall(r"^(\w+):", assembly, re.MULTILINE))


@pytest.mark.parametrize("name", ["avx512", "avx2", "sse", "neon"])
def test_no_type_needs_a_compilers_library(name):
    inputs = ", ".join(f"{kind}[9] x{code}" for kind, code in TYPES.items())
    results = [(kind, f"y{old}_{new}") for old in TYPES.values() for kind, new in TYPES.items()]
    nodes = [
        f"y{old}_{new} = Cast<to={new}>(x{old})" for old in TYPES.values() for new in TYPES.values()
    ]
    for kind, code in list(TYPES.items())[2:]:
        for op in ("Div", "Mod<fmod=1>", "Pow", "Max", "MatMul"):
            if op != "Pow" or kind[0] != "u":
                results.append((kind, f"{op[:3]}{code}"))
                nodes.append(f"{results[-1][1]} = {op}(x{code}, x{code})")
    outputs = ", ".join(f"{kind}[] {result}" for kind, result in results)
    model = parse(f"g ({inputs}) => ({outputs}) {{ {' '.join(nodes)} }}")
    target = TARGETS[name]
    program = program_of(model, {f"x{code}": (9,) for code in TYPES.values()})
    text = generation.ModuleGenerator(program, [], target).module.text()
    missing = called_but_undefined(text, target)
    assert not [symbol for symbol in missing if symbol.startswith("__")]


@on_x86
@pytest.mark.parametrize(
    ("triple", "form"), [("x86_64-unknown-linux-gnu", "elf"), ("x86_64-apple-darwin", "macho")]
)
def test_conversions_of_doubles_are_defined_too(triple, form):
    target = replace(TARGETS["sse"], triple=triple, object_format=form)
    text = """define double @round_trip(double %x) {
        %narrow = fptrunc double %x to half
        %wide = fpext half %narrow to double
        ret double %wide
    }"""
    assert not called_but_undefined(text + half_conversions(target), target)
