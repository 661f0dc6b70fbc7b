"""The object file: a program's code and weights, and the functions that the header declares."""

import hashlib
from collections.abc import Sequence

from loopwise.codegen.program import ModuleGenerator, take_weights
from loopwise.errors import UnsupportedError
from loopwise.graph import dims
from loopwise.graph.types import INT64
from loopwise.kernel.loops import Function, If, Memory, Return, Statement, Store
from loopwise.kernel.program import Program
from loopwise.kernel.scalar import as_scalar
from loopwise.kernel.tensors import Buffer, Role
from loopwise.recurrence.draws import KEY
from loopwise.runtime.executable import RUN
from loopwise.runtime.keys import SPREAD
from loopwise.runtime.machine import assemble
from loopwise.runtime.memory import SLACK
from loopwise.streaming import ChunkModel
from loopwise.targets.target import ALIGNMENT
from loopwise.tools.export.interface import STATUSES, Interface
from loopwise.tools.export.text import STAMP, encoded, llvm_bytes, template

_MOST_WEIGHT_BYTES = 2_000_000_000  # Code reaches its data by signed 32-bit distances.
_RANGE_BYTES = 16


def object_file(interface: Interface, program: Program) -> list[bytes | memoryview]:
    """The parts of the file, in order. The program's weights are used up."""
    if program.weight_bytes > _MOST_WEIGHT_BYTES:
        raise UnsupportedError(
            f"Cannot export the model: its weights take {program.weight_bytes:,} bytes, and an "
            f"object file holds {_MOST_WEIGHT_BYTES:,}.\n  Quantize the model, or cut it in parts."
        )
    target, chunks = interface.target, interface.chunks
    generator = ModuleGenerator(program, [], target, bool(chunks and chunks.flushes_denormals))
    if chunks:
        generator.module.add_entry("lengths", _lengths(chunks))
    kernels, weights = generator.module.text(is_private=True), take_weights(program).data
    # LLVM gets zeros after a mark, since weights in its text form would take many times their size.
    digest = hashlib.sha256(f"{interface.prefix} {kernels} {generator.messages}".encode()).digest()
    mark = STAMP.encode() + digest
    common = template(
        "common.ll",
        **_shared(interface),
        tag=int.from_bytes(digest[:7]) | 1,
        mark=llvm_bytes(mark),
        mark_bytes=len(mark),
        rest_bytes=len(weights) + 2 * SLACK - len(mark),
        messages=_messages(interface, generator.messages),
        least_status=min(STATUSES.values()),
        known_statuses=len(STATUSES) + 1 + len(generator.messages),
    )
    calls = _stream_calls(interface, program) if chunks else _model_calls(interface, program)
    assert target.processor_check is not None
    text = "\n".join([kernels, common, target.processor_check(), calls])
    code = assemble(text, target)
    start = code.index(mark) + SLACK
    return [code[:start], weights, code[start + len(weights) :]]


def _shared(interface: Interface) -> dict[str, object]:
    layout = interface.layout
    return {
        **{f"error_{name}": status for name, status in STATUSES.items()},
        **layout._asdict(),
        "memory_bytes": layout.memory_bytes,
        "prefix": interface.prefix,
        "alignment": ALIGNMENT,
        "slack": SLACK,
        "run": RUN,
        "inputs": len(interface.inputs),
        "outputs": len(interface.outputs),
    }


def _messages(interface: Interface, checks: Sequence[str]) -> str:
    prefix, chunks = interface.prefix, interface.chunks
    own = {
        "cpu": f"This processor cannot run code that was exported for {interface.target.name}.",
        "memory": f"The memory is too small, or has not been set up by {prefix}_init.",
        "argument": "A pointer is null, an output overlaps another array, or there are more frames "
        "than a chunk has.",
        "length": f"The stream is exact only for {chunks and chunks.lengths}, in input frames.",
        "order": "A stream is pushed, then ended once, then drained, then reset.",
    }
    texts = [own[name] for name in sorted(STATUSES, key=STATUSES.__getitem__)]
    texts += ["Success.", *checks, "There is no such status."]
    lines = [
        f"@export.message.{index} = private constant {llvm_bytes(encoded(text) + bytes(1))}"
        for index, text in enumerate(texts)
    ]
    table = ", ".join(f"ptr @export.message.{index}" for index in range(len(texts)))
    return "\n".join(
        [*lines, f"@export.messages = private constant [{len(texts)} x ptr] [{table}]"]
    )


