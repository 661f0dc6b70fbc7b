"""An export's public functions in LLVM text. They check their arguments, and call its entries."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from loopwise.codegen.program import ModuleGenerator
from loopwise.kernel.program import Program
from loopwise.recurrence.draws import KEY
from loopwise.runtime.executable import RUN
from loopwise.runtime.keys import SPREAD
from loopwise.runtime.memory import Array
from loopwise.runtime.state import WAITING, StreamFacts, control_words, state_views
from loopwise.targets.target import ALIGNMENT
from loopwise.tools.export.interface import STATUSES, Interface
from loopwise.tools.export.text import encoded, llvm_bytes, template

_BLOCKS = ("ptr %arena", "ptr %weights", "ptr %state", "ptr %workspace")
_FUNCTION = re.compile(r"^define .*?^\}", re.DOTALL | re.MULTILINE)


def public_functions(
    interface: Interface, generator: ModuleGenerator, initial: Sequence[Array], tag: int
) -> str:
    """`initial` has the first value of each state of a stream, unless all are zero.

    `tag` marks the memory that has been set up for this model.
    """
    common = _llvm(
        "common.ll",
        interface,
        end=interface.layout.end,
        memory_bytes=interface.layout.memory_bytes,
        alignment=ALIGNMENT,
        tag=tag,
        messages=_messages(interface),
        least_status=min(STATUSES.values()),
        known_statuses=len(interface.messages) - 1,
    )
    if generator.driver:
        calls = _stream_calls(interface, generator.driver.facts, initial)
    else:
        calls = _model_calls(interface, generator.program)
    target = interface.target
    attributes = (
        f"attributes #1 = {{ {target.function_attributes} {target.architecture.baseline} }}"
    )
    return "\n".join(
        [common, target.processor_check(), _FUNCTION.sub(_allocas_first, calls), attributes]
    )


def _llvm(file: str, interface: Interface, **values: object) -> str:
    """A template of LLVM text, filled in with `values` and with what all of them share."""
    layout, bits = interface.layout, 8 * interface.target.architecture.pointer_bytes
    blocks = (
        f"%arena = getelementptr i8, ptr %base, i64 {layout.arena}",
        f"%weights = getelementptr i8, ptr @export.weights, i64 {layout.slack}",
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
        size=f"i{bits}",
        widened="bitcast" if bits == 64 else "zext",
    )


def _messages(interface: Interface) -> str:
    texts = interface.messages
    lines = [
        f"@export.message.{index} = private constant {llvm_bytes(encoded(text) + bytes(1))}"
        for index, text in enumerate(texts)
    ]
    table = ", ".join(f"ptr @export.message.{index}" for index in range(len(texts)))
    lines.append(f"@export.messages = private constant [{len(texts)} x ptr] [{table}]")
    return "\n".join(lines)


def _pointers(kind: str, tensors: Sequence[object]) -> list[str]:
    return [f"ptr %{kind}.{index}" for index in range(len(tensors))]


def _parameters(arguments: Sequence[str]) -> str:
    return "".join(f", {each}" for each in arguments)


def _allocas_first(function: re.Match[str]) -> str:
    """A frame has a fixed size only if they precede all branches, those of inlined calls too."""
    head, *body = function[0].splitlines()
    return "\n".join([head, *sorted(body, key=lambda line: " = alloca " not in line)])


def _table(name: str, arguments: Sequence[str]) -> str:
    """Instructions that put each of `arguments` at the front of a 64-bit word on the stack."""
    lines = [f"%{name} = alloca [{len(arguments)} x i64]"]
    for index, argument in enumerate(arguments):
        lines.append(f"%{name}.{index} = getelementptr i64, ptr %{name}, i64 {index}")
        lines.append(f"store {argument}, ptr %{name}.{index}")
    return "\n".join(lines)


def _sizes(sizes: Iterable[tuple[int, int, int]]) -> str:
    """A table of `%Size` in common.ll."""
    rows = ["%Size {{ i64 {}, i64 {}, i64 {} }}".format(*each) for each in sizes]
    return f"[{len(rows)} x %Size] [{', '.join(rows)}]"


def _fixed(sizes: Iterable[int]) -> str:
    return _sizes((size, 0, 0) for size in sizes)


def _model_calls(interface: Interface, program: Program) -> str:
    inputs, outputs = _pointers("in", interface.inputs), _pointers("out", interface.outputs)
    given = iter(inputs)
    fed = ["ptr %key" if buffer.origin == KEY else next(given) for buffer in program.inputs]
    return _llvm(
        "model.ll",
        interface,
        parameters=_parameters(inputs + outputs),
        arrays=_table("arrays", inputs + outputs),
        count=len(inputs + outputs),
        sizes=_fixed(tensor.nbytes for tensor in (*interface.inputs, *interface.outputs)),
        words=_table("words", [*_BLOCKS[:2], *fed, *outputs]),
        seed=(interface.seed or 0) % 2**64,
        run=RUN,
        spread=SPREAD,
        seed_linkage="internal" if interface.seed is None else "",
    )


def _stream_calls(interface: Interface, facts: StreamFacts, initial: Sequence[Array]) -> str:
    xs, ys, word = interface.inputs, interface.outputs, interface.target.architecture.pointer_bytes
    inputs, outputs, reports = _pointers("in", xs), _pointers("out", ys), _pointers("report", ys)
    results = [each for pair in zip(outputs, reports, strict=True) for each in pair]
    image = np.zeros(facts.state_bytes, np.uint8)
    control_words(image)[WAITING] = facts.lead
    for view, state in zip(state_views(facts.states, image), initial, strict=False):
        if view.size:  # A cache starts empty.
            view[...] = state
    image = np.trim_zeros(image[: facts.saved_bytes], "b")
    open_sizes = [(x.nbytes, 0, 0) if x.axis is None else (0, x.frame_bytes, 0) for x in xs]
    for y in ys:
        open_sizes += (y.backlog * y.frame_bytes, 0, y.rate * y.frame_bytes), (word, 0, 0)
    return _llvm(
        "stream.ll",
        interface,
        given=_parameters(inputs),
        results=_parameters(results),
        input_arrays=_table("arrays", inputs),
        result_arrays=_table("arrays", results),
        all_arrays=_table("arrays", inputs + results),
        accept_words=_table("words", [*_BLOCKS, *inputs, "i64 %frames", "i64 %ends"]),
        step_words=_table("words", [*_BLOCKS, *outputs, "i64 %ends"]),
        pending_words=_table("words", _BLOCKS),
        process_words=_table("words", [*_BLOCKS, *inputs, *outputs, "i64 %frames"]),
        input_sizes=_fixed(x.nbytes for x in xs),
        result_sizes=_fixed(n for y in ys for n in (y.nbytes, 2 * word)),
        open_sizes=_sizes(open_sizes),
        arrays=len(open_sizes),
        results_count=len(results),
        ranges=_reports(len(ys), word, (0, 1)),
        counts=_reports(len(ys), word, (1,)),
        most_frames=2 ** (8 * word - 2) // max(max(map(max, open_sizes)), 1),
        in_place=int(interface.works_in_place),
        state_bytes=facts.saved_bytes,
        image=llvm_bytes(image.tobytes()),
        image_bytes=len(image),
        chunk=interface.chunk,
        grain=facts.chunk,
    )


def _reports(outputs: int, word: int, fields: Sequence[int]) -> str:
    """Instructions that give the caller some of the two numbers that the table has for each."""
    kind, lines = f"i{8 * word}", list[str]()
    for output in range(outputs):
        for place, field in enumerate(fields):
            name = f"%number.{output}.{field}"
            lines += (
                f"{name}.from = getelementptr i64, ptr %workspace, i64 {2 * output + field}",
                f"{name} = load {kind}, ptr {name}.from",
                f"{name}.to = getelementptr {kind}, ptr %report.{output}, i64 {place}",
                f"store {kind} {name}, ptr {name}.to",
            )
    return "\n".join(lines)
