"""The object file: a program's code and weights, and the functions that the header declares."""

import hashlib
from collections.abc import Sequence

import numpy as np

from loopwise.codegen.program import ModuleGenerator
from loopwise.errors import UnsupportedError
from loopwise.kernel.program import Program
from loopwise.recurrence.draws import KEY
from loopwise.runtime.executable import RUN
from loopwise.runtime.keys import SPREAD
from loopwise.runtime.machine import assemble
from loopwise.runtime.memory import SLACK, Array
from loopwise.runtime.state import StreamFacts, state_views
from loopwise.targets.target import ALIGNMENT
from loopwise.tools.export.interface import STATUSES, Interface
from loopwise.tools.export.text import STAMP, encoded, llvm_bytes, template

_MOST_WEIGHT_BYTES = 2_000_000_000  # Code reaches its data by signed 32-bit distances.
_RANGE_BYTES = 16
_BLOCKS = ("%arena", "%weights", "%state", "%workspace")


def object_file(
    interface: Interface, generator: ModuleGenerator, initial: Sequence[Array]
) -> list[bytes | memoryview]:
    """The parts of the file, in order. The program's weights are used up.

    `initial` has the first value of each state of a stream, unless all are zero.
    """
    program, target = generator.program, interface.target
    if program.weight_bytes > _MOST_WEIGHT_BYTES:
        raise UnsupportedError(
            f"Cannot export the model: its weights take {program.weight_bytes:,} bytes, and an "
            f"object file holds {_MOST_WEIGHT_BYTES:,}.\n  Quantize the model, or cut it in parts."
        )
    kernels, weights = generator.module.text(is_private=True), generator.weights.take_small().data
    # LLVM gets zeros after a mark, since weights in its text form would take many times their size.
    digest = hashlib.sha256(f"{interface.prefix} {kernels} {generator.messages}".encode()).digest()
    mark = STAMP.encode() + digest
    common = _llvm(
        "common.ll",
        interface,
        end=interface.layout.end,
        memory_bytes=interface.layout.memory_bytes,
        alignment=ALIGNMENT,
        tag=int.from_bytes(digest[:7]) | 1,
        mark=llvm_bytes(mark),
        mark_bytes=len(mark),
        rest_bytes=len(weights) + 2 * SLACK - len(mark),
        messages=_messages(interface, generator.messages),
        least_status=min(STATUSES.values()),
        known_statuses=len(STATUSES) + 1 + len(generator.messages),
    )
    if generator.driver:
        calls = _stream_calls(interface, generator.driver.facts, initial)
    else:
        calls = _model_calls(interface, program)
    assert target.processor_check is not None
    text = "\n".join([kernels, common, target.processor_check(), calls])
    code = assemble(text, target)
    start = code.index(mark) + SLACK
    return [code[:start], weights, code[start + len(weights) :]]


def _llvm(file: str, interface: Interface, **values: object) -> str:
    """A template of LLVM text, filled in with `values` and with what all of them share."""
    layout = interface.layout
    blocks = (
        f"%arena = getelementptr i8, ptr %base, i64 {layout.arena}",
        f"%weights = getelementptr i8, ptr @export.weights, i64 {SLACK}",
        f"%state = getelementptr i8, ptr %base, i64 {layout.state}",
        f"%workspace = getelementptr i8, ptr %base, i64 {layout.workspace}",
    )
    return template(
        file,
        interface.prefix,
        **values,
        **{f"error_{name}": status for name, status in STATUSES.items()},
        blocks="\n".join(blocks),
        inputs=len(interface.inputs),
        outputs=len(interface.outputs),
    )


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
    lines.append(f"@export.messages = private constant [{len(texts)} x ptr] [{table}]")
    return "\n".join(lines)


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
    return _llvm(
        "model.ll",
        interface,
        parameters=_parameters(inputs + outputs),
        arrays=_table("arrays", inputs + outputs),
        count=len(inputs + outputs),
        sizes=_numbers([tensor.nbytes for tensor in (*interface.inputs, *interface.outputs)]),
        words=_table("words", ["%arena", "%weights", *fed, *outputs]),
        seed=(interface.seed or 0) % 2**64,
        run=RUN,
        spread=SPREAD,
        seed_linkage="internal" if interface.seed is None else "",
    )


def _stream_calls(interface: Interface, facts: StreamFacts, initial: Sequence[Array]) -> str:
    inputs = _names("in", len(interface.inputs))
    outputs, ranges = (_names(kind, len(interface.outputs)) for kind in ("out", "valid"))
    results = [name for pair in zip(outputs, ranges, strict=True) for name in pair]
    image = np.zeros(facts.state_bytes, np.uint8)
    for view, state in zip(state_views(facts.states, image), initial, strict=False):
        if view.size:  # A cache starts empty.
            view[...] = state
    image = np.trim_zeros(image[: facts.saved_bytes], "b")
    return _llvm(
        "stream.ll",
        interface,
        given=_parameters(inputs),
        results=_parameters(results),
        input_arrays=_table("arrays", inputs),
        result_arrays=_table("arrays", results),
        accept_words=_table("words", [*_BLOCKS, *inputs, "%frames.word", "%ends.word"]),
        step_words=_table("words", [*_BLOCKS, *outputs, "%ends.word"]),
        pending_words=_table("words", _BLOCKS),
        input_sizes=_numbers([x.nbytes for x in interface.inputs]),
        timeless_sizes=_numbers([x.nbytes * (x.axis is None) for x in interface.inputs]),
        result_sizes=_numbers([n for y in interface.outputs for n in (y.nbytes, _RANGE_BYTES)]),
        state_bytes=facts.saved_bytes,
        image=llvm_bytes(image.tobytes()),
        image_bytes=len(image),
        chunk=facts.chunk,
    )