def _lengths(chunks: ChunkModel) -> Function:
    """Refuses a length, or gives the number of chunks in all, and then each output's frames."""
    totals = [dims.maximum(output.length, 0) for output in chunks.outputs.values()]
    needed: dims.Dim = 0
    for total, output in zip(totals, chunks.outputs.values(), strict=True):
        own = dims.minimum(total, 1) * dims.ceil_div(total + output.delay, output.frames)
        needed = dims.maximum(needed, own)
    table = Buffer(INT64, (1 + len(totals),), Role.OUTPUT)
    body: list[Statement] = [
        If(as_scalar(dim) < 0, [Return(1)], []) for dim in chunks.lengths.conditions
    ]
    body += [Store(Memory(table, row), as_scalar(n)) for row, n in enumerate([needed, *totals])]
    return Function([table], [chunks.lengths.symbol], body)


def _names(kind: str, count: int) -> list[str]:
    return [f"%{kind}.{index}" for index in range(count)]


def _parameters(names: Sequence[str]) -> str:
    return "".join(f", ptr {name}" for name in names)


def _table(name: str, pointers: Sequence[str]) -> str:
    """Instructions that put `pointers` in an array on the stack."""
    lines = [f"%{name} = alloca [{len(pointers)} x ptr]"]
    for index, pointer in enumerate(pointers):
        lines.append(f"%{name}.{index} = getelementptr ptr, ptr %{name}, i64 {index}")
        lines.append(f"store ptr {pointer}, ptr %{name}.{index}")
    return "\n".join(lines)


def _numbers(numbers: Sequence[int]) -> str:
    return f"[{len(numbers)} x i64] [{', '.join(f'i64 {number}' for number in numbers)}]"


def _model_calls(interface: Interface, program: Program) -> str:
    inputs, outputs = _names("in", len(interface.inputs)), _names("out", len(interface.outputs))
    given = iter(inputs)
    fed = ["%key" if buffer.origin == KEY else next(given) for buffer in program.inputs]
    return template(
        "model.ll",
        **_shared(interface),
        parameters=_parameters(inputs + outputs),
        arrays=_table("arrays", inputs + outputs),
        count=len(inputs + outputs),
        sizes=_numbers([tensor.nbytes for tensor in (*interface.inputs, *interface.outputs)]),
        words=_table("words", ["%arena", "%weights", "%state", *fed, *outputs]),
        seed=(interface.seed or 0) % 2**64,
        spread=SPREAD,
        seed_linkage="internal" if interface.seed is None else "",
    )


def _stream_calls(interface: Interface, program: Program) -> str:
    chunks = interface.chunks
    assert chunks is not None
    inputs, staged = (_names(kind, len(interface.inputs)) for kind in ("in", "staged"))
    outputs, ranges = (_names(kind, len(interface.outputs)) for kind in ("out", "valid"))
    results = [name for pair in zip(outputs, ranges, strict=True) for name in pair]
    places, copies, reports = [], [], []
    for index, (x, offset) in enumerate(
        zip(interface.inputs, interface.layout.staged, strict=True)
    ):
        places.append(f"%staged.{index} = getelementptr i8, ptr %base, i64 {offset}")
        frames = "1" if x.axis is None else "%frames"
        copies.append(
            f"call void @export.stage(ptr %staged.{index}, ptr %in.{index}, i64 {x.outer}, "
            f"i64 {x.frames}, i64 {x.inner * x.dtype.itemsize}, i64 {frames}, ptr %is.missing)"
        )
    for index, y in enumerate(chunks.outputs.values()):
        reports.append(
            f"call void @export.report(ptr %valid.{index}, ptr %base, i64 {index}, i64 %chunk, "
            f"i64 {y.frames}, i64 {y.delay})"
        )
    return template(
        "stream.ll",
        **_shared(interface),
        given=_parameters(inputs),
        results=_parameters(results),
        arrays=_table("arrays", results),
        count=len(results),
        sizes=_numbers([n for y in interface.outputs for n in (y.nbytes, _RANGE_BYTES)]),
        words=_table("words", ["%arena", "%weights", "%state", *staged, *outputs]),
        places="\n".join(places),
        copies="\n".join(copies),
        reports="\n".join(reports),
        state_bytes=program.state_bytes,
        chunk=chunks.chunk,
        warmup=chunks.warmup,
        most_chunks=(chunks.lengths.maximum or 1 << 62) // chunks.chunk,
    )
