"""The C header of an exported model."""

import math
from collections.abc import Iterator

from loopwise.graph import DType
from loopwise.tools.export.interface import STATUSES, ExportedTensor, Interface
from loopwise.tools.export.text import c_string, template

_C_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}
_TYPE_NOTES = {"float16": ", as bit patterns", "bool": ", each 0 or 1"}
_ERRORS = {
    "cpu": "The processor lacks a feature that the code needs.",
    "memory": "The memory is null, too small or not set up.",
    "argument": "A null or overlapping array, or too many frames.",
}
_STREAM_ERRORS = {
    "length": "The stream is not exact for an input of this length.",
    "order": "A push or end after the end, a drain before it, or a reset is due.",
}


def c_type(dtype: DType) -> str:
    return _C_TYPES.get(dtype.name, f"{dtype.name}_t")


def header(interface: Interface) -> str:
    upper = interface.prefix.upper()
    errors = _ERRORS | (_STREAM_ERRORS if interface.chunks else {})
    sides = (("in", interface.inputs), ("out", interface.outputs))
    return template(
        "header.h",
        interface.prefix,
        processor=interface.target.title,
        memory_bytes=interface.layout.memory_bytes,
        errors="\n".join(
            f"#define {upper}_ERROR_{name.upper()} ({STATUSES[name]}) /* {meaning} */"
            for name, meaning in errors.items()
        ),
        tensors="\n\n".join(
            "\n".join(_macros(upper, side, tensor)) for side, each in sides for tensor in each
        ),
        calls=_calls(interface),
    )


def _macros(upper: str, side: str, tensor: ExportedTensor) -> Iterator[str]:
    """Each suffix is one word, so that the macros of two tensors cannot meet."""
    stem, sizes = f"{upper}_{side.upper()}_{tensor.word.upper()}", {"COUNT": tensor.elements}
    about = f"{tensor.dtype}{list(tensor.shape)}{_TYPE_NOTES.get(tensor.dtype.name, '')}"
    if tensor.axis is not None:
        sizes |= {"OUTER": tensor.outer, "FRAMES": tensor.frames, "INNER": tensor.inner}
        about += f".\n * Time is axis {tensor.axis}, so it is an array [OUTER][FRAMES][INNER]"
    yield f"/* {side}_{tensor.word} is the {side}put {c_string(tensor.name)}, {about}. */"
    for suffix, size in sizes.items():
        yield f"#define {stem}_{suffix} {size}"
    if tensor.axis is not None and side == "out":
        chunks = f"(((frames) + {upper}_GRAIN - 1) / {upper}_GRAIN)"
        yield f"#define {stem}_ROOM(frames) ({chunks} * {tensor.rate} + {tensor.backlog})"


def _calls(interface: Interface) -> str:
    prefix, chunks = interface.prefix, interface.chunks
    inputs = [f"const {c_type(x.dtype)} *in_{x.word}" for x in interface.inputs]

    def outputs(report: str = "") -> list[str]:
        return [
            f"{c_type(y.dtype)} *out_{y.word}" + (report and f", {report}_{y.word}")
            for y in interface.outputs
        ]

    def parameters(*declarations: str) -> str:
        return ",\n    ".join(["void *memory", *declarations])

    if chunks is None:
        text = template("model.h", prefix, run=parameters(*inputs, *outputs()))
        if interface.seed is not None:
            text += template("seed.h", prefix, seed=interface.seed % 2**64)
        return text
    ranged = outputs(f"{prefix}_range *valid")
    return template(
        "stream.h",
        prefix,
        chunk=interface.chunk,
        grain=chunks.chunk,
        in_place=int(interface.works_in_place),
        process=parameters("size_t frames", *inputs, *outputs("size_t *count")),
        lookahead=math.ceil(chunks.lookahead),
        lengths=chunks.lengths,
        push=parameters(*inputs, *ranged),
        end=parameters("size_t frames", *inputs),
        drain=parameters(*ranged),
    )
