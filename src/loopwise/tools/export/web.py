"""The JavaScript interface of an exported model, its types, and an example page."""

import json
import math
from collections.abc import Mapping

from loopwise.tools.export.interface import STATUSES, ExportedTensor, Interface
from loopwise.tools.export.text import template
from loopwise.tools.export.wasm import heap_name

_ARRAYS = {"bool": "Uint8", "float16": "Uint16", "int64": "BigInt64", "uint64": "BigUint64"}
_SUFFIXES = ("mjs", "d.ts", "d.mts")


def web_names(prefix: str) -> list[str]:
    return [*(f"{prefix}.{suffix}" for suffix in _SUFFIXES), "example.html"]


def web_files(interface: Interface, tag: int) -> list[str]:
    """The contents of `web_names`."""
    prefix, chunks = interface.prefix, interface.chunks
    facts: dict[str, object] = {
        "inputs": list(map(_description, interface.inputs)),
        "outputs": list(map(_description, interface.outputs)),
        "heap": heap_name(tag),
        "memoryBytes": interface.layout.memory_bytes,
        "leastStatus": min(STATUSES.values()),
        "messages": interface.messages,
    }
    if chunks:
        facts |= {"chunk": chunks.chunk, "latency": math.ceil(chunks.lookahead)}
    kind = "stream" if chunks else "model"
    script = template(
        "module.mjs",
        prefix,
        facts=json.dumps(facts, indent=2),
        instance=template(f"{kind}.mjs", prefix),
    )
    types = template(
        "module.d.ts",
        prefix,
        inputs="\n".join(map(_member, interface.inputs)),
        outputs="\n".join(map(_member, interface.outputs)),
        calls=template(f"{kind}.d.ts", prefix),
    )
    return [script, types, template("module.d.mts", prefix), template("example.html", prefix)]


def _array(tensor: ExportedTensor) -> str:
    return f"{_ARRAYS.get(tensor.dtype.name, tensor.dtype.name.capitalize())}Array"


def _description(tensor: ExportedTensor) -> Mapping[str, object]:
    facts = {"name": tensor.name, "type": _array(tensor), "shape": tensor.shape}
    if tensor.axis is None:
        return facts
    timing = "axis", "outer", "frames", "inner", "rate", "backlog"
    return facts | {name: getattr(tensor, name) for name in timing}


def _member(tensor: ExportedTensor) -> str:
    shape = ("frames" if at == tensor.axis else str(size) for at, size in enumerate(tensor.shape))
    about = f"{tensor.dtype}[{', '.join(shape)}]"
    return f"  /** {about} */\n  {json.dumps(tensor.name)}: {_array(tensor)};"
