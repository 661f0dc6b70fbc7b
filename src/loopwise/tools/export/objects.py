"""The object file: a program's code and weights, and its public functions."""

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from loopwise.codegen.program import ModuleGenerator
from loopwise.errors import UnsupportedError
from loopwise.runtime.machine import optimized, target_machine
from loopwise.runtime.memory import Array
from loopwise.targets.target import ALIGNMENT
from loopwise.tools.export.calls import public_functions
from loopwise.tools.export.interface import Interface
from loopwise.tools.export.text import STAMP, llvm_bytes
from loopwise.tools.export.wasm import linked, with_exports

_MOST_WEIGHT_BYTES = 2_000_000_000  # Code reaches its data by signed 32-bit distances.
_LIBRARY_STACK = 128  # For `memcpy`, `memset` and a compiler's arithmetic, which call no further.
_GLUE = r"(define internal \w+ @(?:(?:export|mode)\.\w+|\w+\.(?:private|body))\([^{]*\)) \S+ \{"
_FUNCTION = re.compile(r"^(\w[\w.]*):\n(.*?)^(?:\.Lfunc_end|\tend_function)", re.DOTALL | re.M)


class ObjectFile(NamedTuple):
    parts: list[bytes | memoryview]
    tag: int  # It differs between models.
    flash_bytes: int | None  # These two are known where someone must provide for them.
    stack_bytes: int | None


def object_file(
    interface: Interface, generator: ModuleGenerator, initial: Sequence[Array]
) -> ObjectFile:
    """The program's weights are used up. `initial` is as for `public_functions`."""
    program, target, slack = generator.program, interface.target, interface.layout.slack
    if program.weight_bytes > _MOST_WEIGHT_BYTES:
        raise UnsupportedError(
            f"Cannot export the model: its weights take {program.weight_bytes:,} bytes, and an "
            f"object file holds {_MOST_WEIGHT_BYTES:,}.\n  Quantize the model, or cut it in parts."
        )
    kernels, weights = generator.module.text(is_private=True), generator.weights.take_small().data
    digest = hashlib.sha256(f"{interface.prefix} {kernels} {generator.messages}".encode()).digest()
    mark, tag = STAMP.encode() + digest, int.from_bytes(digest[:7]) | 1
    # LLVM gets zeros after a mark, since weights in its text form would take many times their size.
    known, zeros = f"[{len(mark)} x i8]", f"[{len(weights) + 2 * slack - len(mark)} x i8]"
    room = f"""@export.weights = private constant <{{ {known}, {zeros} }}>
        <{{ {llvm_bytes(mark)}, {zeros} zeroinitializer }}>, align {ALIGNMENT}"""
    text = "\n".join([kernels, room, public_functions(interface, generator, initial, tag)])
    if target.object_format == "wasm":
        text = with_exports(text, interface.prefix)
    machine = target_machine(target)
    stack = None
    if frame_bytes := target.architecture.frame_bytes:
        stack = _stack_bytes(machine.emit_assembly(_module(text, interface, machine)), frame_bytes)
    code: bytes = machine.emit_object(_module(text, interface, machine))
    if target.object_format == "wasm":
        assert stack is not None
        code = linked(code, stack, tag)
    if target.is_microcontroller:  # No other object there has this note, so GNU ld would warn.
        code = code.replace(b".note.GNU-stack", b".note.any-stack")
    start = code.index(mark) + slack
    parts: list[bytes | memoryview] = [code[:start], weights, code[start + len(weights) :]]
    return ObjectFile(parts, tag, _flash_bytes(code) if target.is_microcontroller else None, stack)


def _flash_bytes(code: bytes) -> int:
    sections = llvm.ObjectFileRef.from_data(code).sections()
    loaded = (b".text", b".rodata", b".ARM.exidx")
    return sum(each.size() for each in sections if (each.name() or b"").startswith(loaded))


def _module(text: str, interface: Interface, machine: Any) -> Any:
    """Each public function takes in all that it calls but kernels, so that its checks fold away."""
    module = optimized(re.sub(_GLUE, r"\1 alwaysinline #1 {", text), machine)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    inliner, tidier = llvm.create_new_module_pass_manager(), builder.getFunctionPassManager()
    inliner.add_always_inliner_pass()
    inliner.run(module, builder)
    for function in module.functions:
        if function.name.startswith(f"{interface.prefix}_"):
            tidier.run(function, builder)
            later = list(function.blocks)[1:]
            assert not any(" = alloca " in str(block) for block in later), "a frame of open size"
    return module


def _stack_bytes(assembly: str, frame_bytes: Callable[[str], int]) -> int:
    """The most that any call takes. No function calls itself, or has a frame of open size."""
    bodies = dict(_FUNCTION.findall(assembly))

    @cache
    def deepest(name: str) -> int:
        called = set(re.findall(r"[\w.]+", bodies[name])).intersection(bodies) - {name}
        return frame_bytes(bodies[name]) + max(map(deepest, called), default=_LIBRARY_STACK)

    return max(map(deepest, bodies))
