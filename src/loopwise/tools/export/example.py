"""`example.c`, with its test vector, and the `CMakeLists.txt` that builds it."""

import math
import textwrap
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from loopwise.graph import Array
from loopwise.tools.export.header import c_type
from loopwise.tools.export.interface import ExportedTensor, Interface
from loopwise.tools.export.text import c_string, template

_MODEL_USAGE = """\
 * IN holds the inputs one after another, in the order of the header, and may hold many such runs.
 * Each output goes to an OUT of its own. Those that have none follow in the last OUT."""
_STREAM_USAGE = """\
 * Time comes first, whatever the model's time axis. IN starts with the inputs that have no time,
 * once, and then holds a frame of each other input in turn, in the order of the header.
 * Each output goes to an OUT of its own. Those that have none are dropped."""


class Tolerance(NamedTuple):
    largest: float = 0.0
    mean: float = 0.0


class Vector(NamedTuple):
    """Elements are in the order of the example's files."""

    rounds: int  # Runs of a model, or frames of a stream.
    patterns: Mapping[str, Array]  # Each input repeats its own.
    outputs: Mapping[str, Array]
    tolerances: Mapping[str, Tolerance]


def example(interface: Interface, vector: Vector) -> str:
    prefix, is_stream = interface.prefix, interface.chunks is not None
    given = (f"({c_type(x.dtype)} *)inputs[{i}].data" for i, x in enumerate(interface.inputs))
    results = (
        f"({c_type(y.dtype)} *)outputs[{i}].data" + f", &valid[{i}]" * is_stream
        for i, y in enumerate(interface.outputs)
    )
    process = template(
        "stream.c" if is_stream else "model.c",
        prefix,
        given="".join(f",\n                {each}" for each in given),
        results="".join(f",\n                {each}" for each in results),
        reads_input=int(any(x.nbytes for x in interface.inputs)),
    )
    stored = [(vector.patterns[x.name], 0, 1, Tolerance()) for x in interface.inputs]
    for y in interface.outputs:
        whole = vector.outputs[y.name].reshape(-1)
        step = _step(whole.size, y, most_stored(interface))
        stored.append((whole[::step], whole.size, step, vector.tolerances[y.name]))
    return template(
        "example.c",
        prefix,
        usage=_STREAM_USAGE if is_stream else _MODEL_USAGE,
        inputs=len(interface.inputs),
        outputs=len(interface.outputs),
        tensors="\n".join(map(_description, (*interface.inputs, *interface.outputs))),
        rounds=vector.rounds,
        process=process,
        arrays="\n".join(_array(f"stored{i}", each[0]) for i, each in enumerate(stored)),
        vectors="\n".join(
            f"        {{stored{i}, {array.size}, {total}, {step}, {largest!r}, {mean!r}}},"
            for i, (array, total, step, (largest, mean)) in enumerate(stored)
        ),
    )


def most_stored(interface: Interface) -> int:
    """Of each tensor's elements. A prime, so that repeating them keeps in step with no axis."""
    return 1021 if interface.target.is_microcontroller else 16381


def _step(size: int, tensor: ExportedTensor, most: int) -> int:
    """Shares no factor with any axis, so that the samples come from all rows and columns."""
    step = max(math.ceil(size / most), 1)
    while size and math.gcd(step, tensor.elements) > 1:
        step += 1
    return step


def _description(tensor: ExportedTensor) -> str:
    kinds = f"{tensor.dtype.kind == 'f':d}, {tensor.axis is not None:d}"
    sizes = f"{tensor.dtype.itemsize}, {tensor.outer}, {tensor.frames}, {tensor.inner}"
    return f"    {{{c_string(tensor.name[:200])}, {kinds}, {sizes}, NULL, 0, 0, NULL, NULL}},"


def _array(name: str, values: Array) -> str:
    bits = np.ascontiguousarray(values).view(f"u{values.itemsize}").tolist() or [0]
    lines = textwrap.wrap(", ".join(map(hex, bits)), 96)
    return (
        f"static const uint{8 * values.itemsize}_t {name}[] = {{\n    "
        + "\n    ".join(lines)
        + "\n};"
    )


def cmake_lists(interface: Interface) -> str:
    flags, library = interface.target.compiler_flags, f"loopwise_{interface.prefix}"
    lines = (f"target_{step}_options({library} PUBLIC {flags})\n" for step in ("compile", "link"))
    return template("CMakeLists.txt", interface.prefix, flags="".join(lines) if flags else "")
